"""Smooth an image again and again with a three by three binomial filter."""

import numpy as np
from numba import njit


@njit(cache=True, fastmath=True)
def blur(image, out):
    for y in range(image.shape[0] - 2):
        above, here, below = image[y], image[y + 1], image[y + 2]
        for x in range(image.shape[1] - 2):
            corners = above[x] + above[x + 2] + below[x] + below[x + 2]
            sides = above[x + 1] + here[x] + here[x + 2] + below[x + 1]
            out[y + 1, x + 1] = 0.0625 * corners + 0.125 * sides + 0.25 * here[x + 1]


rng = np.random.default_rng(24)
image = rng.random((400, 600))
out = image.copy()
for _ in range(5000):
    blur(image, out)
    image, out = out, image
print(image.std())
