"""The overlap of two long signals. Memory limits it, so vector code would be no faster."""

import numpy as np
from numba import njit


@njit(cache=True)
def overlap(first, second):
    total = 0.0
    for i in range(first.size):
        total += first[i] * second[i]
    return total


first, second = np.random.default_rng(0).random((2, 12_000_000))
print(sum(overlap(first, second) for _ in range(70)))
