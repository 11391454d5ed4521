"""Escape times in a Julia set."""

import numba
import numpy as np


@numba.njit(parallel=True, cache=True)
def escape_times(counts, limit):
    height, width = counts.shape
    for y in range(height):
        for x in range(width):
            re, im = 3 * x / width - 1.5, 2 * y / height - 1
            steps = 0
            while steps < limit and re * re + im * im < 4:
                re, im = re * re - im * im - 0.123, 2 * re * im + 0.745
                steps += 1
            counts[y, x] = steps


counts = np.zeros((600, 900), np.int64)
for limit in range(1000, 1005):
    escape_times(counts, limit)
print(counts.sum())
