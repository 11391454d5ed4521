"""The aggregator of the line sampler's samples: `lines`, `functions`, `sampling` and `cpu_ns`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from kprof.analysis.aggregate.aggregator import (
    THREAD_BITS,
    Aggregator,
    FileContext,
    FileEnd,
    Records,
)
from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.lines import pickled
from kprof.analysis.lines.frames import Frame
from kprof.analysis.lines.hot_loops import HotLoop, HotLoops, LoopKey, summary_entry, with_remark
from kprof.analysis.lines.profile import ImportKey, LibraryCall, LineProfile
from kprof.analysis.lines.sources import MAX_LINE_LENGTH, source_lines
from kprof.analysis.lines.stack_tree import StackTree
from kprof.analysis.pairing.call_tree import CallTree, RowKey
from kprof.analysis.schema import Row, Sampling, SummaryData
from kprof.analysis.sums import KeyedSums
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, IntArray
from kprof.tracefile.read.reader import Reader

if TYPE_CHECKING:
    from kprof.analysis.lines.file_samples import FileSamples
    from kprof.analysis.loops.remarks import Remarks
    from kprof.analysis.symbols.libraries import LibrarySymbols
    from kprof.analysis.symbols.saved import Symbols

#: A sample records the spans that nest, so it cannot tell whether it is in one of these.
_UNSAMPLED_KINDS = ("section", "loop")


class _FileState:
    samples: "FileSamples | None" = None  # until the file's first sample


class LineAggregator(Aggregator):
    """Adds up samples by line, by function and by row."""

    kinds = frozenset({fmt.STACK_SAMPLE})

    def __init__(self, tree: CallTree) -> None:
        super().__init__(tree)
        self._profile = LineProfile()
        self._stacks = StackTree()  # of the files that are read with `keeps_stacks`
        self._loops = HotLoops()
        self._has_samples = False  # in any file, even if a filter dropped them all
        self._unsampled_rows = KeyedSums()  # its keys are the rows that ran without the sampler
        # By file and line: the start time of the first process that saved the text, and that text.
        self._texts: dict[tuple[str, int], tuple[int, str]] = {}
        # By path: the start time of the first process that saved the file, the file's position
        # among that process's, and its bytes. A worker may run code that only its client saved.
        self._sources: dict[str, tuple[int, int, bytes]] = {}
        #: By file and line, the most self time that any one process spent there.
        self.busiest_process_ns: Counter[tuple[str, int]] = Counter()
        # These two are by trace folder: the symbols that were needed, and a cache to look them up.
        self._needed_symbols: dict[str, Symbols] = {}
        self._libraries: dict[str, LibrarySymbols] = {}
        #: LLVM's remarks on the scalar loops, by trace folder.
        self.remarks: dict[str, Remarks] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_libraries": {}}

    def restore(self, folded: FoldedTotals, file: FileContext) -> None:
        if len(samples := folded.stack_samples()):
            self._add_samples(samples, file)

    def add(self, records: Records, file: FileContext) -> None:
        self._add_samples(records.select(fmt.STACK_SAMPLE), file)

    def _add_samples(self, samples: Batch, file: FileContext) -> None:
        state = file.state(_FileState)
        if state.samples is None:
            # These are slow to import, and a trace without samples does not need them.
            from kprof.analysis.lines.file_samples import FileSamples
            from kprof.analysis.symbols.libraries import LibrarySymbols

            trace = file.reader.process.trace
            if trace not in self._libraries:
                self._libraries[trace] = LibrarySymbols([trace] if trace else [])
            stacks = self._stacks if file.keeps_stacks else None
            state.samples = FileSamples(file.reader, self.tree, self._libraries[trace], stacks)
        state.samples.add(samples, file.labels)

    def finish(self, end: FileEnd, file: FileContext) -> None:
        process = file.reader.process
        self._has_samples |= file.reader.last_sample_ns is not None and _wants_lines(file.reader)
        if not _was_sampled_throughout(file.reader):
            keys, _ = file.by_thread.rows.result()
            self._unsampled_rows.add(keys >> THREAD_BITS, 1)
        for position, (path, data) in enumerate(file.reader.attachments.sources.items()):
            self._add_source(path, (process.start_ns, position, bytes(data)))
        samples = file.state(_FileState).samples
        if samples is None:
            return
        profile = samples.profile()
        if _wants_lines(file.reader):
            self._profile.merge(profile)
            self._loops.merge(samples.loops.hot_loops(profile.totals["cpu_ns"]))
            if process.trace and process.trace not in self.remarks:
                from kprof.analysis.loops import remarks

                self.remarks[process.trace] = remarks.read(process.trace)
            self.busiest_process_ns |= profile.self_ns_by_line()
            for path, line, _ in profile.line_keys:
                if (text := samples.text_of(path, line)) is not None:
                    self._add_text((path, line), (process.start_ns, text))
        if process.trace in self._libraries:  # the live viewer's copies save no symbols
            self._needed_symbols[process.trace] = self._libraries[process.trace].needed()

    def merge(self, other: Self, rows: IntArray, nodes: IntArray) -> None:
        self._profile.merge(other._profile)
        self._stacks.merge(other._stacks)
        self._loops.merge(other._loops)
        self.remarks |= other.remarks
        self._has_samples |= other._has_samples
        self.busiest_process_ns |= other.busiest_process_ns
        self._unsampled_rows.merge(other._unsampled_rows, rows)
        for key, text in other._texts.items():
            self._add_text(key, text)
        for path, source in other._sources.items():
            self._add_source(path, source)
        for trace, symbols in other._needed_symbols.items():
            found = {key: symbol for key, symbol in symbols.items() if symbol}
            self._needed_symbols[trace] = symbols | self._needed_symbols.get(trace, {}) | found

    def contribute(self, summary: SummaryData, rows: Mapping[int, Row]) -> None:
        if not self._has_samples:
            return
        profile, texts = self._profile_and_texts()
        totals = profile.totals
        summary["lines"] = profile.lines(texts)
        summary["functions"] = profile.functions()
        summary["compiled_loops"] = [summary_entry(*loop) for loop in self.hot_loops()]
        summary["sampling"] = Sampling(
            samples=totals["samples"],
            cpu_ns=totals["cpu_ns"],
            lines_ns=totals["lines_ns"],
            compile_ns=totals["compile_ns"],
            import_ns=totals["import_ns"],
            idle_ns=totals["idle_ns"],
            other_ns=totals["other_ns"],
            waiting_ns=totals["waiting_ns"],
            waiting_for_workers_ns=totals["waiting_for_workers_ns"],
        )
        unsampled_rows = self._unsampled_rows.as_dict()
        for number, row in rows.items():
            if number not in unsampled_rows and row["kind"] not in _UNSAMPLED_KINDS:
                row["cpu_ns"] = profile.cpu_by_row[RowKey(row["name"], row["kind"], row["space"])]

    def import_times(self) -> Mapping[ImportKey, int]:
        """Return the CPU time of each import of a library, in nanoseconds."""
        return self._profile.import_ns

    def library_times(self) -> Mapping[tuple[LibraryCall, Frame], int]:
        """Return the CPU time of each call into a package, by the package's innermost function."""
        return self._profile.library_ns

    def source_text(self, path: str) -> str:
        """Return the saved text of a source file, or "" if there is none."""
        return "\n".join(source_lines(self._sources[path][2])) if path in self._sources else ""

    def sources(self) -> dict[str, bytes]:
        """Return the saved source files, by path."""
        return {path: data for path, (*_, data) in self._sources.items()}

    def stacks(self) -> StackTree:
        """Return the whole stacks of the files that were read with `keeps_stacks`."""
        files = {frame.file for frame in self._stacks.frames}
        return self._stacks.with_paths(self._paths_of_pickled(files))

    def hot_loops(self) -> list[tuple[LoopKey, HotLoop]]:
        """Return the hot loops of compiled code, longest first."""
        remarks = {
            digest: on_module
            for trace in sorted(self.remarks)
            for digest, on_module in self.remarks[trace].items()
        }
        loops = self._loops.hottest(self._profile.totals["cpu_ns"])
        return [(key, with_remark(key, loop, remarks)) for key, loop in loops]

    def save_symbols(self) -> None:
        """Save the library symbols that the samples needed in their trace folders, if possible."""
        if self._needed_symbols:
            from kprof.analysis.symbols.libraries import save_symbols

            for trace in filter(None, self._needed_symbols):
                save_symbols(trace, self._needed_symbols[trace])

    def _profile_and_texts(self) -> tuple[LineProfile, dict[tuple[str, int], str]]:
        """Return the profile and its lines' texts, using other processes' sources for any gaps."""
        profile, texts = self._profile, {key: text for key, (_, text) in self._texts.items()}
        missing = {key.file for key in profile.line_keys if (key.file, key.line) not in texts}
        if new_paths := self._paths_of_pickled(missing):
            profile = LineProfile()
            profile.merge(self._profile, new_paths)
        needed = missing.union(new_paths.values()).intersection(self._sources)
        sources = {path: source_lines(self._sources[path][2]) for path in needed}
        for path, line, _ in profile.line_keys:
            if 0 < line <= len(sources.get(path, ())):
                texts.setdefault((path, line), sources[path][line - 1][:MAX_LINE_LENGTH])
        return profile, texts

    def _paths_of_pickled(self, files: Iterable[str]) -> dict[str, str]:
        """Return the saved file that each placeholder among `files` stands for, if there is one."""
        if not (placeholders := set(filter(pickled.is_placeholder, files))):
            return {}
        in_order = sorted(self._sources.items(), key=lambda item: item[::-1])
        sources = {path: source_lines(data) for path, (*_, data) in in_order}
        return {each: path for each in placeholders if (path := pickled.find_file(each, sources))}

    def _add_source(self, path: str, source: tuple[int, int, bytes]) -> None:
        self._sources[path] = min(source, self._sources.get(path, source))

    def _add_text(self, key: tuple[str, int], text: tuple[int, str]) -> None:
        self._texts[key] = min(text, self._texts.get(key, text))


def _wants_lines(reader: Reader) -> bool:
    """Whether a file's lines are reported. With `sample` alone, its samples are not for that."""
    return reader.process.header.meta.get("lines") is not False


def _was_sampled_throughout(reader: Reader) -> bool:
    """Whether the sampler ran all through a file's process, which may be too short for a sample."""
    if fmt.SAMPLER_PROBLEM in reader.metadata or not _wants_lines(reader):
        return False
    meta = reader.process.header.meta
    was_started = meta.get("lines") is True and meta.get("engine") == "c"
    return was_started or reader.last_sample_ns is not None
