"""Changing the totals of a folded file, with valid checksums."""

from fuzz import cases
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.packing import pack_slot
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import open_run

_LOG_CHUNK = cases.CHUNK + fold.LOG_STREAM.to_bytes(4, "little")


class EditableTotals:
    """The trace in `folder`, which has one folded file."""

    def __init__(self, folder):
        self._parts = cases.parts_of(folder)
        checkpoint = Reader(open_run(str(folder)).processes[0]).checkpoint
        #: By type, each entry's columns.
        self.entries = {
            each: list(checkpoint[each].tuples(*each.columns)) for each in fold.ENTRY_TYPES
        }

    def case_with(self, entry_type, index=0, **columns):
        """Return a fuzzer's case in which one entry has other values. With none, it is removed."""
        entries = [
            (each, dict(zip(each.columns, values, strict=True)) | (columns if is_chosen else {}))
            for each, all_values in self.entries.items()
            for number, values in enumerate(all_values)
            for is_chosen in [(each, number) == (entry_type, index)]
            if columns or not is_chosen
        ]
        slots = b""
        for number, (each, values) in enumerate(entries):
            first, *others = (value % 2**64 for value in values.values())
            slots += pack_slot(fmt.ENTRY, each.number, 1 + len(others), number, first)
            slots += b"".join(pack_slot(fmt.FIELD, 0, 0, *field) for field in enumerate(others, 1))
        slots += pack_slot(fmt.CHECKPOINT, 0, 1, 0, 0)
        first_of_log = next(part for part in self._parts if part.startswith(_LOG_CHUNK))
        parts = [part for part in self._parts if not part.startswith(_LOG_CHUNK)]
        return b"\0" + cases.SEPARATOR.join([*parts, first_of_log[:9] + bytes(8) + slots])
