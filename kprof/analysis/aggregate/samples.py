"""Sampled stacks, shared out among the spans that were open while each stack stood.

pyinstrument takes a sample at the first call or return after it falls due. So the stack stood
from that moment to the sample, however many regions began and ended in between.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from kprof.analysis.pairing.call_tree import ROOT, CallTree
from kprof.analysis.schema import Finding, SampledFunction, SampleGroup, finding
from kprof.analysis.sums import KeyedSums
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import PARENT, Batch, Column

FUNCTIONS = 50  # kept for each group
_NODE_BITS = 32


class _Function(NamedTuple):
    name: str
    file: str
    line: int


class _Frame(NamedTuple):
    caller: int
    function: _Function
    is_own: bool  # the user's, and no library's


_IMPORTS = _Function("(imports)", "", 0)


class Samples:
    """The samples of one process."""

    def __init__(self, labels: Mapping[int, Label], is_worker: bool) -> None:
        self.labels, self.is_worker = labels, is_worker
        self.times = KeyedSums()  # label << _NODE_BITS | node
        self.in_compiled_code: set[int] = set()  # the labels of regions with no Python in them
        self._since: dict[int, int] = {}  # by thread: its last sample's time
        self._counted: dict[int, int] = {}  # how much of the time since then
        self._waiting: defaultdict[int, KeyedSums] = defaultdict(KeyedSums)  # that time, by node

    def wants(self, kinds: Column) -> bool:
        return bool(self._since) or bool((kinds == fmt.SAMPLE).any())

    def add(self, batch: Batch, nodes: Column) -> None:
        """Take records, each with the node that was open on its track just before it."""
        kinds = batch.kind
        is_native = (kinds == fmt.BEGIN) & batch.is_native
        self.in_compiled_code.update(np.unique(batch.label[is_native]).tolist())
        # While a thread works for a parallel loop, its time is its launcher's.
        chosen = ((kinds <= fmt.END) & (batch.field(PARENT) <= 0)) | (kinds == fmt.SAMPLE)
        places = np.flatnonzero(chosen)
        places = places[np.argsort(batch.thread[places], kind="stable")]
        for group in np.split(places, np.flatnonzero(np.diff(batch.thread[places])) + 1):
            if len(group):
                self._add_thread(batch[group], nodes[group])

    def _add_thread(self, records: Batch, nodes: Column) -> None:
        thread, is_sample = int(records.thread[0]), records.kind == fmt.SAMPLE
        if thread not in self._since:
            if not is_sample.any():
                return
            self._since[thread] = int(records.time[is_sample][0])
        starts = np.append(self._since[thread], records.time[is_sample])
        owner = is_sample.cumsum() - is_sample  # the sample that each record comes before
        elapsed = records.time - starts[owner]
        counted = elapsed * ((elapsed >= fmt.SAMPLE_INTERVAL_NS) | is_sample)
        amounts = counted - np.append(self._counted.get(thread, 0), (counted * ~is_sample)[:-1])

        stacks = records.label[is_sample]
        if len(stacks) and thread in self._waiting:
            earlier, sums = self._waiting.pop(thread).result()
            self.times.add(stacks[0] << _NODE_BITS | earlier, sums)
        known, waits = (owner < len(stacks)) & (amounts > 0), (owner == len(stacks)) & (amounts > 0)
        self.times.add(stacks[owner[known]] << _NODE_BITS | nodes[known], amounts[known])
        if waits.any():
            self._waiting[thread].add(nodes[waits], amounts[waits])
        self._since[thread] = int(starts[-1])
        self._counted[thread] = 0 if is_sample[-1] else int(counted[-1])


class Groups:
    """The regions' own time, and the untracked time, by function, over some processes."""

    def __init__(self) -> None:
        self._groups: defaultdict[tuple[str, str | None], _Group] = defaultdict(_Group)

    def add(self, process: Samples, tree: CallTree) -> None:
        if not (times := process.times.as_dict()):
            return
        labels = process.labels
        frames = dict(filter(None, map(_frame_of, labels.values())))
        compiled = {labels[label].name for label in process.in_compiled_code}
        for key, ns in times.items():
            node, frame = key & (1 << _NODE_BITS) - 1, _frame_of(labels[key >> _NODE_BITS])
            if not frame or not (stack := _stack_of(frame[0], frames)):
                continue
            if node != ROOT:
                source = tree.sources[tree.row_of[node]]
                if source.category == fmt.REGION and source.name not in compiled:
                    self._groups["region", source.name].add(stack[1:], ns)
            else:
                is_main = stack[0].function.line and not process.is_worker
                self._groups["untracked" if is_main else "background", None].add(stack[1:], ns)

    def merge(self, other: "Groups") -> None:
        for key, group in other._groups.items():
            self._groups[key].merge(group)

    def build(self, regions_only: bool) -> list[SampleGroup]:
        result = [
            SampleGroup(region=name, kind=kind, sampled_ns=group.ns, functions=group.functions())
            for (kind, name), group in self._groups.items()
            if kind == "region" or not regions_only
        ]
        # Idle threads wait for as long as the program runs, which must not put them first.
        return sorted(
            result,
            key=lambda g: (
                g["kind"] == "background",
                -g["sampled_ns"],
                g["region"] or "",
                g["kind"],
            ),
        )


