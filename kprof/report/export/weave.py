"""Encoding many records with no Python call for each.

A record is a head, made once for all the records that share it, and a tail that holds its numbers.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kprof.analysis.tally import distinct
from kprof.tracefile.batch import Column

_LOT = 4 << 20  # bytes, since a name can be long
_TRIPLES = np.frombuffer(b"".join(b"%03d" % n for n in range(1000)), "V3")


def weave(head: Callable[..., bytes], keys: Sequence[Column], tails: Column) -> Iterator[bytes]:
    """Yield `head(*key) + tail` for each row of the keys and of the tails, a matrix of bytes."""
    if not len(tails):
        return
    examples, index = _groups(keys)
    heads = list(map(head, *(column[examples].tolist() for column in keys)))
    table, width = np.array(heads, object), tails.shape[1]
    ends = (np.array(list(map(len, heads))) + width).take(index).cumsum()
    cuts = np.unique(ends.searchsorted(np.arange(_LOT, ends[-1], _LOT), "right"))
    for chosen, rows in zip(np.split(index, cuts), np.split(tails, cuts), strict=True):
        parts = [b""] * (2 * len(chosen))
        parts[::2] = table.take(chosen).tolist()
        parts[1::2] = rows.view(f"V{width}").ravel().tolist()
        yield b"".join(parts)


def _groups(keys: Sequence[Column]) -> tuple[Column, Column]:
    """Return one row for each distinct key, and the place among them of each row's key."""
    index = np.zeros(len(keys[0]), np.int64)
    for column in keys:
        if (column != column[0]).any():
            values, places = distinct(column)
            _, index = distinct(index * len(values) + places)
    examples = np.zeros(int(index.max()) + 1, np.int64)
    examples[index] = np.arange(len(index))
    return examples, index


def beside(*parts: Column | bytes) -> Column:
    """Join matrices of bytes, and bytes that every row has, side by side."""
    count = next(len(part) for part in parts if not isinstance(part, bytes))
    return np.hstack(
        [
            np.broadcast_to(np.frombuffer(part, np.uint8), (count, len(part)))
            if isinstance(part, bytes)
            else part
            for part in parts
        ]
    )


def decimals(numbers: Column, places: int = 0) -> Column:
    """Return numbers from 0 up as JSON, padded with spaces, with a point before `places` digits."""
    width = max(len(str(numbers.max(initial=0))), places + 1)
    triples = np.empty((len(numbers), (width + 2) // 3), "V3")
    rest = numbers
    for place in reversed(range(triples.shape[1])):
        higher = rest // 1000
        triples[:, place], rest = _TRIPLES.take(rest - higher * 1000), higher
    digits = triples.view(np.uint8)[:, -width:]
    for place in range(width - max(len(str(numbers.min(initial=1 << 62))), places + 1)):
        digits[numbers < 10 ** (width - 1 - place), place] = ord(" ")
    return beside(digits[:, :-places], b".", digits[:, -places:]) if places else digits


def varints(numbers: Column) -> Column:
    """Return numbers from 0 up as protobuf's varints, all as long as the longest."""
    width = max((int(numbers.max(initial=0)).bit_length() + 6) // 7, 1)
    result = np.empty((len(numbers), width), np.uint8)
    for place in range(width):
        result[:, place] = (numbers >> 7 * place).astype(np.uint8) | 0x80
    result[:, -1] &= 0x7F
    return result
