"""The mean wait in a queue, by Lindley's recursion: each wait depends on the one before."""

import numpy as np
from numba import njit


@njit(cache=True)
def mean_wait(service, gaps, load):
    wait = total = 0.0
    for customer in range(len(service)):
        wait = max(0.0, wait + (load * service[customer] - gaps[customer]))
        total += wait
    return total / len(service)


service, gaps = np.random.default_rng(8).exponential(size=(2, 500_000))
print(sum(mean_wait(service, gaps, load) for load in np.linspace(0.1, 0.95, 1500)))
