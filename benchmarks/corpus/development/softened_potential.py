"""The force on each point of a line from a set of softened charges."""

import numpy as np
from numba import njit


@njit(cache=True)
def forces(points, charges, out):
    for i in range(len(points)):
        total = 0.0
        for j in range(len(charges)):
            gap = charges[j] - points[i]
            total += gap / (gap * gap + 0.01) ** 1.5
        out[i] = total


rng = np.random.default_rng(0)
points, charges, out = np.linspace(0, 1, 2000), rng.random(2000), np.empty(2000)
for _ in range(25):
    forces(points, charges, out)
print(np.abs(out).sum())
