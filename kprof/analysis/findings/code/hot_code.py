"""The evidence that the findings about code share: sampled lines, their syntax, their wall time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from kprof.analysis.findings import savings
from kprof.analysis.findings.code.syntax import Function, SourceTree, parse
from kprof.analysis.schema import Line, Row, SummaryData

_MIN_SAVING_SHARE = 0.1  # of the working time, for a change to be worth advising
_MIN_SAMPLES = 20  # with fewer, the split of a line's time is too uncertain to give a cause
_MIN_FILE_SHARE = 0.05  # of the lines' CPU time, for a file to be parsed


class HotFile(NamedTuple):
    """A source file that has much of the CPU time."""

    path: str
    tree: SourceTree
    lines: list[Line]  # longest self time first

    def lines_in(self, numbers: Collection[int]) -> list[Line]:
        return [line for line in self.lines if line["line"] in numbers]

    def compiled_functions(self) -> dict[Function, list[Line]]:
        """Return the sampled lines of each compiled function."""
        functions: dict[Function, list[Line]] = {}
        for line in self.lines:
            if line["compiled"] and (function := self.tree.function_at(line["line"])):
                functions.setdefault(function, []).append(line)
        return functions


class HotCode:
    """A summary's sampled lines.

    `source_of` returns the saved text of a file, or "". `busiest_process_ns` has, by file and line,
    the most self time that any one process spent there.
    """

    def __init__(
        self,
        summary: SummaryData,
        source_of: Callable[[str], str],
        busiest_process_ns: Mapping[tuple[str, int], int],
    ) -> None:
        self.summary = summary
        self._source_of = source_of
        self._busiest_process_ns = busiest_process_ns
        self._concurrent_processes = savings.peak_overlap(summary["meta"]["processes"])
        self._rows = {(row["name"], row["kind"], row["space"]): row for row in summary["rows"]}
        self.files = list(_hot_files(summary, source_of))
        # Savings come from CPU time, so compare them with a time without waits for a core.
        self._working_ns = savings.working_ns(summary) * savings.running_share(summary)

    def tree_of(self, path: str) -> SourceTree | None:
        """Return the syntax of any file, hot or not, or None if it cannot be parsed."""
        return parse(self._source_of(path))

    def row_of(self, line: Line) -> Row | None:
        """Return the row in which a line spent most of its time, if that is inside any span."""
        if not line["rows"] or 2 * line["rows"][0]["self_ns"] < line["self_ns"]:
            return None
        part = line["rows"][0]
        return self._rows.get((part["name"], part["kind"], part["space"]))

    def wall_ns(self, lines: Iterable[Line], cpu_ns: float) -> int:
        """Return the wall time that `cpu_ns` of these lines' time stands for.

        Threads and processes that run the lines side by side save wall time only once.
        """
        hottest = max(lines, key=lambda line: line["self_ns"])
        busiest_ns = self._busiest_process_ns.get((hottest["file"], hottest["line"]))
        if busiest_ns and hottest["self_ns"] > busiest_ns:
            cpu_ns *= savings.wall_share(
                busiest_ns / hottest["self_ns"], self._concurrent_processes
            )
        row = self.row_of(hottest)
        if hottest["compiled"] and row and row["cpu_ns"]:
            cpu_ns *= min(row["total_ns"] / row["cpu_ns"], 1)
        return round(cpu_ns)

    def saving_ns(self, lines: Collection[Line], cpu_ns: float) -> int | None:
        """Return the wall time that `cpu_ns` of these lines stands for, or None if it is little."""
        if sum(line["samples"] for line in lines) < _MIN_SAMPLES:
            return None
        wall_ns = self.wall_ns(lines, cpu_ns)
        return wall_ns if self.is_worth_saving(wall_ns) else None

    def is_worth_saving(self, wall_ns: int) -> bool:
        return wall_ns >= max(savings.MIN_SAVING_NS, _MIN_SAVING_SHARE * self._working_ns)


def self_ns(lines: Iterable[Line]) -> int:
    return sum(line["self_ns"] for line in lines)


def native_ns(lines: Iterable[Line], library: str, names: Collection[str] | None = None) -> int:
    """Return the time that lines spent in a library, or in those of its functions with `names`."""
    return sum(
        part["ns"]
        for line in lines
        for part in line["native"]
        if part["library"] == library and (names is None or part["name"] in names)
    )


def _hot_files(summary: SummaryData, source_of: Callable[[str], str]) -> Iterator[HotFile]:
    lines_by_file: dict[str, list[Line]] = {}
    for line in summary["lines"]:
        lines_by_file.setdefault(line["file"], []).append(line)
    min_ns = _MIN_FILE_SHARE * self_ns(summary["lines"])
    for path, lines in lines_by_file.items():
        if self_ns(lines) >= min_ns and (tree := parse(source_of(path))):
            yield HotFile(path, tree, lines)
