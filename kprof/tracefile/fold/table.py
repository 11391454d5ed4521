"""The totals in memory: a table of entries, which each fold changes completely or not at all.

An exception from a signal handler can interrupt a fold anywhere. So a fold works on copies of the
entries, and keeps in this table everything that it must remember.
"""

import functools
from types import SimpleNamespace
from typing import Any, TypeAlias

from kprof.tracefile.fold_layout import EntryType

#: The number of an entry's type, and then the columns of its key.
Key: TypeAlias = tuple[int, ...]
#: An entry that a fold is working on. It has an attribute for each value of its type.
Entry: TypeAlias = SimpleNamespace

_WORD = 1 << 64


def unsaved_type(number: int, key: str, values: str) -> EntryType:
    """Define a type of entry that only the fold needs. `number` must be negative and unique."""
    return EntryType(number, "", tuple(key.split()), tuple(values.split()))


class Table:
    """The entries, by key. Changes between `begin` and `commit` take effect together."""

    def __init__(self) -> None:
        #: The values of each entry, as of the last commit. They are None if it has been removed.
        self.committed: dict[Key, tuple[Any, ...] | None] = {}
        #: An ordered set of the keys of the entries that have changed since the log saved them.
        self.changed: dict[Key, object] = {}
        #: The entries that the current fold has looked at.
        self.working: dict[Key, Entry | None] = {}

    def begin(self) -> None:
        """Start a fold, and discard the changes of one that was interrupted."""
        self.working = {}

    def find(self, entry_type: EntryType, *key: int) -> Entry | None:
        """Return an entry, which may be changed in place, or None if it does not exist."""
        full_key = (entry_type.number, *key)
        if full_key in self.working:
            return self.working[full_key]
        values = self.committed.get(full_key)
        if values is None:
            return None
        entry = SimpleNamespace(**dict(zip(entry_type.values, values, strict=True)))
        self.working[full_key] = entry
        return entry

    def get(self, entry_type: EntryType, *key: int) -> Entry:
        """Return an entry, which may be changed in place. A new one starts with zeros."""
        return (
            self.working.get((entry_type.number, *key))
            or self.find(entry_type, *key)
            or self.create(entry_type, *key)
        )

    def create(self, entry_type: EntryType, *key: int, **values: Any) -> Entry:
        """Add or replace an entry, and return it. The values that are not given are 0."""
        entry = SimpleNamespace(**_zeros(entry_type.values))
        vars(entry).update(values)
        self.working[entry_type.number, *key] = entry
        return entry

    def pop(self, entry_type: EntryType, *key: int) -> Entry | None:
        """Remove an entry and return it, or return None if it does not exist."""
        entry = self.find(entry_type, *key)
        if entry is not None:
            self.working[entry_type.number, *key] = None
        return entry

    def commit(self) -> None:
        """Make the current fold's changes permanent."""
        changes = {}
        for key, entry in self.working.items():
            values = None if entry is None else tuple(vars(entry).values())
            if values != self.committed.get(key):
                changes[key] = values
        # Python runs signal handlers only at calls and loops, so none can interrupt these lines.
        self.committed |= changes
        self.changed |= changes
        self.working = {}


@functools.cache
def _zeros(names: tuple[str, ...]) -> dict[str, int]:
    return dict.fromkeys(names, 0)


def add_wide(low: int, high: int, amount: int) -> tuple[int, int]:
    """Add `amount` to a 128-bit sum, and return its new low and high words."""
    carry, low = divmod(low + amount, _WORD)
    return low, high + carry
