"""A list that stores only its nonzero items, for a row's times by process and by rank.

If each of 10,000 processes has a name of its own, those lists hold 100 million zeros.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


class SparseList(Sequence[int]):
    """A read-only list of `length` integers. `items` has the nonzero ones, by index."""

    __slots__ = ("_items", "_length")

    def __init__(self, length: int, items: Mapping[int, int]) -> None:
        self._length = length
        self._items = {index: value for index, value in items.items() if value}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return self._items.get(range(self._length)[index], 0)

    def __iter__(self) -> Iterator[int]:
        return map(self._items.get, range(self._length), itertools.repeat(0))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SparseList | list) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"SparseList({self._length}, {self._items})"

    def __deepcopy__(self, memo: object) -> list[int]:
        """A deep copy is a plain list, so that `Summary.to_dict` returns plain data."""
        return self.to_list()

    def to_list(self) -> list[int]:
        values = [0] * self._length
        for index, value in self._items.items():
            values[index] = value
        return values


def nonzero(values: Sequence[int]) -> Mapping[int, int]:
    """Return the nonzero values by index. For a `SparseList`, this does not visit the zeros."""
    if isinstance(values, SparseList):
        return values._items
    return {index: value for index, value in enumerate(values) if value}
