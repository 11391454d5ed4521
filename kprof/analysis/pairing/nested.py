"""Pairing begins with ends, a batch at a time and with no loop over events.

Sorted by track and then by depth, each begin is followed at once by its own end.

Pairing in C, for totals: spans that are alike, and about as long, come back folded into one.
"""

from typing import Any, NamedTuple

import numpy as np

from kprof.analysis.pairing.call_tree import ROOT, CallTree
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.batch import EVENT_ID, Batch, Column, concatenate

# Fields for a timeline. Where records are numbered in ORDER, begins are given the other two.
ORDER, END_ORDER, DEPTH = -10, -11, -12


class Folded(NamedTuple):
    """Of spans that each stand for several. Their lengths are sums, and they have no times."""

    calls: Column
    min_ns: Column  # all of their totals are in this one's bucket
    max_ns: Column


class PairedSpans(NamedTuple):
    """PairedSpans that have ended, as columns."""

    begin: Batch
    end_flags: Column
    end_ns: Column
    row: Column
    node: Column
    total_ns: Column  # without the compilation inside it, unless it is a compilation itself
    self_ns: Column
    compile_ns: Column
    is_repeat: Column  # called directly by itself, so its parent has counted its time
    adopter: Column  # the node of the span on another track that launched it, or ROOT
    folded: Folded | None = None


class Paired(NamedTuple):
    spans: PairedSpans  # those that end in the batch
    orphans: Column  # the places in it of ends that have no begin
    around: Column  # for each instant, the node of the innermost span open round it, or ROOT


class Instants(NamedTuple):
    """Moments among a batch's records."""

    track: Column
    place: Column  # how many of the records come before


class _Progress(NamedTuple):
    """What is known so far of some spans."""

    node: Column
    child_ns: Column
    compile_ns: Column
    adopter: Column


class Pairer:
    """Pairs the spans of one process. Those still open are carried into the next batch."""

    def __init__(self, tree: CallTree, keep: tuple[int, ...] = (EVENT_ID,)) -> None:
        self._tree, self._keep = tree, keep  # the fields that begins keep
        none = np.zeros(0, np.int64)
        self.open = Batch(none, none, none, {})  # their begins, outermost first
        self._progress = _Progress(none, none, none, none)

    def pair(
        self,
        batch: Batch,
        row_of_label: Column,
        launchers: Column | None = None,
        instants: Instants | None = None,
    ) -> Paired:
        """Take begins and ends.

        `launchers` has, for each record, the node under which its track's outermost spans hang.
        """
        carried = len(self.open)
        ids = {tag: column for tag, column in batch.fields.items() if tag in self._keep}
        events = concatenate([self.open, Batch(batch.head, batch.time, batch.context, ids)])
        events, origin, level, orphans = _by_track(events)
        begins, ends, closed, parent = _match(events.kind == fmt.BEGIN, level)

        progress = _Progress(np.full(len(begins), -1), *np.zeros((3, len(begins)), np.int64))
        was_open = np.flatnonzero(origin[begins] < carried)
        for column, earlier in zip(progress, self._progress, strict=True):
            column[was_open] = earlier[origin[begins[was_open]]]
        node, child_ns, compile_ns, adopter = progress
        if launchers is not None:
            outermost = np.flatnonzero((parent < 0) & (node < 0))
            adopter[outermost] = launchers[origin[begins[outermost]] - carried]

        begin = events[begins]
        if ORDER in ids:
            begin.fields |= {END_ORDER: events.fields[ORDER][ends], DEPTH: level[begins]}
        row = row_of_label[begin.label]
        self._place(node, row, parent, level[begins], adopter)
        end_ns = events.time[ends]
        duration = (end_ns - begin.time) * closed
        nested = slice(int(np.searchsorted(parent, 0)), None)
        np.add.at(child_ns, parent[nested], duration[nested])
        self_ns = duration - child_ns

        is_compile = self._tree.is_compile[row]
        if (ended := is_compile & closed).any():
            compile_ns += _sum_inside(events, begins, ends, closed, self_ns * ended)
        left_out = compile_ns * ~is_compile
        is_repeat = np.zeros(len(node), bool)
        is_repeat[nested] = node[nested] == node[parent[nested]]

        still_open = np.flatnonzero(~closed)
        self.open = begin[still_open]
        self._progress = _Progress(*(column[still_open] for column in progress))
        done = np.flatnonzero(closed)
        columns = (end_ns, row, node, duration - left_out, self_ns, left_out, is_repeat, adopter)
        finished: list[Any] = [column[done] for column in columns]
        spans = PairedSpans(begin[done], events.flags[ends[done]], *finished)
        around = origin[:0]
        if instants is not None:
            after = np.zeros(len(events), np.int64)  # what is open just after each record
            after[begins] = node
            after[ends[done]] = np.where(parent < 0, ROOT, node[parent])[done]
            around = _last_before(events.track, origin - carried, after, instants)
        return Paired(spans, orphans - carried, around)

    def ends_at(self, time_ns: int) -> Batch:
        """Return ends that abandon every open span."""
        count = len(self.open)
        head = np.full(count, fmt.END | fmt.END_ABANDONED << fmt.FLAGS_SHIFT)
        return Batch(head, np.full(count, time_ns), self.open.context, {})

    def _place(
        self, node: Column, row: Column, parent: Column, level: Column, adopter: Column
    ) -> None:
        """Give the new spans their nodes, level by level, since a child's follows its parent's."""
        new = np.flatnonzero(node < 0)
        for group in np.split(new, np.flatnonzero(np.diff(level[new])) + 1) if len(new) else ():
            above = node[parent[group]] if level[group[0]] else adopter[group]
            node[group] = self._tree.nodes(above, row[group])


