"""Running sums by integer key, and percentiles from them."""

from collections import Counter

import numpy as np

from kprof.tracefile.read.batch import Column

# A duration's bucket is the top of its float32: 6 bits of mantissa, so a middle is within 0.8%.
_DROPPED_BITS = 17
BUCKET_BITS = 14


def distinct(keys: Column) -> tuple[Column, Column]:
    """Return the sorted distinct keys, and each key's index among them."""
    low = int(keys.min())
    spread = int(keys.max()) - low + 1
    if spread > 4 * len(keys) + 64:
        return np.unique(keys, return_inverse=True)
    offsets = keys - low  # a table is several times faster than a sort
    present = np.zeros(spread, bool)
    present[offsets] = True
    return np.flatnonzero(present) + low, (present.cumsum() - 1)[offsets]


def grown(values: Column, size: int, fill: int = 0) -> Column:
    """Return `values` with at least `size` entries."""
    if size <= len(values):
        return values
    return np.append(values, np.full(max(size - len(values), len(values)), fill, values.dtype))


class KeyedSums:
    """Sums for sparse keys. Its memory follows the distinct keys, not the additions."""

    def __init__(self) -> None:
        self._keys = [np.zeros(0, np.int64)]
        self._sums = [np.zeros(0, np.int64)]
        self._unmerged = 0

    def add(self, keys: Column, amounts: Column | int) -> None:
        if not len(keys):
            return
        keys, sums = _sum_by(keys, amounts)
        self._keys.append(keys)
        self._sums.append(sums)
        self._unmerged += len(keys)
        if self._unmerged > len(self._keys[0]) + 4096:
            self.result()

    def copy(self) -> "KeyedSums":
        other = KeyedSums()
        keys, sums = self.result()  # which are never changed in place
        other._keys, other._sums = [keys], [sums]
        return other

    def merge(self, other: "KeyedSums", numbers: Column, bits: int = 0) -> None:
        """Add sums whose keys are numbered otherwise, above their lowest `bits`."""
        keys, sums = other.result()
        self.add(numbers[keys >> bits] << bits | keys & (1 << bits) - 1, sums)

    def drop_below(self, key: int) -> None:
        keys, sums = self.result()
        first = keys.searchsorted(key)
        self._keys, self._sums = [keys[first:]], [sums[first:]]

    def as_dict(self) -> dict[int, int]:
        keys, sums = self.result()
        return dict(zip(keys.tolist(), sums.tolist(), strict=True))

    def result(self) -> tuple[Column, Column]:
        """Return the sorted keys and their sums."""
        if self._unmerged:
            keys, sums = _sum_by(np.concatenate(self._keys), np.concatenate(self._sums))
            self._keys, self._sums, self._unmerged = [keys], [sums], 0
        return self._keys[0], self._sums[0]


def _sum_by(keys: Column, amounts: Column | int) -> tuple[Column, Column]:
    keys, index = distinct(keys)
    sums = np.zeros(len(keys), np.int64)
    np.add.at(sums, index, amounts)
    return keys, sums


def bucket_keys(rows: Column, durations: Column) -> Column:
    return rows << BUCKET_BITS | durations.astype(np.float32).view(np.int32) >> _DROPPED_BITS


def percentiles(histogram: KeyedSums, row_count: int, percent: int) -> Column:
    """Return each row's nearest-rank percentile. A row with no durations gets any value."""
    keys, counts = histogram.result()
    if not len(keys):
        return np.zeros(row_count, np.int64)
    running = np.append(0, counts.cumsum())
    edges = running[np.searchsorted(keys, np.arange(row_count + 1) << BUCKET_BITS)]
    ranks = edges[:-1] + (np.diff(edges) * percent + 99) // 100
    buckets = keys.take(np.searchsorted(running, ranks) - 1, mode="clip") & (1 << BUCKET_BITS) - 1
    return _middles(buckets)


def _middles(buckets: Column) -> Column:
    middles = (buckets << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).astype(np.int32)
    rounded: Column = np.rint(middles.view(np.float32)).astype(np.int64)
    return rounded


def durations_of(histogram: KeyedSums, row: int) -> tuple[Column, Column]:
    """Return the middles of one row's buckets, and how many calls each holds."""
    keys, counts = histogram.result()
    part = slice(*keys.searchsorted([row << BUCKET_BITS, row + 1 << BUCKET_BITS]))
    return _middles(keys[part] & (1 << BUCKET_BITS) - 1), counts[part]


def exact_sums(keys: Column, amounts: Column) -> Counter[int]:
    """Return the sum for each key. The halves are summed apart, so nothing overflows."""
    if not len(keys):
        return Counter()
    keys, index = distinct(keys)
    low, high = np.zeros((2, len(keys)), np.int64)
    np.add.at(low, index, amounts & 0xFFFFFFFF)
    np.add.at(high, index, amounts >> 32)
    halves = zip(keys.tolist(), low.tolist(), high.tolist(), strict=True)
    return Counter({key: lower + (higher << 32) for key, lower, higher in halves})
