"""Pairing begins with ends, a batch at a time.

There are two pairers, which give the same sums. `Pairer` uses NumPy, with no loop over records:
once the records are sorted by track and then by depth, each begin is followed at once by its own
end. `_NativePairer` calls `_native/scan/pair.c`, which is faster, and which can also aggregate
spans that are alike and about equally long into one entry.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kprof.analysis.intervals import running_sums
from kprof.analysis.pairing.call_tree import ROOT, CallTree
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.batch import EVENT_ID, Batch, IntArray, concatenate, empty_batch

# Extra fields for a timeline. If the caller numbers the records in the field ORDER, each begin is
# given the number of its end in END_ORDER, and its depth in DEPTH.
ORDER, END_ORDER, DEPTH = -10, -11, -12

_EMPTY = np.zeros(0, np.int64)
_FRAME_CHILD_NS, _FRAME_COMPILE_NS = 6, 7  # the positions of these members in pair.c's `frame`


class Aggregated(NamedTuple):
    """The count, minimum and maximum of entries that each stand for several spans.

    The durations and counters of such an entry are sums, and its begin and end times are not valid.
    """

    calls: IntArray
    min_ns: IntArray  # all of an entry's durations are in the same histogram bucket as this one
    max_ns: IntArray


class CounterSums(NamedTuple):
    """One counter's amounts for some spans, which follow the same rules as their times.

    A span whose end does not carry the counter is taken to have counted only what its children did.
    """

    total: IntArray  # without the compilation inside the span, unless it is a compilation itself
    self_amount: IntArray  # without its children
    spans: IntArray  # how many of the spans that the entry stands for carried the counter


class PairedSpans(NamedTuple):
    """Spans that have ended, as columns."""

    begin: Batch
    end_flags: IntArray
    end_ns: IntArray
    row: IntArray
    node: IntArray
    total_ns: IntArray  # without the compilation inside it, unless it is a compilation itself
    self_ns: IntArray  # without its children
    compile_ns: IntArray  # the compilation that `total_ns` leaves out
    is_self_call: IntArray  # it was called directly by itself, so it shares its parent's node
    launching_node: IntArray  # for a loop worker's outermost span, the launching span's; else ROOT
    aggregated: Aggregated | None = None
    counters: Mapping[int, CounterSums] = {}  # by tag, for the counters that the file has had


class Paired(NamedTuple):
    """The result of pairing one batch."""

    spans: PairedSpans  # those that end in the batch
    orphans: IntArray  # the indexes in the batch of the ends that have no begin
    enclosing_nodes: IntArray  # for each instant, the node of the innermost open span, or ROOT


class Instants(NamedTuple):
    """Moments between a batch's records, at which to find the open span. They are in order."""

    track: IntArray
    records_before: IntArray  # how many of the batch's records come before each


class Inside(NamedTuple):
    """What has ended inside each of some open spans, other than inside its open child."""

    child_ns: IntArray  # the time of its children
    compile_ns: IntArray  # the self time of the compilations
    counts: Mapping[int, IntArray]  # by a counter's tag, the same two amounts as a pair for each


class _Progress(NamedTuple):
    """What is known so far about some spans."""

    node: IntArray
    child_ns: IntArray  # the time of the children that have ended
    compile_ns: IntArray  # the time of the compilations that have ended inside it
    launching_node: IntArray


class _Matched(NamedTuple):
    """The spans among some records that are grouped by track. They are sorted by depth."""

    begins: IntArray  # the index of each span's begin among the records
    ends: IntArray  # the index of its end, which is valid only if it is closed
    closed: IntArray  # whether the records include its end
    parent: IntArray  # the index of its parent among these spans, or -1