def pair_up(events: Batch) -> tuple[Column, Column, Column]:
    """Return the places of each span's begin and its end, and whether it has that end."""
    events, origin, level, _ = _by_track(events)
    begins, ends, closed, _ = _match(events.kind == fmt.BEGIN, level)
    return origin[begins], origin[ends], closed


def _by_track(events: Batch) -> tuple[Batch, Column, Column, Column]:
    """Return the events grouped by track, where each came from, their levels, and the orphans."""
    origin = np.arange(len(events))
    track = events.track
    if (track != track[:1]).any():
        origin = np.argsort(track, kind="stable")
        events, track = events[origin], track[origin]
    is_begin = events.kind == fmt.BEGIN
    step = is_begin * 2 - 1
    depth = step.cumsum()
    starts = np.append(0, np.flatnonzero(track[1:] != track[:-1]) + 1)
    sizes = np.diff(starts, append=len(track))
    if len(starts) > 1:
        depth -= np.repeat(depth[starts] - step[starts], sizes)
    if depth.min(initial=0) >= 0:
        return events, origin, depth - is_begin, origin[:0]

    # A begin can be lost when its track moved between threads. An orphan sets a new low.
    apart = np.repeat(np.arange(len(starts)) * (len(track) + 1), sizes)
    low = np.minimum.accumulate(depth.clip(max=0) - apart) + apart
    low_before = np.append(0, low[:-1])
    low_before[starts] = 0
    kept = low == low_before
    return events[kept], origin[kept], (depth - low - is_begin)[kept], origin[~kept]


def _match(is_begin: Column, level: Column) -> tuple[Column, Column, Column, Column]:
    """Return each span's begin, its end, whether it has one, and its parent span or -1."""
    small = level.max(initial=0) < 1 << 16  # NumPy has a radix sort for 16 bits
    order = np.argsort(level.astype(np.uint16) if small else level, kind="stable")
    opens = np.append(is_begin[order], True)
    places = np.flatnonzero(opens[:-1])
    begins, ends = order[places], order.take(places + 1, mode="clip")

    # A parent is the last span before its child, one level up.
    key = level[begins] * len(level) + begins
    parent = np.searchsorted(key, key - len(level)) - 1
    return begins, ends, ~opens[places + 1], parent


def _last_before(track: Column, place: Column, values: Column, instants: Instants) -> Column:
    """Return, for each instant, the value of the last record before it on its track, or ROOT."""
    keys = (track.astype(np.int64) << 31) + place
    last = keys.searchsorted((instants.track.astype(np.int64) << 31) + instants.place) - 1
    same_track = np.append(track, -1)[last] == instants.track
    return np.where(same_track, np.append(values, ROOT)[last], ROOT)


def _sum_inside(
    events: Batch, begins: Column, ends: Column, closed: Column, amounts: Column
) -> Column:
    """Return, for each span, the sum of the amounts of the spans that have ended inside it."""
    running = np.zeros(len(events), np.int64)
    running[ends[closed]] = amounts[closed]
    running = running.cumsum()
    track = events.track
    last = np.where(closed, ends, np.searchsorted(track, track[begins], "right")) - 1
    inside: Column = running[last] - running[begins]
    return inside


_FRAME_WORDS, _SPAN_WORDS = 11, 15  # of the structures in `_native/scan/pair.c`
_NONE = np.zeros(0, np.int64)


def fastest_pairer(tree: CallTree, fold: bool) -> Pairer:
    """Without `fold`, each span keeps its own times."""
    return _NativePairer(tree, fold) if scan else Pairer(tree)


class _NativePairer(Pairer):
    def __init__(self, tree: CallTree, fold: bool) -> None:
        super().__init__(tree)
        self._fold, self._frames = fold, _NONE

    def pair(
        self,
        batch: Batch,
        row_of_label: Column,
        launchers: Column | None = None,
        instants: Instants | None = None,
    ) -> Paired:
        tracks, places = instants or (_NONE, _NONE)
        around, tree = np.empty(len(tracks), np.int64), self._tree
        ended, still_open, orphans = scan.pair(
            _words(batch.head),
            _words(batch.time),
            _words(batch.context),
            _NONE if launchers is None else _words(launchers),
            self._frames,
            row_of_label,
            tree.is_compile,
            _words(tracks),
            _words(places),
            around,
            tree.node,
            self._fold,
        )
        frames = np.frombuffer(still_open, np.int64).reshape(-1, _FRAME_WORDS)
        self._frames = frames[np.lexsort((frames[:, 3].astype(np.uint32), frames[:, 4]))]
        place, head, time, context = self._frames.T[:4]
        ids = {}
        if EVENT_ID in batch.fields or EVENT_ID in self.open.fields:
            ids[EVENT_ID] = np.append(self.open.field(EVENT_ID), batch.field(EVENT_ID))[place]
        self.open = Batch(head, time, context, ids)

        columns = np.frombuffer(ended, np.int64).reshape(-1, _SPAN_WORDS).T.copy()
        head, time, context, flags, end_ns, row, node, total_ns, self_ns = columns[:9]
        compile_ns, is_repeat, adopter, *folded = columns[9:]
        spans = PairedSpans(
            Batch(head, time, context, {}),
            flags.astype(np.uint8),
            end_ns,
            row,
            node,
            total_ns,
            self_ns,
            compile_ns,
            is_repeat > 0,
            adopter,
            Folded(*folded),
        )
        return Paired(spans, np.frombuffer(orphans, np.int64), around)


def _words(column: Column) -> Column:
    return np.ascontiguousarray(column, np.int64)
