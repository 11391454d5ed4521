"""Folding allocations, by the rules of `analysis/memory/ledger.py`."""

from kprof.tracefile import fold_layout as entries
from kprof.tracefile import layout as fmt
from kprof.tracefile.fold.table import Entry, Table, add_wide, unsaved_type

_STACK_LIMIT = 1 << 31  # a reader ignores a stack from this id up

#: The shift of the intervals in a memory space's history.
_HISTORY_SHIFT = unsaved_type(-9, "space", "shift")


class MemoryFolder:
    """Follows memory blocks in `table`. `start_ns` is the start time of the file."""

    def __init__(self, table: Table, start_ns: int) -> None:
        self._table, self._start_ns = table, start_ns
        self._spaces_by_name: dict[bytes, int] = {}
        self._spaces_by_label: dict[int, int] = {}

    def define_label(self, label: int, memory_space: bytes) -> None:
        self._spaces_by_label[label] = self._spaces_by_name.setdefault(memory_space, label)

    def space_of(self, label: int) -> int:
        """Return the first label that has the memory space of this one, or 0 if it has none."""
        return self._spaces_by_label.get(label, 0)

    def add(self, kind: int, label: int, node: int, time_ns: int, fields: dict[int, int]) -> None:
        """Add an allocation, a deallocation or a rename, which lies in a span of `node`."""
        table, space_id = self._table, self.space_of(label)
        space = table.find(entries.SPACE, space_id)
        space = space or table.create(entries.SPACE, space_id, peak_serial=-1)
        address = fields.get(fmt.FIELD_ADDRESS, -1)
        if kind == fmt.RENAME:
            if block := table.find(entries.LIVE_BLOCK, space_id, address):
                block.new_label = label
        elif block := table.pop(entries.LIVE_BLOCK, space_id, address):
            # An allocation frees it too, since its deallocation may not have been recorded.
            self._free(block, space)
        if kind == fmt.ALLOCATE:
            stack = fields.get(fmt.FIELD_NATIVE_STACK, 0)
            block = table.create(
                entries.LIVE_BLOCK,
                space_id,
                address,
                size=max(fields.get(fmt.FIELD_BYTES, 0), 0),
                label=label,
                stack=stack if 0 < stack < _STACK_LIMIT else 0,
                node=node,
                serial=space.records,
                time_ns=time_ns,
            )
            self._allocate(block, space)
        space.records += 1
        self._extend_history(space_id, time_ns, space.live_bytes)

    def _allocate(self, block: Entry, space: Entry) -> None:
        site = self._table.get(entries.SITE, block.label, block.stack, block.node)
        if not site.allocations:
            site.first_ns = block.time_ns
        site.allocations += 1
        site.bytes_low, site.bytes_high = add_wide(site.bytes_low, site.bytes_high, block.size)
        space.live_bytes += block.size
        if space.live_bytes > space.peak_bytes:
            space.peak_bytes, space.peak_serial = space.live_bytes, block.serial

    def _free(self, block: Entry, space: Entry) -> None:
        space.live_bytes -= block.size
        if block.serial <= space.peak_serial:
            name = (block.new_label, 0) if block.new_label else (block.label, block.stack)
            freed = self._table.get(entries.FREED_SINCE_PEAK, *name, block.node)
            if freed.peak_serial != space.peak_serial:  # it is left over from a lower peak
                freed.bytes, freed.peak_serial = 0, space.peak_serial
            freed.bytes += block.size

    def _extend_history(self, space_id: int, time_ns: int, live_bytes: int) -> None:
        state, elapsed_ns = self._table.get(_HISTORY_SHIFT, space_id), time_ns - self._start_ns
        shift = entries.history_shift(elapsed_ns)
        if shift > state.shift:
            for index in range(entries.HISTORY_INTERVALS):
                if old := self._table.pop(entries.MEMORY_HISTORY, space_id, state.shift, index):
                    self._add_point(space_id, shift, old.time_ns, old.highest, old.last)
            state.shift = shift
        self._add_point(space_id, state.shift, time_ns, live_bytes, live_bytes)

    def _add_point(self, space_id: int, shift: int, time_ns: int, highest: int, last: int) -> None:
        index = time_ns - self._start_ns >> shift
        interval = self._table.get(entries.MEMORY_HISTORY, space_id, shift, index)
        interval.time_ns, interval.last = time_ns, last
        interval.highest = max(interval.highest, highest)
