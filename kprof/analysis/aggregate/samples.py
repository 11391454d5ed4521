"""The aggregator of the summary's `samples`: the Python functions in each region, by wall time.

It reads the files of processes that were recorded with `sample`. Normally those have the line
sampler's samples, each with its weight and its open spans; wall_stacks.py adds them up.

The samples of pyinstrument's hook, which is the fallback, are divided among the spans here.
pyinstrument takes a sample at the first call or return after the sample falls due. The stack
therefore did not change between those two moments, however many regions began and ended in that
time, and each of those regions gets the part of it for which it was the innermost.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

from kprof.analysis.aggregate.aggregator import Aggregator, FileContext, FileEnd, Records
from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.aggregate.wall_stacks import CallStacks, WallStacks
from kprof.analysis.pairing.call_tree import ROOT, CallTree
from kprof.analysis.schema import (
    Finding,
    Row,
    SampledFunction,
    SampleGroup,
    SummaryData,
    drops_calls,
    finding,
)
from kprof.analysis.sums import KeyedSums
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import PARENT, Batch, IntArray

MAX_FUNCTIONS = 50  # listed for each group
_NODE_BITS = 32
_MAX_DIGITS = 12  # that are read of a frame's number
# The usual names of the function with which a decorator replaces the one that it decorates.
_WRAPPER_NAME = re.compile(r"(\w*_)?(wrapper|wrapped|inner|decorated|decorator)(_\w*)?")


class _Function(NamedTuple):
    name: str
    file: str
    line: int


class _Frame(NamedTuple):
    """The innermost frame of a sampled stack."""

    caller: int  # for the hook's samples, the number of the calling frame; otherwise 0
    function: _Function
    is_user_code: bool  # rather than a library's
    is_local: bool = False  # it is defined inside a function; the hook does not say


class _SampledStack(NamedTuple):
    """The time that one stack took in one span."""

    calls: list[_Frame]  # outermost first
    span: Label | None  # the innermost span that was open
    is_main_thread: bool
    sampled_ns: int


_IMPORTS = _Function("(imports)", "", 0)


class SampleAggregator(Aggregator):
    """Breaks each region's self time, and the time outside all spans, down by function."""

    kinds = fmt.NESTING_KINDS | {fmt.SAMPLE, fmt.STACK_SAMPLE}
    needs_nodes = True

    def __init__(self, tree: CallTree) -> None:
        super().__init__(tree)
        # By the kind of group, and for a region, its name.
        self._groups: defaultdict[tuple[str, str | None], _Group] = defaultdict(_Group)
        #: The whole stacks of each main process that the line sampler sampled, by process index.
        self.call_stacks: dict[int, CallStacks] = {}

    def wants(self, kinds: frozenset[int], file: FileContext) -> bool:
        if file.reader.process.header.meta.get("sample") is True:
            return not self.kinds.isdisjoint(kinds)
        # Older versions do not say in the header whether they sample. Finding the node of every
        # begin and end is slow, so wait for the file's first sample.
        return fmt.SAMPLE in kinds or file.state(_FileSamples).has_samples

    def restore(self, folded: FoldedTotals, file: FileContext) -> None:
        file.state(_FileSamples).restore(folded)
        if self.wants(self.kinds - {fmt.SAMPLE}, file):
            file.state(_FileSamples).compiled_labels.update(folded.labels_of_compiled_spans())
            file.state(WallStacks, file.reader.labels).add(folded.stack_samples())

    def add(self, records: Records, file: FileContext) -> None:
        file.state(_FileSamples).add(records.batch, records.nodes)
        if fmt.STACK_SAMPLE in records.kinds:
            file.state(WallStacks, file.reader.labels).add(records.select(fmt.STACK_SAMPLE))

    def finish(self, end: FileEnd, file: FileContext) -> None:
        samples, labels = file.state(_FileSamples), file.reader.labels
        is_worker = file.reader.process.is_worker
        if samples.has_samples:
            stacks = self._stacks_from_hook(samples, labels)
        else:
            wall_stacks = file.state(WallStacks, labels)
            stacks = _stacks_from_sampler(wall_stacks)
            if not (is_worker or end.running) and (whole := wall_stacks.call_stacks()).wall_ns:
                self.call_stacks[file.process_index] = whole
        compiled_regions = {labels[label_id].name for label_id in samples.compiled_labels}
        for calls, span, is_main_thread, sampled_ns in stacks:
            if span is None:
                kind = "untracked" if is_main_thread and not is_worker else "background"
                self._groups[kind, None].add(calls, sampled_ns)
            elif span.category == fmt.REGION and span.name not in compiled_regions:
                self._groups["region", span.name].add(calls, sampled_ns)

    def _stacks_from_hook(
        self, samples: "_FileSamples", labels: Mapping[int, Label]
    ) -> Iterator[_SampledStack]:
        frames = dict(filter(None, map(_parse_frame, labels.values())))
        for key, sampled_ns in samples.times.as_dict().items():
            label_id, node = divmod(key, 1 << _NODE_BITS)
            parsed = _parse_frame(labels[label_id])
            stack = _stack_of(parsed[0], frames) if parsed else []
            if not stack:
                continue
            span = None if node == ROOT else self.tree.source_labels[self.tree.row_of[node]]
            # The first frame stands for the thread, and only the main thread's has a line.
            yield _SampledStack(stack[1:], span, bool(stack[0].function.line), sampled_ns)

    def merge(self, other: Self, rows: IntArray, nodes: IntArray) -> None:
        for key, group in other._groups.items():
            self._groups[key].merge(group)
        self.call_stacks |= other.call_stacks

    def contribute(self, summary: SummaryData, rows: Mapping[int, Row]) -> None:
        # Dropping calls keeps every sample, so those outside all spans would include such calls.
        regions_only = drops_calls(summary["narrowing"])
        groups = [
            SampleGroup(
                region=name, kind=kind, sampled_ns=group.sampled_ns, functions=group.functions()
            )
            for (kind, name), group in self._groups.items()
            if kind == "region" or not regions_only
        ]
        summary["samples"] = sorted(groups, key=_group_order)


