"""Search a noisy recording for a chirp by correlating it with a bank of templates."""

import numpy as np
from numba import njit


@njit(cache=True)
def best_match(signal, template):
    width = template.size
    best = 0.0
    for start in range(signal.size - width):
        window = signal[start : start + width]
        score = 0.0
        for k in range(width):
            score += window[k] * template[k]
        best = max(best, score)
    return best


rng = np.random.default_rng(11)
t = np.linspace(0.0, 1.0, 1024)
signal = rng.normal(size=40_000)
signal[9000:10024] += 0.5 * np.sin(200.0 * t * t)
rates = np.linspace(100.0, 300.0, 41)
print(max(best_match(signal, np.sin(rate * t * t)) for rate in rates))
