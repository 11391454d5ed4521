"""The histogram of an image's grey levels, compiled."""

import numpy as np
from numba import njit


@njit(cache=True)
def count_levels(pixels, counts):
    for value in pixels:
        counts[value] += 1


pixels = np.random.default_rng(0).integers(0, 256, 1_000_000, np.uint8)
counts = np.zeros(256, np.int64)
for _ in range(3000):
    count_levels(pixels, counts)
print(counts @ np.arange(256))
