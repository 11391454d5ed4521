"""Carry a pulse round a periodic domain with the Lax-Wendroff scheme."""

import numpy as np
from numba import njit


@njit(cache=True)
def advect(u, new, courant):
    n = u.size
    a = 0.5 * courant * (courant + 1.0)
    b = 1.0 - courant * courant
    c = 0.5 * courant * (courant - 1.0)
    for i in range(n):
        new[i] = a * u[(i - 1) % n] + b * u[i] + c * u[(i + 1) % n]


rng = np.random.default_rng(13)
x = np.linspace(0.0, 1.0, 20_000, endpoint=False)
u = 1.0 + np.exp(-200.0 * (x - 0.5) * (x - 0.5)) + rng.normal(0.0, 0.01, x.size)
new = np.empty_like(u)
for _ in range(20_000):
    advect(u, new, 0.4)
    u, new = new, u
print(u.max())
