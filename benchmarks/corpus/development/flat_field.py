"""Stack telescope exposures after correcting each for dark current and pixel gain."""

import numpy as np
from numba import njit


@njit(cache=True)
def add_exposure(stack, raw, dark, gain, weight):
    height, width = raw.shape
    for x in range(width):
        for y in range(height):
            stack[y, x] += weight * (raw[y, x] - dark[y, x]) * gain[y, x]


rng = np.random.default_rng(20)
shape = (1000, 1200)
exposures = 100.0 + rng.random((4, *shape))
dark = rng.random(shape)
gain = rng.uniform(0.9, 1.1, shape)
stack = np.zeros(shape)
for n in range(64):
    add_exposure(stack, exposures[n % 4], dark, gain, 1.0 / (n + 1))
print(stack.mean())