class Pairer:
    """Pairs the spans of one process. Those still open are carried into the next batch.

    `keep` has the tags of the fields that the begins keep, and `counters` those of the counters to
    add up. `pair` replaces attributes and never changes them in place, so a shallow copy of a
    pairer is independent of it.
    """

    def __init__(
        self, tree: CallTree, keep: tuple[int, ...] = (EVENT_ID,), counters: tuple[int, ...] = ()
    ) -> None:
        self._tree, self._keep, self._counters = tree, keep, counters
        #: The begins of the spans that are still open, outermost first.
        self.open = empty_batch()
        self._progress = _Progress(_EMPTY, _EMPTY, _EMPTY, _EMPTY)
        # For each counter that has occurred, an array with a pair of sums for each open span. They
        # correspond to `_Progress.child_ns` and `_Progress.compile_ns`.
        self._open_counts: dict[int, IntArray] = {}

    def pair(
        self,
        batch: Batch,
        row_of_label: IntArray,
        launching_nodes: IntArray | None = None,
        instants: Instants | None = None,
    ) -> Paired:
        """Pair the next batch, which must have only begins and ends.

        `launching_nodes` has, for each record, the node under which the outermost spans of its
        track belong. That is ROOT except on the track of a parallel loop's worker.
        """
        carried, open_counts = len(self.open), self._counts_for(batch)
        wanted = (*self._keep, *open_counts)
        fields = {tag: column for tag, column in batch.fields.items() if tag in wanted}
        records = concatenate([self.open, Batch(batch.head, batch.time, batch.context, fields)])
        records, origin, depth, orphans = _group_by_track(records)
        matched = _match(records.kind == fmt.BEGIN, depth)
        begins, ends, closed, parent = matched
        amounts = {tag: records.field(tag)[ends] for tag in open_counts}
        records.fields = {tag: records.fields[tag] for tag in records.fields.keys() - amounts}

        progress = _Progress(np.full(len(begins), -1), *np.zeros((3, len(begins)), np.int64))
        was_open = np.flatnonzero(origin[begins] < carried)
        index_in_open = origin[begins[was_open]]
        for column, earlier in zip(progress, self._progress, strict=True):
            column[was_open] = earlier[index_in_open]
        node, child_ns, compile_ns, launching_node = progress
        if launching_nodes is not None:
            outermost = np.flatnonzero((parent < 0) & (node < 0))
            launching_node[outermost] = launching_nodes[origin[begins[outermost]] - carried]

        begin, span_depth = records[begins], depth[begins]
        if ORDER in fields:
            begin.fields |= {END_ORDER: records.fields[ORDER][ends], DEPTH: span_depth}
        row = row_of_label[begin.label]
        self._assign_nodes(node, row, parent, span_depth, launching_node)
        end_ns = records.time[ends]
        duration = (end_ns - begin.time) * closed
        nested = slice(int(np.searchsorted(parent, 0)), None)  # the spans that have a parent
        np.add.at(child_ns, parent[nested], duration[nested])
        self_ns = duration - child_ns

        is_compile = self._tree.is_compile[row]
        if (ended_compile := is_compile & closed).any():
            compile_ns += _sum_inside(records, matched, self_ns * ended_compile)
        left_out_ns = compile_ns * ~is_compile
        total_ns = duration - left_out_ns
        is_self_call = np.zeros(len(node), bool)
        is_self_call[nested] = node[nested] == node[parent[nested]]

        still_open, done = np.flatnonzero(~closed), np.flatnonzero(closed)
        self.open = begin[still_open]
        self._progress = _Progress(*(column[still_open] for column in progress))
        counters = {}
        for tag, amount in amounts.items():
            counts = np.zeros((len(begins), 2), np.int64)
            counts[was_open] = open_counts[tag][index_in_open]
            sums = _sum_counter(records, matched, span_depth, is_compile, amount, counts)
            counters[tag] = CounterSums(*(column[done] for column in sums))
            open_counts[tag] = counts[still_open]
        self._open_counts = open_counts

        columns = (end_ns, row, node, total_ns, self_ns, left_out_ns, is_self_call, launching_node)
        finished: list[Any] = [column[done] for column in columns]
        spans = PairedSpans(begin[done], records.flags[ends[done]], *finished)
        enclosing_nodes = _EMPTY
        if instants is not None:
            open_after = np.zeros(len(records), np.int64)  # the innermost node after each record
            open_after[begins] = node
            open_after[ends[done]] = np.where(parent < 0, ROOT, node[parent])[done]
            enclosing_nodes = _last_before(records.track, origin - carried, open_after, instants)
        return Paired(spans._replace(counters=counters), orphans - carried, enclosing_nodes)

    def restore(
        self, begins: Batch, row_of_label: IntArray, launching_nodes: IntArray, inside: Inside
    ) -> None:
        """Start with some spans open. Their `begins` must be sorted by depth and then by track."""
        self.pair(begins, row_of_label, launching_nodes)
        self._restore_inside(inside)

    def _restore_inside(self, inside: Inside) -> None:
        # This pairer credits a compilation to all the spans around it as soon as it ends.
        def with_open_children(amounts: IntArray) -> IntArray:
            return running_sums(self.open.track[::-1], amounts[::-1])[::-1]

        compile_ns = with_open_children(inside.compile_ns)
        self._progress = self._progress._replace(child_ns=inside.child_ns, compile_ns=compile_ns)
        self._open_counts = {
            tag: np.stack([counts[:, 0], with_open_children(counts[:, 1])], axis=1)
            for tag, counts in inside.counts.items()
        }

    def ends_at(self, times_ns: IntArray) -> Batch:
        """Return end records that abandon every open span, each at its own time in `times_ns`."""
        count = len(self.open)
        head = np.full(count, fmt.END | fmt.END_ABANDONED << fmt.FLAGS_SHIFT)
        return Batch(head, np.full(count, times_ns), self.open.context, {})

    def _counts_for(self, batch: Batch) -> dict[int, IntArray]:
        """Return a copy of `_open_counts`, with zeros for the counters that are new in `batch`."""
        counts = dict(self._open_counts)
        for tag in self._counters:
            if tag in batch.fields and tag not in counts:
                counts[tag] = np.zeros((len(self.open), 2), np.int64)
        return counts

    def _assign_nodes(
        self,
        node: IntArray,
        row: IntArray,
        parent: IntArray,
        depth: IntArray,
        launching_node: IntArray,
    ) -> None:
        """Fill in `node` for the new spans, outermost first, since each depends on its parent's."""
        new = np.flatnonzero(node < 0)
        if not len(new):
            return
        for level in np.split(new, np.flatnonzero(np.diff(depth[new])) + 1):
            parent_nodes = node[parent[level]] if depth[level[0]] else launching_node[level]
            node[level] = self._tree.nodes(parent_nodes, row[level])


