"""Grow bacteria on one nutrient in many chemostats, with Monod kinetics."""

import numpy as np
from numba import njit


@njit(cache=True)
def advance(biomass, nutrient, half_saturation, dilution, dt, steps):
    for _ in range(steps):
        for i in range(biomass.size):
            growth = biomass[i] * nutrient[i] / (half_saturation[i] + nutrient[i])
            biomass[i] += dt * (growth - dilution * biomass[i])
            nutrient[i] += dt * (dilution - dilution * nutrient[i] - growth)


rng = np.random.default_rng(12)
tanks = 2000
biomass = rng.uniform(0.05, 0.2, tanks).astype(np.float32)
nutrient = np.ones(tanks, np.float32)
half_saturation = rng.uniform(0.1, 0.6, tanks).astype(np.float32)
for _ in range(100):
    advance(biomass, nutrient, half_saturation, np.float32(0.3), np.float32(0.001), 3000)
print(float(biomass.mean()))
