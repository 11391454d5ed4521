"""JSON as the exports spell it.

Encoding many records with no Python call for each.

A record is a head, made once for all the records that share it, and a tail that holds its numbers.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from kprof.analysis.sums import distinct
from kprof.tracefile.read.batch import Column

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def as_json(value: object) -> bytes:
    # Perfetto shows \uXXXX escapes undecoded, so none is used: not even for the "<" of <lambda>.
    return _ENCODER.encode(value).encode()


Rows: TypeAlias = Column | slice
ALL = slice(None)

_LOT = 1 << 19  # bytes; it bounds memory, since a name can be long
_TRIPLES = np.frombuffer(b"".join(b"%03d" % n for n in range(1000)), "V3")


def weave(
    head: Callable[..., bytes], keys: Sequence[Column], tails: Sequence[tuple[Rows, Column]]
) -> Iterator[bytes]:
    """Yield `head(len(tail), *key) + tail` for each row of the keys.

    Tails come as matrices of bytes, each with the rows that it is for.
    """
    count = len(keys[0])
    if not count:
        return
    parts, widths = np.empty((count, 2), object), np.empty(count, np.int64)
    for rows, matrix in tails:
        widths[rows] = width = matrix.shape[1]
        parts[rows, 1] = np.ascontiguousarray(matrix).view(f"V{width}").ravel()
    keys = [widths, *keys]
    examples, index = _groups(keys)
    heads = list(map(head, *(column[examples].tolist() for column in keys)))
    parts[:, 0] = np.array(heads, object).take(index)
    ends = (np.array(list(map(len, heads))).take(index) + widths).cumsum()
    for lot in np.split(parts, np.unique(ends.searchsorted(np.arange(_LOT, ends[-1], _LOT)))):
        yield b"".join(lot.ravel().tolist())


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
