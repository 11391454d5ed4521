"""Sums by integer key, and histograms of durations with their percentiles."""

from collections import Counter

import numpy as np

from kprof.tracefile.fold_layout import BUCKET_SHIFT
from kprof.tracefile.read.batch import IntArray

# A duration's histogram bucket is the top bits of its float32: the exponent and 6 bits of the
# mantissa. The midpoint of a bucket is therefore within 0.8% of every duration in it.
BUCKET_BITS = 14
_BUCKET_MASK = (1 << BUCKET_BITS) - 1
_MIN_UNMERGED = 4096  # keys that are worth a sort


def distinct_with_index(keys: IntArray) -> tuple[IntArray, IntArray]:
    """Return the sorted distinct keys, and each key's index among them."""
    low = int(keys.min())
    key_range = int(keys.max()) - low + 1
    if key_range > 4 * len(keys) + 64:
        return np.unique(keys, return_inverse=True)
    offsets = keys - low  # for dense keys, a table is several times faster than a sort
    present = np.zeros(key_range, bool)
    present[offsets] = True
    return np.flatnonzero(present) + low, (present.cumsum() - 1)[offsets]


def padded_to(values: IntArray, size: int, fill: int = 0) -> IntArray:
    """Return `values`, padded with `fill` if necessary to have at least `size` entries.

    Padding at least doubles the length, so that growing by one entry at a time is cheap.
    """
    if size <= len(values):
        return values
    return np.append(values, np.full(max(size - len(values), len(values)), fill, values.dtype))


class KeyedSums:
    """Sums by sparse integer key. Its size depends on the distinct keys, not on the additions."""

    def __init__(self) -> None:
        # The first array of each list is merged. Later ones are from additions since then.
        self._keys = [np.zeros(0, np.int64)]
        self._sums = [np.zeros(0, np.int64)]
        self._unmerged = 0

    def add(self, keys: IntArray, amounts: IntArray | int) -> None:
        """Add each amount to the sum of its key."""
        if not len(keys):
            return
        keys, sums = _sum_by(keys, amounts)
        self._keys.append(keys)
        self._sums.append(sums)
        self._unmerged += len(keys)
        if self._unmerged > len(self._keys[0]) + _MIN_UNMERGED:
            self.result()

    def copy(self) -> "KeyedSums":
        other = KeyedSums()
        keys, sums = self.result()  # these are never changed in place, so they can be shared
        other._keys, other._sums = [keys], [sums]
        return other

    def merge(self, other: "KeyedSums", numbers: IntArray, bits: int = 0) -> None:
        """Add the sums of `other`, renumbering its keys.

        The part of each key above its lowest `bits` is a row or node, which `numbers` maps to the
        one that is used here.
        """
        keys, sums = other.result()
        self.add(numbers[keys >> bits] << bits | keys & (1 << bits) - 1, sums)

    def drop_below(self, key: int) -> None:
        """Forget the sums of the keys that are less than `key`."""
        keys, sums = self.result()
        first = keys.searchsorted(key)
        self._keys, self._sums = [keys[first:]], [sums[first:]]

    def as_dict(self) -> dict[int, int]:
        keys, sums = self.result()
        return dict(zip(keys.tolist(), sums.tolist(), strict=True))

    def result(self) -> tuple[IntArray, IntArray]:
        """Return the sorted keys and their sums."""
        if self._unmerged:
            keys, sums = _sum_by(np.concatenate(self._keys), np.concatenate(self._sums))
            self._keys, self._sums, self._unmerged = [keys], [sums], 0
        return self._keys[0], self._sums[0]


def _sum_by(keys: IntArray, amounts: IntArray | int) -> tuple[IntArray, IntArray]:
    """Return the sorted distinct keys, and the sum of the amounts of each."""
    keys, index = distinct_with_index(keys)
    sums = np.zeros(len(keys), np.int64)
    np.add.at(sums, index, amounts)
    return keys, sums


def bucket_keys(rows: IntArray, durations: IntArray) -> IntArray:
    """Return the histogram key, `row << BUCKET_BITS | bucket`, of each duration in nanoseconds."""
    return rows << BUCKET_BITS | durations.astype(np.float32).view(np.int32) >> BUCKET_SHIFT


def percentiles(histogram: KeyedSums, row_count: int, percent: int) -> IntArray:
    """Return each row's nearest-rank percentile. It is arbitrary for a row with no durations."""
    keys, counts = histogram.result()
    if not len(keys):
        return np.zeros(row_count, np.int64)
    running = np.append(0, counts.cumsum())
    edges = running[np.searchsorted(keys, np.arange(row_count + 1) << BUCKET_BITS)]
    ranks = edges[:-1] + (np.diff(edges) * percent + 99) // 100
    buckets = keys.take(np.searchsorted(running, ranks) - 1, mode="clip") & _BUCKET_MASK
    return _midpoints(buckets)


def _midpoints(buckets: IntArray) -> IntArray:
    """Return the duration, in nanoseconds, at the middle of each bucket."""
    midpoints = (buckets << BUCKET_SHIFT | 1 << BUCKET_SHIFT - 1).astype(np.int32)
    rounded: IntArray = np.rint(midpoints.view(np.float32)).astype(np.int64)
    return rounded


def row_histogram(histogram: KeyedSums, row: int) -> tuple[IntArray, IntArray]:
    """Return the midpoints of one row's buckets, and how many calls each holds."""
    keys, counts = histogram.result()
    of_row = slice(*keys.searchsorted([row << BUCKET_BITS, row + 1 << BUCKET_BITS]))
    return _midpoints(keys[of_row] & _BUCKET_MASK), counts[of_row]


def exact_sums(keys: IntArray, amounts: IntArray) -> Counter[int]:
    """Return the sum of the amounts of each key, as a Python int.

    The low and the high 32 bits are summed separately, so that nothing overflows.
    """
    if not len(keys):
        return Counter()
    keys, index = distinct_with_index(keys)
    low, high = np.zeros((2, len(keys)), np.int64)
    np.add.at(low, index, amounts & 0xFFFFFFFF)
    np.add.at(high, index, amounts >> 32)
    halves = zip(keys.tolist(), low.tolist(), high.tolist(), strict=True)
    return Counter({key: lower + (higher << 32) for key, lower, higher in halves})
