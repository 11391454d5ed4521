"""A recursive low-pass filter: each output needs the one before it."""

import numpy as np
from numba import njit


@njit(cache=True)
def smooth(signal, out, weight):
    level = 0.0
    for i in range(len(signal)):
        level += weight * (signal[i] - level)
        out[i] = level


signal = np.random.default_rng(0).random(100_000)
out = np.empty_like(signal)
for _ in range(5000):
    smooth(signal, out, 0.01)
print(out.sum())
