"""Scan the logistic map's growth rate for chaos, by its Lyapunov exponent."""

import numba
import numpy as np


@numba.njit(cache=True, parallel=True)
def exponents(rates, starts, result, blocks):
    for i in range(rates.size):
        rate = rates[i]
        x = starts[i]
        total = 0.0
        for _ in range(blocks):
            stretch = 1.0
            for _ in range(50):
                x = rate * x * (1.0 - x)
                stretch *= rate * (1.0 - 2.0 * x)
            total += np.log(abs(stretch))
        result[i] = total / (50 * blocks)


rng = np.random.default_rng(19)
rates = np.linspace(3.5, 3.99, 4000)
result = np.empty_like(rates)
exponents(rates, rng.uniform(0.1, 0.9, rates.size), result, 2000)
print(result.mean())
