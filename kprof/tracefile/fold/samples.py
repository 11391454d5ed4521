"""Folding the samples of the line sampler, and those of pyinstrument's hook.

`analysis/aggregate/samples.py` explains how the hook's time is divided among spans.
"""

from kprof.tracefile import fold_layout as entries
from kprof.tracefile import layout as fmt
from kprof.tracefile.fold.table import Table, unsaved_type

_NO_STACK_YET = 0
_LOW_HALF = 0xFFFFFFFF

#: The threads that the hook has sampled, by the time of their last sample.
_HOOKED = unsaved_type(-10, "", "threads")
#: The nodes that have time of a thread's which waits for the stack of its next sample.
_WAITING = unsaved_type(-11, "thread", "nodes")


class SampleFolder:
    """Adds samples to `table`."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def add_stack_sample(self, stack: int, path: int, flags: int, fields: dict[int, int]) -> None:
        """Add a sample from the line sampler."""
        native = max(fields.get(fmt.FIELD_NATIVE_STACK, 0), 0)
        weight_ns = native >> 32 or fields.get(fmt.FIELD_WEIGHT, 0)
        if 0 < weight_ns <= entries.MAX_SAMPLE_WEIGHT_NS:
            sums = self._table.get(entries.STACK_SAMPLES, stack, native & _LOW_HALF, path, flags)
            sums.count += 1
            sums.weight_ns += weight_ns

    def is_hooked(self, thread: int) -> bool:
        """Return whether the hook has sampled a thread."""
        return self._table.find(entries.HOOK_THREAD, thread) is not None

    def divide_hook_time(
        self, thread: int, node: int, time_ns: int, at_sample: bool = False
    ) -> None:
        """Give `node` the time of a sampled thread that no node has yet, if a sample is due."""
        table = self._table
        state = table.get(entries.HOOK_THREAD, thread)
        elapsed_ns = time_ns - state.last_sample_ns
        if (at_sample or elapsed_ns >= fmt.SAMPLE_INTERVAL_NS) and elapsed_ns > state.divided_ns:
            time = table.get(entries.HOOK_TIME, _NO_STACK_YET, node, thread)
            if not time.sampled_ns:
                waiting = table.find(_WAITING, thread) or table.create(_WAITING, thread, nodes=())
                waiting.nodes += (node,)
            time.sampled_ns += elapsed_ns - state.divided_ns
            state.divided_ns = elapsed_ns

    def add_hook_sample(self, thread: int, node: int, stack: int, time_ns: int) -> None:
        """Add a sample from the hook, which gives its stack to the thread's waiting time."""
        table = self._table
        if self.is_hooked(thread):
            self.divide_hook_time(thread, node, time_ns, at_sample=True)
        for waiting_node, sampled_ns in self._take_waiting_time(thread):
            table.get(entries.HOOK_TIME, stack, waiting_node, 0).sampled_ns += sampled_ns
        table.create(entries.HOOK_THREAD, thread, last_sample_ns=time_ns)

        hooked = table.find(_HOOKED) or table.create(_HOOKED, threads=())
        others = [other for other in hooked.threads if other != thread]
        if len(others) == entries.MAX_FOLDED_THREADS:
            forgotten = others.pop(0)
            table.pop(entries.HOOK_THREAD, forgotten)
            self._take_waiting_time(forgotten)
        hooked.threads = (*others, thread)

    def _take_waiting_time(self, thread: int) -> list[tuple[int, int]]:
        """Remove a thread's waiting time, and return each node that had some, with its part."""
        waiting = self._table.pop(_WAITING, thread)
        return [
            (node, time.sampled_ns)
            for node in (waiting.nodes if waiting else ())
            if (time := self._table.pop(entries.HOOK_TIME, _NO_STACK_YET, node, thread))
        ]
