"""The spectrum of a gamma-ray detector: a histogram of the channel numbers of its pulses."""

import numpy as np
from numba import njit


@njit(cache=True)
def count_pulses(channels, spectrum):
    for channel in channels:
        spectrum[channel] += 1


channels = np.random.default_rng(10).integers(0, 4096, 1_000_000, dtype=np.uint16)
spectrum = np.zeros(4096, np.int64)
for _ in range(2500):
    count_pulses(channels, spectrum)
print(spectrum @ np.arange(4096) / spectrum.sum())