def is_call(end_flags: IntArray) -> IntArray:
    """Return whether each span with these flags on its end counts as a finished call."""
    mask: IntArray = end_flags & (fmt.END_ABANDONED | fmt.END_CONTINUED) == 0
    return mask


def pair_indexes(records: Batch) -> tuple[IntArray, IntArray, IntArray]:
    """Return the index of each span's begin, that of its end, and whether it has an end at all."""
    records, origin, depth, _ = _group_by_track(records)
    matched = _match(records.kind == fmt.BEGIN, depth)
    return origin[matched.begins], origin[matched.ends], matched.closed


def _group_by_track(records: Batch) -> tuple[Batch, IntArray, IntArray, IntArray]:
    """Sort begins and ends by track, and drop the orphans, which are ends that have no begin.

    Return the sorted records, the original index of each, the depth of each one's span, and the
    original indexes of the orphans.
    """
    origin = np.arange(len(records))
    track = records.track
    if (track != track[:1]).any():
        origin = np.argsort(track, kind="stable")
        records, track = records[origin], track[origin]
    is_begin = records.kind == fmt.BEGIN
    step = is_begin * 2 - 1
    open_count = step.cumsum()  # after each record
    starts = np.append(0, np.flatnonzero(track[1:] != track[:-1]) + 1)
    sizes = np.diff(starts, append=len(track))
    if len(starts) > 1:
        open_count -= np.repeat(open_count[starts] - step[starts], sizes)
    if open_count.min(initial=0) >= 0:
        return records, origin, open_count - is_begin, _EMPTY

    # A begin can be lost when its track moved between threads. An orphan is an end that takes the
    # count to a new minimum below zero. The offsets restart the running minimum for each track.
    offsets = np.repeat(np.arange(len(starts)) * (len(track) + 1), sizes)
    minimum = np.minimum.accumulate(open_count.clip(max=0) - offsets) + offsets
    minimum_before = np.append(0, minimum[:-1])
    minimum_before[starts] = 0
    kept = minimum == minimum_before
    return records[kept], origin[kept], (open_count - minimum - is_begin)[kept], origin[~kept]