def _stacks_from_sampler(wall_stacks: WallStacks) -> Iterator[_SampledStack]:
    for functions, span, is_main_thread, wall_ns in wall_stacks:
        calls = [
            _Frame(
                0,
                # As pyinstrument does, name a function with its class but not its outer function.
                _Function(label.name.rpartition("<locals>.")[2], label.file, label.line),
                bool(label.flags & fmt.FUNCTION_OWN),
                "<locals>" in label.name,
            )
            for label in functions
        ]
        yield _SampledStack(calls, span, is_main_thread, wall_ns)


def _entry_point(library_frames: list[_Frame]) -> _Function:
    """Return the function that the user's code called, which may be inside decorators' wrappers."""
    for _, function, _, is_local in library_frames:
        is_generated = function.file.startswith(("<string>", "<decorator-gen"))
        if not (is_local or is_generated or _WRAPPER_NAME.fullmatch(function.name)):
            return function
    return library_frames[0].function


def _group_order(group: SampleGroup) -> tuple[bool, int, str, str]:
    """Sort longest first, but background threads last: idle ones wait for the whole run."""
    return group["kind"] == "background", -group["sampled_ns"], group["region"] or "", group["kind"]


def sampling_problems(metadata: Iterable[Mapping[str, str]]) -> list[Finding]:
    """Return a finding for each cause of missing samples in the `metadata` of the processes."""
    causes = {items[fmt.SAMPLING_PROBLEM] for items in metadata if fmt.SAMPLING_PROBLEM in items}
    advice = "The times of spans are not affected. If another profiler is active, run without it."
    return [
        finding(
            "not-sampled", "warning", "", f"Samples are missing, as {cause}. {advice}", cause=cause
        )
        for cause in sorted(causes)
    ]


