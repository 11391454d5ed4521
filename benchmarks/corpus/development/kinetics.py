"""Michaelis-Menten kinetics in many cells, advanced with Euler's method."""

import numpy as np
from numba import njit


@njit(cache=True)
def advance(level, constant, dt):
    for i in range(len(level)):
        level[i] -= dt * level[i] / (constant[i] + level[i])


rng = np.random.default_rng(0)
level, constant = rng.uniform(1, 2, (2, 40_000)).astype(np.float32)
for _ in range(35_000):
    advance(level, constant, np.float32(1e-5))
print(level.sum(dtype=np.float64))