def _match(is_begin: IntArray, depth: IntArray) -> _Matched:
    """Match the begins and ends that `_group_by_track` returned."""
    fits_16_bits = depth.max(initial=0) < 1 << 16  # NumPy has a fast radix sort for 16 bits
    order = np.argsort(depth.astype(np.uint16) if fits_16_bits else depth, kind="stable")
    sorted_is_begin = np.append(is_begin[order], True)
    positions = np.flatnonzero(sorted_is_begin[:-1])
    begins, ends = order[positions], order.take(positions + 1, mode="clip")

    # A span's parent is the last span that began before it, one level up.
    key = depth[begins] * len(depth) + begins
    parent = np.searchsorted(key, key - len(depth)) - 1
    return _Matched(begins, ends, ~sorted_is_begin[positions + 1], parent)


def _last_before(
    track: IntArray, index: IntArray, values: IntArray, instants: Instants
) -> IntArray:
    """Return, for each instant, the value of the last record before it on its track, or ROOT.

    The records are grouped by `track`, and `index` has their positions in the batch.
    """
    keys = (track.astype(np.int64) << 31) + index
    last = keys.searchsorted((instants.track.astype(np.int64) << 31) + instants.records_before) - 1
    same_track = np.append(track, -1)[last] == instants.track
    return np.where(same_track, np.append(values, ROOT)[last], ROOT)


def _sum_inside(records: Batch, matched: _Matched, amounts: IntArray) -> IntArray:
    """Return, for each span, the sum of the `amounts` of the spans that have ended inside it."""
    begins, ends, closed, _ = matched
    running = np.zeros(len(records), np.int64)
    running[ends[closed]] = amounts[closed]
    running = running.cumsum()
    track = records.track
    last = np.where(closed, ends, np.searchsorted(track, track[begins], "right")) - 1
    inside: IntArray = running[last] - running[begins]
    return inside


def _sum_counter(
    records: Batch,
    matched: _Matched,
    depth: IntArray,
    is_compile: IntArray,
    amounts: IntArray,
    counts: IntArray,
) -> CounterSums:
    """Return one counter's sums for each span, which are valid for the spans that are closed.

    `amounts` has the field of each span's end, or -1. `counts` has what each span's children and
    the compilations inside it counted in earlier batches, and is updated in place.
    """
    closed, parent = matched.closed, matched.parent
    in_children, in_compilations = counts.T
    carries = closed & (amounts >= 0)
    inclusive = np.zeros(len(amounts), np.int64)
    # Deepest first, because a span that lacks the counter passes on the sum of its children.
    levels = np.split(np.arange(len(depth)), np.flatnonzero(np.diff(depth)) + 1)
    for level in reversed(levels):
        counted = np.where(carries[level], amounts[level], in_children[level])
        inclusive[level] = counted * closed[level]
        if level is not levels[0]:
            np.add.at(in_children, parent[level], inclusive[level])
    self_amount = inclusive - in_children
    if (ended_compile := is_compile & closed).any():
        in_compilations += _sum_inside(records, matched, self_amount * ended_compile)
    total = inclusive - in_compilations * ~is_compile
    return CounterSums(total, self_amount, carries.astype(np.int64))


def fastest_pairer(tree: CallTree, aggregate: bool) -> Pairer:
    """Return a pairer that adds up every counter: the C one if it is available.

    Without `aggregate`, each span keeps its own entry, with its begin and end times.
    """
    counters = tuple(counter.tag for counter in fmt.COUNTERS)
    return _NativePairer(tree, counters, aggregate) if scan else Pairer(tree, counters=counters)


