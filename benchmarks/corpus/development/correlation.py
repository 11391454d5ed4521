"""The autocorrelation of a signal, at every lag up to a limit."""

import numpy as np
from numba import njit


@njit(cache=True)
def correlate(first, second):
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


signal = np.sin(np.arange(20_000) * 0.01)
peak = 0.0
for _ in range(45):
    for lag in range(1, 3000):
        peak = max(peak, correlate(signal[lag:], signal[:-lag]))
print(peak)
