"""slow.py, after following kprof's first finding. See docs/start/tutorial.md."""

import sys

import numba
import numpy as np


@numba.njit(cache=True)
def energy(x, y, mass):
    total = 0.0
    for i in range(len(mass)):
        for j in range(i):
            dx, dy = x[i] - x[j], y[i] - y[j]
            total -= mass[i] * mass[j] * (dx * dx + dy * dy + 1e-4) ** -0.5
    return total


stars = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
x, y, mass = np.random.default_rng(0).random((3, stars))
print(f"energy {energy(x, y, mass):.6e}")
