"""Waves on a drum skin that fits in the cache, with leapfrog steps along the rows."""

import numpy as np
from numba import njit


@njit(cache=True, fastmath=True)
def leapfrog(now, other, courant):
    for i in range(now.shape[0] - 2):
        for j in range(now.shape[1] - 2):
            centre = now[i + 1, j + 1]
            around = now[i, j + 1] + now[i + 2, j + 1] + now[i + 1, j] + now[i + 1, j + 2]
            other[i + 1, j + 1] = 2 * centre - other[i + 1, j + 1] + courant * (around - 4 * centre)


shape = np.sin(np.linspace(0, np.pi, 194)) ** 2
now = np.outer(shape, shape)
other = now.copy()
for _ in range(70_000):
    leapfrog(now, other, 0.2)
    now, other = other, now
print(np.abs(now).sum())
