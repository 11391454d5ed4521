"""Histogram the distances between pairs of atoms over the frames of a trajectory."""

import numpy as np
from numba import njit


@njit(cache=True)
def add_frame(counts, positions, cutoff):
    n = positions.shape[0]
    bins_per_length = counts.size / cutoff
    for i in range(n):
        for j in range(i + 1, n):
            d = positions[i] - positions[j]
            r = np.sqrt(d[0] * d[0] + d[1] * d[1] + d[2] * d[2])
            if r < cutoff:
                counts[int(r * bins_per_length)] += 2


rng = np.random.default_rng(14)
positions = rng.uniform(0.0, 10.0, (1000, 3))
counts = np.zeros(100, np.int64)
for _ in range(40):
    positions += rng.normal(0.0, 0.02, positions.shape)
    add_frame(counts, positions, 2.0)
print(counts @ np.arange(counts.size) / counts.sum())
