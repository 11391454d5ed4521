"""Folding spans: pairing them, numbering their nodes, and adding up their times."""

import struct

from kprof.tracefile import fold_layout as entries
from kprof.tracefile import layout as fmt
from kprof.tracefile.fold.pause_times import PauseTimes
from kprof.tracefile.fold.table import Entry, Table, unsaved_type

_FLOAT32, _UINT32 = struct.Struct("<f"), struct.Struct("<I")
_KEPT_BEGIN_FLAGS = fmt.ORIGIN_MASK | fmt.BEGIN_PUSHED
_NOT_A_CALL = fmt.END_ABANDONED | fmt.END_CONTINUED

#: How many nodes, threads and compilations there are.
_COUNTS = unsaved_type(-5, "", "nodes threads compilations")
#: The number of spans that are open on a track.
_TRACK = unsaved_type(-6, "track", "depth")
#: Exists for each thread that has totals of its own.
_THREAD = unsaved_type(-7, "thread", "exists")
#: `slow_calls` counts the node's `slow_call` entries, and `slow_ns` is the lowest of their totals.
_NODE_STATE = unsaved_type(-8, "node", "label history_shift slow_calls slow_ns")


class SpanFolder:
    """Adds spans to `table`. `start_ns` is the start time of the file."""

    def __init__(self, table: Table, start_ns: int, pauses: PauseTimes) -> None:
        self._table, self._start_ns, self._pauses = table, start_ns, pauses
        #: The labels whose category is COMPILE.
        self.compile_labels: set[int] = set()

    def node(self, parent: int, label: int) -> int:
        """Return the number of the node for `label` under `parent`, adding it if it is new."""
        entry = self._table.get(entries.NODE, parent, label)
        if not entry.node:
            counts = self._table.get(_COUNTS)
            entry.node = entries.FIRST_NODE + counts.nodes
            counts.nodes += 1
            shift = entries.MIN_HISTORY_SHIFT
            self._table.create(_NODE_STATE, entry.node, label=label, history_shift=shift)
        return int(entry.node)

    def enclosing_node(self, track: int, path: int) -> int:
        """Return the node of a track's innermost open span, or else of `path`, or else the root."""
        if state := self._table.find(_TRACK, track):
            return int(self._table.get(entries.OPEN_SPAN, track, state.depth - 1).node)
        return self.node(entries.ROOT_NODE, path) if path else entries.ROOT_NODE

    def thread_key(self, thread: int) -> int:
        """Return the id under which a thread's totals are kept."""
        if not self._table.find(_THREAD, thread):
            counts = self._table.get(_COUNTS)
            if counts.threads == entries.MAX_FOLDED_THREADS:
                return entries.OTHER_THREADS
            counts.threads += 1
            self._table.create(_THREAD, thread)
        return thread

    def begin(self, track: int, thread: int, path: int, label: int, flags: int, ns: int) -> int:
        """Open a span at the time `ns`, and return its node."""
        table = self._table
        node = self.enclosing_node(track, path)
        state = table.get(_TRACK, track)
        if not (state.depth and table.get(_NODE_STATE, node).label == label):
            node = self.node(node, label)
        table.create(
            entries.OPEN_SPAN,
            track,
            state.depth,
            node=node,
            begin_flags=flags,
            start_ns=ns,
            thread=thread,
        )
        state.depth += 1
        return node

    def end(self, track: int, flags: int, end_ns: int, fields: dict[int, int]) -> bool:
        """End a track's innermost open span. Return False if it has none."""
        table = self._table
        state = table.find(_TRACK, track)
        if state is None:
            return False
        state.depth -= 1
        span = table.pop(entries.OPEN_SPAN, track, state.depth)
        assert span is not None
        parent = table.find(entries.OPEN_SPAN, track, state.depth - 1)
        if parent is None:
            table.pop(_TRACK, track)

        is_compile = table.get(_NODE_STATE, span.node).label in self.compile_labels
        duration_ns = self._pauses.time_between(span.start_ns, end_ns)
        self_ns = duration_ns - span.child_ns
        left_out_ns = 0 if is_compile else span.compile_ns
        total_ns = duration_ns - left_out_ns
        if parent:
            parent.child_ns += duration_ns
            parent.compile_ns += span.compile_ns + (self_ns if is_compile else 0)
        sums = self._count(span, flags, end_ns, total_ns)
        sums.self_ns += self_ns
        # A self call shares the node of its parent, whose total includes it.
        if not (parent and parent.node == span.node):
            sums.total_ns += total_ns
            sums.compile_ns += left_out_ns
        for counter in fmt.COUNTERS:
            _add_counter(counter.name, fields.get(counter.tag, -1), span, parent, sums, is_compile)
        if is_compile:
            counts = table.get(_COUNTS)
            table.create(
                entries.COMPILATION,
                counts.compilations,
                node=span.node,
                thread=span.thread,
                start_ns=span.start_ns,
                end_ns=end_ns,
                total_ns=total_ns,
                self_ns=self_ns,
            )
            counts.compilations += 1
        return True

    def add_unnested(self, label: int, thread: int, flags: int, start_ns: int, end_ns: int) -> None:
        """Add the span of a section or of a parallel loop."""
        compile_ns = 0
        for serial in reversed(range(self._table.get(_COUNTS).compilations)):
            compilation = self._table.get(entries.COMPILATION, serial)
            if compilation.end_ns <= start_ns:
                break
            if compilation.thread == thread:
                compile_ns += compilation.self_ns
        duration_ns = self._pauses.time_between(start_ns, end_ns)
        compile_ns = min(compile_ns, duration_ns)
        total_ns = duration_ns - compile_ns
        node = self.node(entries.OUTSIDE_NODE, label)
        span = Entry(node=node, begin_flags=flags, start_ns=start_ns, thread=thread)
        sums = self._count(span, 0, end_ns, total_ns)
        sums.total_ns += total_ns
        sums.self_ns += total_ns
        sums.compile_ns += compile_ns

    def _count(self, span: Entry, end_flags: int, end_ns: int, total_ns: int) -> Entry:
        """Count a span that has ended, and return the `spans` entry for the sums of its times."""
        table, node = self._table, span.node
        begin_flags = span.begin_flags & _KEPT_BEGIN_FLAGS
        sums = table.get(entries.SPANS, node, self.thread_key(span.thread), begin_flags, end_flags)
        sums.min_ns = min(sums.min_ns, total_ns) if sums.count else total_ns
        sums.max_ns = max(sums.max_ns, total_ns)
        sums.count += 1
        if end_flags & _NOT_A_CALL:
            return sums

        bucket = _UINT32.unpack(_FLOAT32.pack(total_ns))[0] >> entries.BUCKET_SHIFT
        index = bucket % entries.BUCKETS_PER_ENTRY
        counts = vars(table.get(entries.HISTOGRAM, node, bucket - index))
        counts[entries.HISTOGRAM.values[index]] += 1
        state = table.get(_NODE_STATE, node)
        if state.slow_calls < entries.SLOWEST_CALLS or total_ns > state.slow_ns:
            self._keep_slow_call(span, total_ns, state)
        elapsed_ns = end_ns - self._start_ns
        if elapsed_ns >> state.history_shift >= entries.HISTORY_INTERVALS:
            self._coarsen_history(node, state, entries.history_shift(elapsed_ns))
        shift = state.history_shift
        interval = table.get(entries.HISTORY, node, shift, elapsed_ns >> shift)
        interval.calls += 1
        interval.total_ns += total_ns
        return sums

    def _keep_slow_call(self, span: Entry, total_ns: int, state: Entry) -> None:
        """Put a call among its node's slowest, in a new place or in that of the fastest."""
        is_full = state.slow_calls == entries.SLOWEST_CALLS
        state.slow_calls += not is_full
        places = range(state.slow_calls)
        calls = [self._table.get(entries.SLOW_CALL, span.node, place) for place in places]
        call = (
            min(calls, key=lambda call: (call.total_ns, -call.start_ns)) if is_full else calls[-1]
        )
        call.total_ns, call.start_ns, call.thread = total_ns, span.start_ns, span.thread
        state.slow_ns = min(call.total_ns for call in calls)

    def _coarsen_history(self, node: int, state: Entry, shift: int) -> None:
        """Merge a node's intervals into the longer ones of `shift`."""
        for index in range(entries.HISTORY_INTERVALS):
            if old := self._table.pop(entries.HISTORY, node, state.history_shift, index):
                new_index = index >> shift - state.history_shift
                merged = self._table.get(entries.HISTORY, node, shift, new_index)
                merged.calls += old.calls
                merged.total_ns += old.total_ns
        state.history_shift = shift


def _add_counter(
    name: str, amount: int, span: Entry, parent: Entry | None, sums: Entry, is_compile: bool
) -> None:
    """Add what a span counted, by the rules for its times. `amount` is negative if unknown."""
    children, compilations = f"{name}_children", f"{name}_compilations"
    inside, totals = vars(span), vars(sums)
    counted = amount if amount >= 0 else inside[children]
    self_amount = counted - inside[children]
    totals[f"{name}_self"] += self_amount
    totals[f"{name}_spans"] += amount >= 0
    if not (parent and parent.node == span.node):
        totals[f"{name}_total"] += counted - (0 if is_compile else inside[compilations])
    if parent:
        vars(parent)[children] += counted
        vars(parent)[compilations] += inside[compilations] + (self_amount if is_compile else 0)
