"""The mean depth of photons that scatter in fog, by Monte Carlo."""

import numpy as np

PHOTONS, SCATTERINGS = 250_000, 12

rng = np.random.default_rng(5)
paths = rng.exponential(size=(PHOTONS, SCATTERINGS))
cosines = rng.uniform(-1, 1, (PHOTONS, SCATTERINGS))
weights = 0.9 ** np.arange(SCATTERINGS)
reach = np.empty(PHOTONS)
for photon in range(PHOTONS):
    depths = np.cumsum(paths[photon] * cosines[photon])
    reach[photon] = np.sum(weights * np.abs(depths))
print(reach.mean() / weights.sum())
