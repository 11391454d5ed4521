"""Follow a cold cluster of stars as it collapses under softened gravity."""

import numpy as np
from numba import njit


@njit(cache=True)
def kick(x, y, vx, vy, mass, dt):
    for i in range(x.size):
        ax = 0.0
        ay = 0.0
        for j in range(x.size):
            dx = x[j] - x[i]
            dy = y[j] - y[i]
            r2 = dx * dx + dy * dy + 0.01
            pull = mass[j] * r2**-1.5
            ax += pull * dx
            ay += pull * dy
        vx[i] += dt * ax
        vy[i] += dt * ay


rng = np.random.default_rng(15)
stars, dt = 1000, 0.002
x, y = rng.normal(size=(2, stars))
vx, vy = np.zeros((2, stars))
mass = rng.uniform(0.5, 1.5, stars) / stars
for _ in range(55):
    kick(x, y, vx, vy, mass, dt)
    x += dt * vx
    y += dt * vy
print(0.5 * np.sum(mass * (vx * vx + vy * vy)))
