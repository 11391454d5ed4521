"""What the HTML page shows beyond the summary: whole stacks, source files, and rows' histories."""

from collections.abc import Mapping, Sequence

from kprof.analysis.aggregate.history import HistoryAggregator
from kprof.analysis.aggregate.lines import LineAggregator
from kprof.analysis.aggregate.totals import Totals
from kprof.analysis.lines.stack_tree import StackTree
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.parallel.map_reduce import PartialResult, ReadFiles, Task
from kprof.analysis.schema import SummaryData
from kprof.tracefile.read.reader import ProgressCallback

MAX_HISTORIES = 2000  # the longest rows get one


class Details:
    """Pass one to `summarize`, which fills it in from the same pass as the summary.

    That pass is slower, since a history needs the time of every call. It also sets `history` and
    `slowest_calls` in the summary's longest rows, whether or not the run was folded.
    """

    def __init__(self) -> None:
        self.stacks = StackTree()
        self.sources: dict[str, bytes] = {}  # the files that the trace holds, by path
        self.interval_ns = 0  # the length of the intervals in the rows' histories

    def files(self) -> set[str]:
        """Return the paths of the files that the stacks and the sources refer to."""
        return {frame.file for frame in self.stacks.frames}.union(self.sources)

    def rename_files(self, new_paths: Mapping[str, str]) -> None:
        """Replace some files' paths."""
        self.stacks = self.stacks.with_paths(new_paths)
        self.sources = {new_paths.get(path, path): data for path, data in self.sources.items()}

    @staticmethod
    def reading(read: ReadFiles, run_start_ns: int) -> ReadFiles:
        """Return a function that reads files as `read` does, and keeps what `collect` needs."""

        def read_in_detail(
            tasks: Sequence[Task], on_progress: ProgressCallback | None
        ) -> PartialResult:
            tasks = [
                task._replace(history_from_ns=run_start_ns, keeps_stacks=True) for task in tasks
            ]
            return read(tasks, on_progress)

        return read_in_detail

    def collect(self, summary: SummaryData, totals: Totals) -> None:
        """Take the details from the `totals` that `summary` was built from."""
        lines, histories = totals[LineAggregator], totals[HistoryAggregator]
        self.stacks, self.sources = lines.stacks(), lines.sources()
        self.interval_ns = histories.interval_ns
        numbers = totals.tree.rows
        histories.add_to_rows(
            {
                numbers[key]: row
                for row in summary["rows"][:MAX_HISTORIES]
                if (key := RowKey(row["name"], row["kind"], row["space"])) in numbers
            }
        )