class _NativePairer(Pairer):
    """Pairs in C. The begins of its finished spans have no fields."""

    def __init__(self, tree: CallTree, counters: tuple[int, ...], aggregate: bool) -> None:
        super().__init__(tree, counters=counters)
        self._aggregate = aggregate
        self._frames = _EMPTY  # the `frame` structure of each open span, as a row of words

    def pair(
        self,
        batch: Batch,
        row_of_label: IntArray,
        launching_nodes: IntArray | None = None,
        instants: Instants | None = None,
    ) -> Paired:
        instants = instants or Instants(_EMPTY, _EMPTY)
        enclosing_nodes = np.empty(len(instants.track), np.int64)
        open_counts = self._counts_for(batch)
        tags = list(open_counts)
        ended, still_open, orphans, ended_counts, still_open_counts = scan.pair(
            _words(batch.head),
            _words(batch.time),
            _words(batch.context),
            _EMPTY if launching_nodes is None else _words(launching_nodes),
            self._frames,
            row_of_label,
            self._tree.is_compile,
            _words(instants.track),
            _words(instants.records_before),
            np.stack([batch.field(tag) for tag in tags]) if tags else _EMPTY,
            np.stack(list(open_counts.values()), axis=1) if tags else _EMPTY,
            enclosing_nodes,
            self._tree.node,
            len(tags),
            self._aggregate,
        )
        self._keep_open_spans(batch, still_open, still_open_counts, tags)

        # These are the members of the `span` structure, in order.
        columns = np.frombuffer(ended, np.int64).reshape(-1, scan.SPAN_WORDS).T.copy()
        head, time, context, end_flags, end_ns, row, node, total_ns, self_ns, *rest = columns
        compile_ns, is_self_call, launching_node, calls, min_ns, max_ns = rest
        counters = {}
        if tags:
            sums = np.frombuffer(ended_counts, np.int64).reshape(-1, len(tags), scan.SUM_WORDS)
            counters = {tag: CounterSums(*sums[:, index].T) for index, tag in enumerate(tags)}
        spans = PairedSpans(
            Batch(head, time, context, {}),
            end_flags.astype(np.uint8),
            end_ns,
            row,
            node,
            total_ns,
            self_ns,
            compile_ns,
            is_self_call > 0,
            launching_node,
            Aggregated(calls, min_ns, max_ns),
            counters,
        )
        return Paired(spans, np.frombuffer(orphans, np.int64), enclosing_nodes)

    def _restore_inside(self, inside: Inside) -> None:
        self._frames[:, _FRAME_CHILD_NS] = inside.child_ns
        self._frames[:, _FRAME_COMPILE_NS] = inside.compile_ns
        self._open_counts = dict(inside.counts)

    def _keep_open_spans(self, batch: Batch, frames: bytes, counts: bytes, tags: list[int]) -> None:
        """Keep the spans that are open after `batch`, sorted as `Pairer` has them."""
        unsorted = np.frombuffer(frames, np.int64).reshape(-1, scan.FRAME_WORDS)
        # The first members of `frame` are the index, head, time, context and depth.
        order = np.lexsort((unsorted[:, 3].astype(np.uint32), unsorted[:, 4]))
        self._frames = unsorted[order]
        index, head, time, context = self._frames.T[:4]
        fields = {}
        if EVENT_ID in batch.fields or EVENT_ID in self.open.fields:
            fields[EVENT_ID] = np.append(self.open.field(EVENT_ID), batch.field(EVENT_ID))[index]
        self.open = Batch(head, time, context, fields)
        if tags:
            by_counter = np.frombuffer(counts, np.int64).reshape(-1, len(tags), 2)
            self._open_counts = {tag: by_counter[order, number] for number, tag in enumerate(tags)}


def _words(column: IntArray) -> IntArray:
    return np.ascontiguousarray(column, np.int64)
