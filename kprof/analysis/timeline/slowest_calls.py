"""Finding where on the timeline the slowest call of each row, and of each node of the tree, is.

Calls are measured as the summary measures them: without compilation, and without paused time.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kprof.analysis.intervals import PauseClock
from kprof.analysis.pairing.call_tree import OUTSIDE, ROOT, RowKey
from kprof.analysis.schema import Narrowing
from kprof.analysis.sums import padded_to
from kprof.analysis.timeline.batches import TimelineBatch
from kprof.analysis.timeline.stream import SpanStream
from kprof.analysis.timeline.tracks import Track
from kprof.tracefile.read.run import Run


class Call(NamedTuple):
    """One call. Its times count from the start of the run, and are clipped to a filter's window."""

    duration_ns: int  # as the summary counts it
    start_ns: int
    end_ns: int
    track: Track


@dataclass
class SlowestTree:
    """A node of the summary's call tree, with its slowest call."""

    call: Call | None = None
    children: dict[RowKey, "SlowestTree"] = field(default_factory=dict)


class SlowestCalls:
    """Keeps the slowest call of each node. Call `add` with each batch of `stream`."""

    def __init__(self, stream: SpanStream) -> None:
        self._stream = stream
        self._duration_ns = np.zeros(0, np.int64)  # by node; -1 if it has had no span
        self._calls: dict[int, Call] = {}  # by node

    @classmethod
    def kept_by(cls, narrowing: Narrowing, run: Run) -> "SlowestCalls":
        """Read a run, and return the slowest of the calls that a filter keeps."""
        stream = SpanStream(run, narrowing=narrowing)
        slowest = cls(stream)
        for batch in stream:
            slowest.add(batch)
        return slowest

    def add(self, batch: TimelineBatch) -> None:
        stream, spans = self._stream, batch.spans
        duration_ns = spans.end_ns - spans.start_ns - spans.compile_ns
        process = stream.run.processes[batch.process]
        if clock := PauseClock(process.pauses):
            shift_ns = process.shift_ns
            duration_ns -= clock.paused_ns(spans.start_ns - shift_ns, spans.end_ns - shift_ns)
        duration_ns = duration_ns.clip(0)
        self._duration_ns = padded_to(self._duration_ns, len(stream.tree.row_of), -1)
        slower = np.flatnonzero(duration_ns > self._duration_ns[spans.node])
        np.maximum.at(self._duration_ns, spans.node[slower], duration_ns[slower])
        slowest = slower[duration_ns[slower] == self._duration_ns[spans.node[slower]]]
        nodes, first_of_each = np.unique(spans.node[slowest], return_index=True)
        for node, index in zip(nodes.tolist(), slowest[first_of_each].tolist(), strict=True):
            start_ns = max(int(spans.start_ns[index]) - stream.start_ns, 0)
            end_ns = max(int(spans.end_ns[index]) - stream.start_ns, start_ns)
            track = stream.tracks[spans.track[index]]
            self._calls[node] = Call(int(duration_ns[index]), start_ns, end_ns, track)

    def by_row(self) -> dict[RowKey, Call]:
        """Return each row's slowest call. That is its work on a device, if that was timed."""
        tree, keys = self._stream.tree, list(self._stream.tree.rows)

        def rank(node: int) -> tuple[bool, int, int]:
            call = self._calls[node]
            return call.track.kind == "stream", call.duration_ns, -call.start_ns

        # Of the nodes of one row, the last in this order is kept.
        return {
            keys[tree.row_of[node]]: self._calls[node] for node in sorted(self._calls, key=rank)
        }

    def by_node(self) -> SlowestTree:
        """Return the root of a tree with the shape that `summary.rows.build_tree` gives."""
        tree, keys = self._stream.tree, list(self._stream.tree.rows)
        root = SlowestTree()
        entries = {ROOT: root, OUTSIDE: SlowestTree()}
        for node in range(OUTSIDE + 1, len(tree.row_of)):  # a parent comes before its children
            row, parent = tree.row_of[node], tree.parent_of[node]
            if tree.is_compile[row] and parent > OUTSIDE:
                parent = parent if tree.is_compile[tree.row_of[parent]] else ROOT
            entry = entries[node] = entries[parent].children.setdefault(keys[row], SlowestTree())
            call = self._calls.get(node)
            if call and (entry.call is None or call.duration_ns > entry.call.duration_ns):
                entry.call = call
        return root