def problems(notes: Iterable[Mapping[str, str]]) -> list[Finding]:
    causes = sorted({note[fmt.SAMPLING_PROBLEM] for note in notes if fmt.SAMPLING_PROBLEM in note})
    advice = "The spans' times are whole. If there is another profiler, run it without."
    return [
        finding(
            "not-sampled", "warning", "", f"Samples are missing, as {cause}. {advice}", cause=cause
        )
        for cause in causes
    ]


class _Group:
    def __init__(self) -> None:
        self.ns = 0
        self._self_ns: Counter[_Function] = Counter()
        self._total_ns: Counter[_Function] = Counter()
        self._callers: defaultdict[_Function, Counter[_Function]] = defaultdict(Counter)

    def add(self, stack: list[_Frame], ns: int) -> None:
        """Whatever a library does counts for the function of it that the user's code called."""
        self.ns += ns
        own = [place for place, frame in enumerate(stack) if frame.is_own]
        path = [stack[place].function for place in own]
        inside = [frame.function for frame in stack[own[-1] + 1 if own else 0 :]]
        if inside and inside[0].file.startswith("<frozen importlib"):
            path.append(_IMPORTS)
        elif own and inside:
            path.append(inside[0])
        elif inside:  # an installed package, run with -m
            path = inside
        if path:
            self._self_ns[path[-1]] += ns
            self._total_ns.update(dict.fromkeys(path, ns))
        if len(path) > 1:
            self._callers[path[-1]][path[-2]] += ns

    def merge(self, other: "_Group") -> None:
        self.ns += other.ns
        self._self_ns.update(other._self_ns)
        self._total_ns.update(other._total_ns)
        for function, callers in other._callers.items():
            self._callers[function].update(callers)

    def functions(self) -> list[SampledFunction]:
        def longest_first(function: _Function) -> tuple[int, int, _Function]:
            return -self._self_ns[function], -self._total_ns[function], function

        return [
            SampledFunction(
                name=function.name,
                file=None if function.file in ("", "<built-in>") else function.file,
                line=function.line or None,
                self_ns=self._self_ns[function],
                total_ns=self._total_ns[function],
                caller=max(sorted(callers), key=callers.__getitem__).name if callers else None,
            )
            for function in sorted(self._total_ns, key=longest_first)[:FUNCTIONS]
            for callers in [self._callers[function]]
        ]


def _frame_of(label: Label) -> tuple[int, _Frame] | None:
    number, whose, name = (*label.name.split(" ", 2), "", "")[:3]
    if label.category != fmt.FRAME or not (number.isascii() and number[:12].isdigit()):
        return None
    return int(number[:12]), _Frame(label.dev_id, _Function(name, *label[3:]), whose == "own")


def _stack_of(number: int, frames: Mapping[int, _Frame]) -> list[_Frame]:
    """Return a stack from its thread inwards. A caller's number is the lower, so this ends."""
    stack = []
    while (frame := frames.get(number)) and frame.caller < number:
        stack.append(frame)
        number = frame.caller
    return stack[::-1] if number == 0 else []