class _FileSamples:
    """The time that the hook sampled in one file, by stack and by node."""

    def __init__(self) -> None:
        #: Nanoseconds. The key is `label << _NODE_BITS | node`, with the label of the stack.
        self.times = KeyedSums()
        #: The labels of spans that compiled code emitted, in which there is no Python to sample.
        self.compiled_labels: set[int] = set()
        # The rest is by thread: the time of its last sample, how much of the time since then has
        # been divided among nodes, and those amounts, which wait for the next sample's stack.
        self._last_sample_ns: dict[int, int] = {}
        self._divided_ns: dict[int, int] = {}
        self._pending: defaultdict[int, KeyedSums] = defaultdict(KeyedSums)

    @property
    def has_samples(self) -> bool:
        return bool(self._last_sample_ns)

    def restore(self, folded: FoldedTotals) -> None:
        """Continue from the totals of a folded file."""
        threads, times = folded.checkpoint[fold.HOOK_THREAD], folded.checkpoint[fold.HOOK_TIME]
        for thread, last_sample_ns, divided_ns in threads.tuples(*fold.HOOK_THREAD.columns):
            self._last_sample_ns[thread], self._divided_ns[thread] = last_sample_ns, divided_ns
        times = times.replace(node=folded.nodes[times["node"]])
        known, pending = times.where(times["stack"] > 0), times.where(times["stack"] == 0)
        self.times.add(known["stack"] << _NODE_BITS | known["node"], known["sampled_ns"])
        for thread, node, sampled_ns in pending.tuples("thread", "node", "sampled_ns"):
            self._pending[thread].add(np.array([node]), sampled_ns)

    def add(self, batch: Batch, nodes: IntArray) -> None:
        """Add records. `nodes` has the node that was open on each one's track just before it."""
        kinds = batch.kind
        is_compiled = (kinds == fmt.BEGIN) & batch.is_native
        self.compiled_labels.update(np.unique(batch.label[is_compiled]).tolist())
        # The spans of a parallel loop's workers are ignored: the time is the launching span's.
        indexes = np.flatnonzero((batch.nests & (batch.field(PARENT) <= 0)) | (kinds == fmt.SAMPLE))
        indexes = indexes[np.argsort(batch.thread[indexes], kind="stable")]
        for of_thread in np.split(indexes, np.flatnonzero(np.diff(batch.thread[indexes])) + 1):
            if len(of_thread):
                self._add_thread(batch[of_thread], nodes[of_thread])

    def _add_thread(self, records: Batch, nodes: IntArray) -> None:
        """Add one thread's begins, ends and samples."""
        thread, is_sample = int(records.thread[0]), records.kind == fmt.SAMPLE
        if thread not in self._last_sample_ns:
            if not is_sample.any():
                return
            self._last_sample_ns[thread] = int(records.time[is_sample][0])
        sample_times = np.append(self._last_sample_ns[thread], records.time[is_sample])
        next_sample = is_sample.cumsum() - is_sample  # the index of the sample at or after each
        elapsed_ns = records.time - sample_times[next_sample]
        # Nothing is divided until the next sample falls due. The first record after that moment
        # gets all the time since the last sample, and each later one the time since the previous.
        divided_ns = elapsed_ns * ((elapsed_ns >= fmt.SAMPLE_INTERVAL_NS) | is_sample)
        divided_before = np.append(self._divided_ns.get(thread, 0), (divided_ns * ~is_sample)[:-1])
        amounts = divided_ns - divided_before

        stacks = records.label[is_sample]
        if len(stacks) and thread in self._pending:
            pending_nodes, pending_ns = self._pending.pop(thread).result()
            self.times.add(stacks[0] << _NODE_BITS | pending_nodes, pending_ns)
        has_stack = (next_sample < len(stacks)) & (amounts > 0)
        keys = stacks[next_sample[has_stack]] << _NODE_BITS | nodes[has_stack]
        self.times.add(keys, amounts[has_stack])
        is_pending = (next_sample == len(stacks)) & (amounts > 0)
        if is_pending.any():
            self._pending[thread].add(nodes[is_pending], amounts[is_pending])
        self._last_sample_ns[thread] = int(sample_times[-1])
        self._divided_ns[thread] = 0 if is_sample[-1] else int(divided_ns[-1])


