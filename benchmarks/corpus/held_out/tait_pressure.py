"""Sound in a column of water particles, whose pressure follows Tait's equation of state."""

import numpy as np
from numba import njit

GAMMA = 7.0
STIFFNESS = 1 / GAMMA


@njit(cache=True)
def advance(density, speed, pressure, dt):
    for i in range(len(density)):
        pressure[i] = STIFFNESS * (density[i] ** GAMMA - 1.0)
    for i in range(len(density) - 1):
        speed[i + 1] -= dt * (pressure[i + 1] - pressure[i])
    for i in range(len(density)):
        density[i] -= dt * (speed[i + 1] - speed[i])


density = 1 + 0.001 * np.cos(np.linspace(0, np.pi, 10_000))
speed, pressure = np.zeros(len(density) + 1), np.zeros(len(density))
for _ in range(9000):
    advance(density, speed, pressure, 0.3)
print(np.abs(speed).sum())
