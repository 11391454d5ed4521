"""slow.py, after following three of kprof's findings. See docs/start/tutorial.md."""

import sys

import numba
import numpy as np


@numba.njit(cache=True, error_model="numpy", fastmath=True)
def energy(x, y, mass):
    total = 0.0
    for i in range(len(mass)):
        for j in range(i):
            dx, dy = x[i] - x[j], y[i] - y[j]
            total -= mass[i] * mass[j] * (1.0 / np.sqrt(dx * dx + dy * dy + 0.0001))
    return total


stars = int(sys.argv[1]) if len(sys.argv) > 1 else 3000
x, y, mass = np.random.default_rng(0).random((3, stars))
print(f"energy {energy(x, y, mass):.6e}")
