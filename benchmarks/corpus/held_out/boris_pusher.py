"""Charged particles that gyrate in a magnetic field, advanced with the Boris rotation."""

import numpy as np
from numba import njit


@njit(cache=True)
def push(position, velocity, field, dt):
    t = 0.5 * dt * field
    s = 2 * t / (1 + (t * t).sum())
    for p in range(len(position)):
        half_turned = velocity[p] + np.cross(velocity[p], t)
        velocity[p, 0] += half_turned[1] * s[2] - half_turned[2] * s[1]
        velocity[p, 1] += half_turned[2] * s[0] - half_turned[0] * s[2]
        velocity[p, 2] += half_turned[0] * s[1] - half_turned[1] * s[0]
        for axis in range(3):
            position[p, axis] += dt * velocity[p, axis]


rng = np.random.default_rng(2)
position, velocity = rng.normal(size=(2, 20_000, 3))
for _ in range(450):
    push(position, velocity, np.array([0.1, 0.2, 1.0]), 0.05)
print(np.abs(position).mean())
