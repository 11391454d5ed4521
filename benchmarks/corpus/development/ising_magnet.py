"""Sample a square Ising magnet below its critical temperature with the Metropolis method."""

import numpy as np
from numba import njit


@njit(cache=True)
def sweep(spins, acceptance, rng):
    for y in range(1, spins.shape[0] - 1):
        for x in range(1, spins.shape[1] - 1):
            field = spins[y - 1, x] + spins[y + 1, x] + spins[y, x - 1] + spins[y, x + 1]
            if rng.random() < acceptance[spins[y, x] * field + 4]:
                spins[y, x] = -spins[y, x]


rng = np.random.default_rng(25)
spins = np.ones((258, 258), np.int8)
acceptance = np.exp(-2.0 * np.arange(-4, 5) / 2.1)
sweeps = 2200
magnetisation = 0.0
for _ in range(sweeps):
    sweep(spins, acceptance, rng)
    magnetisation += spins.mean()
print(magnetisation / sweeps)