class _Group:
    """The sampled time of one region, of the untracked time, or of background threads."""

    def __init__(self) -> None:
        self.sampled_ns = 0
        self._self_ns: Counter[_Function] = Counter()
        self._total_ns: Counter[_Function] = Counter()
        # For each function, its self time by caller.
        self._callers: defaultdict[_Function, Counter[_Function]] = defaultdict(Counter)

    def add(self, stack: list[_Frame], sampled_ns: int) -> None:
        """Add the time of one stack, which is given outermost first.

        All the time inside a library counts for the library function that the user's code called.
        """
        self.sampled_ns += sampled_ns
        user_depths = [depth for depth, frame in enumerate(stack) if frame.is_user_code]
        path = [stack[depth].function for depth in user_depths]
        library_depth = user_depths[-1] + 1 if user_depths else 0
        library_calls = [frame.function for frame in stack[library_depth:]]
        if library_calls and library_calls[0].file.startswith("<frozen importlib"):
            path.append(_IMPORTS)
        elif user_depths and library_calls:
            path.append(_entry_point(stack[library_depth:]))
        elif library_calls:  # the program is an installed package, run with -m
            path = library_calls
        if path:
            self._self_ns[path[-1]] += sampled_ns
            self._total_ns.update(dict.fromkeys(path, sampled_ns))
        if len(path) > 1:
            self._callers[path[-1]][path[-2]] += sampled_ns

    def merge(self, other: "_Group") -> None:
        self.sampled_ns += other.sampled_ns
        self._self_ns.update(other._self_ns)
        self._total_ns.update(other._total_ns)
        for function, callers in other._callers.items():
            self._callers[function].update(callers)

    def functions(self) -> list[SampledFunction]:
        """Return the functions with the most self time, longest first."""

        def longest_first(function: _Function) -> tuple[int, int, _Function]:
            return -self._self_ns[function], -self._total_ns[function], function

        return [
            SampledFunction(
                name=function.name,
                file=None if function.file in ("", "<built-in>") else function.file,
                line=function.line or None,
                self_ns=self._self_ns[function],
                total_ns=self._total_ns[function],
                caller=self._main_caller(function),
            )
            for function in sorted(self._total_ns, key=longest_first)[:MAX_FUNCTIONS]
        ]

    def _main_caller(self, function: _Function) -> str | None:
        """Return the name of the caller under which a function had the most self time."""
        callers = self._callers[function]
        return max(sorted(callers), key=callers.__getitem__).name if callers else None


def _parse_frame(label: Label) -> tuple[int, _Frame] | None:
    """Return the number and the frame of a FRAME label, or None for any other label."""
    number, owner, name = (*label.name.split(" ", 2), "", "")[:3]
    if label.category != fmt.FRAME or not (number.isascii() and number[:_MAX_DIGITS].isdigit()):
        return None
    frame = _Frame(label.parent, _Function(name, label.file, label.line), owner == "own")
    return int(number[:_MAX_DIGITS]), frame


def _stack_of(number: int, frames: Mapping[int, _Frame]) -> list[_Frame]:
    """Return the stack that ends in frame `number`, starting with the frame for its thread.

    The stack is empty if a frame is missing. A caller must have a lower number than its callee,
    so a damaged file cannot make this loop for ever.
    """
    stack = []
    while (frame := frames.get(number)) and frame.caller < number:
        stack.append(frame)
        number = frame.caller
    return stack[::-1] if number == 0 else []
