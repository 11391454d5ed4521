"""Accelerations of stars in a cluster, by direct summation."""

import numpy as np
from numba import njit


@njit(cache=True)
def accelerations(position, mass):
    result = np.zeros_like(position)
    for i in range(len(mass)):
        for j in range(len(mass)):
            d = position[j] - position[i]
            r2 = d[0] * d[0] + d[1] * d[1] + d[2] * d[2] + 1e-4
            scale = mass[j] / (r2 * np.sqrt(r2))
            for axis in range(3):
                result[i, axis] += scale * d[axis]
    return result


rng = np.random.default_rng(0)
position, mass = rng.normal(size=(1000, 3)), rng.random(1000)
for _ in range(30):
    position += 1e-6 * accelerations(position, mass)
print(np.abs(position).sum())
