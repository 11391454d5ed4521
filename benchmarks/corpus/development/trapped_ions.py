"""Push millions of independent ions through a harmonic trap with the leapfrog method."""

import numpy as np
from numba import njit


@njit(cache=True)
def push(position, velocity, stiffness, dt):
    for i in range(position.size):
        velocity[i] -= dt * stiffness[i] * position[i]
        position[i] += dt * velocity[i]


rng = np.random.default_rng(22)
ions = 6_000_000
position = rng.random(ions)
velocity = np.zeros(ions)
stiffness = rng.uniform(0.5, 1.5, ions)
for _ in range(90):
    push(position, velocity, stiffness, 0.01)
print(velocity.mean())
