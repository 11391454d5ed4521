"""Diffusion on a plate, with the loops in the order of a Fortran original."""

import numpy as np
from numba import njit


@njit(cache=True)
def diffuse(old, new):
    for j in range(1, old.shape[1] - 1):
        for i in range(1, old.shape[0] - 1):
            new[i, j] = 0.25 * (old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1])


old = np.random.default_rng(0).random((2000, 2000))
new = old.copy()
for _ in range(80):
    diffuse(old, new)
    old, new = new, old
print(old.sum())
