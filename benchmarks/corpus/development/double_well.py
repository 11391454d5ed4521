"""Relax an ensemble of overdamped particles in a double well that is rocked to and fro."""

import numpy as np


def step(x, tilt, dt):
    force = x - x**3 + tilt
    return x + dt * force


rng = np.random.default_rng(16)
x = rng.normal(-0.3, 0.7, 10_000)
dt = 0.002
for n in range(1400):
    x = step(x, 0.2 * np.sin(n * dt), dt)
print(x.mean())
