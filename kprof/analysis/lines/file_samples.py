"""Adding up the line sampler's samples in one trace file."""

from collections import Counter
from typing import NamedTuple

from kprof.analysis.lines.loop_samples import LoopSamples
from kprof.analysis.lines.profile import Attribution, LineProfile, attribute
from kprof.analysis.lines.resolver import MAX_SPANS, Activity, StackResolver
from kprof.analysis.lines.sources import MAX_LINE_LENGTH, source_lines
from kprof.analysis.lines.stack_tree import StackTree
from kprof.analysis.pairing.call_tree import OUTSIDE, CallTree, RowKey, row_key
from kprof.analysis.pairing.labels import LabelTable
from kprof.analysis.sums import distinct_with_index, exact_sums
from kprof.analysis.symbols.libraries import LibrarySymbols
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import PARENT, Batch, valid_samples
from kprof.tracefile.read.reader import Reader

_MAX_PENDING = 100_000  # groups of samples that may wait to be resolved
_MAX_CACHED_STACKS = 20_000  # a full cache is emptied
_LABEL_BITS = 31


class _Group(NamedTuple):
    """What identifies samples that count for the same things."""

    python_stack: int
    native_stack: int
    node: int  # of the innermost open span
    waiting: bool


class _OpenSpans(NamedTuple):
    """The rows of the spans that were open at a sample."""

    innermost: RowKey | None
    charged: frozenset[RowKey]  # those whose `cpu_ns` the sample adds to
    compiling: bool


