"""A vector update on arrays that are far larger than the caches, so memory limits it."""

import numpy as np
from numba import njit


@njit(cache=True)
def update(x, y, z, scale):
    for i in range(len(x)):
        x[i] = y[i] + scale * z[i]


x, y, z = np.zeros(20_000_000), np.ones(20_000_000), np.ones(20_000_000)
for step in range(70):
    update(x, y, z, 0.5 * step)
print(x.sum())
