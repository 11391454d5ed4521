"""The Lennard-Jones energy of a gas, from a list of neighbours' distances."""

import numpy as np

rng = np.random.default_rng(0)
distance = rng.uniform(0.9, 2.5, 10_000)
energy = 0.0
for step in range(30_000):
    r = distance + 1e-6 * step
    attraction = r**-6
    energy += 4 * (attraction * attraction - attraction).sum()
print(energy)