class FileSamples:
    """The samples of the file that `reader` reads. `tree` numbers the nodes of their spans.

    Stacks are resolved only when the profile is asked for, so that each library is read once.
    Each whole stack is then added to `stacks` too, if that is given.
    """

    def __init__(
        self,
        reader: Reader,
        tree: CallTree,
        symbols: LibrarySymbols,
        stacks: StackTree | None = None,
    ) -> None:
        self._reader, self._tree, self._stacks = reader, tree, stacks
        self._resolver = StackResolver(reader, symbols)
        self._profile = LineProfile()
        #: The samples in compiled code, by instruction. `profile` brings them up to date.
        self.loops = LoopSamples()
        # Without Python, as in a C++ program, all of a process's work is the program's.
        self._is_native = bool(reader.process.header.meta.get("native"))
        self._pending_ns: Counter[_Group] = Counter()
        self._pending_samples: Counter[_Group] = Counter()
        self._attributions: dict[tuple[int, int], tuple[Activity, Attribution]] = {}  # by stacks
        self._spans: dict[int, _OpenSpans] = {}  # by node
        self._sources: dict[str, tuple[int, list[str]]] = {}  # a size and the lines, by path

    def add(self, samples: Batch, labels: LabelTable) -> None:
        """Add STACK_SAMPLE records. `labels` gives the node of each one's call path."""
        samples, weights, sample_counts = valid_samples(samples)
        if not len(samples):
            return
        nodes = labels.nodes_of_paths(samples.field(PARENT))
        native_stacks = samples.field(fmt.FIELD_NATIVE_STACK).clip(0, (1 << _LABEL_BITS) - 1)
        stacks, stack_index = distinct_with_index(samples.label << _LABEL_BITS | native_stacks)
        keys = (nodes * len(stacks) + stack_index) * 2 + (samples.flags & fmt.SAMPLE_WAITING > 0)
        counts = exact_sums(keys, sample_counts)
        for key, weight_ns in exact_sums(keys, weights).items():
            node, index = divmod(key // 2, len(stacks))
            python_stack, native_stack = divmod(int(stacks[index]), 1 << _LABEL_BITS)
            group = _Group(python_stack, native_stack, node, waiting=bool(key % 2))
            self._pending_ns[group] += weight_ns
            self._pending_samples[group] += counts[key]
        if len(self._pending_ns) > _MAX_PENDING:
            self.profile()

    def profile(self) -> LineProfile:
        """Return the sums of all the samples so far. The caller must not change them."""
        self._resolver.prefetch(group.native_stack for group in self._pending_ns)
        for group, weight_ns in self._pending_ns.items():
            self._add_group(group, weight_ns, self._pending_samples[group])
        self._pending_ns.clear()
        self._pending_samples.clear()
        return self._profile

    def text_of(self, path: str, line: int) -> str | None:
        """Return the text of a line, or None if the file has not saved it."""
        data = self._reader.attachments.sources.get(path)
        if not data:
            return None
        size, lines = self._sources.get(path, (0, []))
        if size != len(data):  # in a growing trace, more of the file may have been read since
            _, lines = self._sources[path] = len(data), source_lines(data)
        return lines[line - 1][:MAX_LINE_LENGTH] if 0 < line <= len(lines) else None

    def _add_group(self, group: _Group, weight_ns: int, samples: int) -> None:
        profile, spans = self._profile, self._open_spans(group.node)
        activity, attribution = Activity.COMPILE, None
        if not spans.compiling:
            activity, attribution = self._attribution(group.python_stack, group.native_stack)
        work = attribution if activity is Activity.WORK else None
        if group.waiting:
            # A thread with no line of the program is idle, as the workers of a pool often are.
            if work and work.function:
                profile.totals["waiting_ns"] += weight_ns
                profile.add_waiting_time(work, weight_ns)
                self._add_stack(group, weight_ns, spans)
            return
        self._add_stack(group, weight_ns, spans)
        part = f"{activity.value}_ns"
        if work:
            part = "lines_ns" if work.function or self._is_native else "other_ns"
            profile.add_cpu_time(work, weight_ns, samples, spans.innermost)
            addresses = self._resolver.compiled_addresses(group.native_stack)
            self.loops.add(addresses, work, weight_ns, samples)
        elif attribution and activity is Activity.IMPORT:
            profile.add_import_time(attribution, weight_ns)
        profile.totals.update({"samples": samples, "cpu_ns": weight_ns, part: weight_ns})
        if activity is not Activity.IDLE:
            for row in spans.charged:
                profile.cpu_by_row[row] += weight_ns

    def _add_stack(self, group: _Group, weight_ns: int, spans: _OpenSpans) -> None:
        if self._stacks is None:
            return
        stack = self._resolver.resolve(group.python_stack, group.native_stack, spans.compiling)
        *callers, innermost = stack.shown_frames
        if stack.activity in (Activity.IMPORT, Activity.COMPILE):
            # Leave out the import system's entry point and kprof's hook, which say nothing more.
            while callers and callers[-1].library in ("importlib", "kprof"):
                callers.pop()
        self._stacks.add([*callers, innermost], weight_ns, group.waiting)

    def _attribution(self, python_stack: int, native_stack: int) -> tuple[Activity, Attribution]:
        key = python_stack, native_stack
        if key not in self._attributions:
            if len(self._attributions) >= _MAX_CACHED_STACKS:
                self._attributions.clear()
            stack = self._resolver.resolve(python_stack, native_stack)
            self._attributions[key] = stack.activity, attribute(stack.frames, stack.native)
        return self._attributions[key]

    def _open_spans(self, node: int) -> _OpenSpans:
        if node not in self._spans:
            tree, rows, ancestor = self._tree, list[RowKey](), node
            while ancestor > OUTSIDE and len(rows) < MAX_SPANS:
                rows.append(row_key(tree.source_labels[tree.row_of[ancestor]]))
                ancestor = tree.parent_of[ancestor]
            # As with `total_ns`, a compilation's time is left out of the spans around it.
            compilations = [row for row in rows if row.kind == "compile"]
            self._spans[node] = _OpenSpans(
                rows[0] if rows else None, frozenset(compilations or rows), bool(compilations)
            )
        return self._spans[node]
