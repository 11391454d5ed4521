"""Encoding millions of output records with NumPy, without a Python call for each record.

Each record is split in two. Its prefix (name, track and so on) is built in Python, once for all the
records that share it. Its suffix holds the numbers that differ between records. Suffixes are built
in bulk as a "byte matrix": a 2-D uint8 array with one row for each record.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from kprof.analysis.sums import distinct_with_index
from kprof.tracefile.read.batch import IntArray

Rows: TypeAlias = IntArray | slice  # selects some of the records
ALL_ROWS = slice(None)

_OUTPUT_BLOCK_BYTES = 1 << 19  # yielding this much at a time bounds memory, even with long names
_DIGIT_TRIPLES = np.frombuffer(b"".join(b"%03d" % n for n in range(1000)), "V3")
# Perfetto displays \uXXXX escapes without decoding them, so the encoder must not use any.
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def as_json(value: object) -> bytes:
    """Return one value as compact JSON, in UTF-8."""
    return _ENCODER.encode(value).encode()


def encode_records(
    make_prefix: Callable[..., bytes],
    keys: Sequence[IntArray],
    suffixes: Sequence[tuple[Rows, IntArray]],
) -> Iterator[bytes]:
    """Yield the bytes of one record for each row of the columns `keys`, in large blocks.

    A record is `make_prefix(len(suffix), *key) + suffix`. `suffixes` is a list of byte matrices,
    each with the rows that it belongs to. Every call of `make_prefix` precedes the first block.
    """
    count = len(keys[0])
    if not count:
        return
    records = np.empty((count, 2), object)  # each record's prefix and suffix, as bytes objects
    widths = np.empty(count, np.int64)
    for rows, matrix in suffixes:
        widths[rows] = width = matrix.shape[1]
        records[rows, 1] = np.ascontiguousarray(matrix).view(f"V{width}").ravel()
    keys = [widths, *keys]
    examples, group = _group_rows(keys)
    prefixes = list(map(make_prefix, *(column[examples].tolist() for column in keys)))
    records[:, 0] = np.array(prefixes, object).take(group)
    end_offsets = (np.array(list(map(len, prefixes))).take(group) + widths).cumsum()
    block_offsets = np.arange(_OUTPUT_BLOCK_BYTES, end_offsets[-1], _OUTPUT_BLOCK_BYTES)
    for block in np.split(records, np.unique(end_offsets.searchsorted(block_offsets))):
        yield b"".join(block.ravel().tolist())


def _group_rows(keys: Sequence[IntArray]) -> tuple[IntArray, IntArray]:
    """Group the rows that have equal keys. Return one row from each group, and each row's group."""
    group = np.zeros(len(keys[0]), np.int64)
    for column in keys:
        if (column != column[0]).any():
            values, value_index = distinct_with_index(column)
            _, group = distinct_with_index(group * len(values) + value_index)
    examples = np.zeros(int(group.max()) + 1, np.int64)
    examples[group] = np.arange(len(group))
    return examples, group


def join_columns(*parts: IntArray | bytes) -> IntArray:
    """Join byte matrices side by side. A `bytes` argument is repeated in every row."""
    count = next(len(part) for part in parts if not isinstance(part, bytes))
    return np.hstack(
        [
            np.broadcast_to(np.frombuffer(part, np.uint8), (count, len(part)))
            if isinstance(part, bytes)
            else part
            for part in parts
        ]
    )


def decimals(numbers: IntArray, places: int = 0) -> IntArray:
    """Return a byte matrix of non-negative integers in decimal, padded on the left with spaces.

    With `places`, a decimal point is put before that many final digits.
    """
    width = max(len(str(numbers.max(initial=0))), places + 1)
    triples = np.empty((len(numbers), (width + 2) // 3), "V3")
    rest = numbers
    for position in reversed(range(triples.shape[1])):
        higher = rest // 1000
        triples[:, position] = _DIGIT_TRIPLES.take(rest - higher * 1000)
        rest = higher
    digits = triples.view(np.uint8)[:, -width:]
    # JSON does not allow leading zeros, so replace them with spaces.
    min_width = max(len(str(numbers.min(initial=1 << 62))), places + 1)
    for position in range(width - min_width):
        digits[numbers < 10 ** (width - 1 - position), position] = ord(" ")
    return join_columns(digits[:, :-places], b".", digits[:, -places:]) if places else digits


def varints(numbers: IntArray) -> IntArray:
    """Return a byte matrix of non-negative integers as protobuf varints, padded to one length."""
    width = max((int(numbers.max(initial=0)).bit_length() + 6) // 7, 1)
    result = np.empty((len(numbers), width), np.uint8)
    for position in range(width):
        result[:, position] = (numbers >> (7 * position)).astype(np.uint8) | 0x80
    result[:, -1] &= 0x7F
    return result
