"""A 3 by 3 median filter, which removes speckles from an image."""

import numpy as np
from numba import njit


@njit(cache=True)
def despeckle(image, out):
    for y in range(1, image.shape[0] - 1):
        for x in range(1, image.shape[1] - 1):
            middles = np.empty(3)
            for row in range(3):
                a, b, c = image[y + row - 1, x - 1 : x + 2]
                middles[row] = max(min(a, b), min(max(a, b), c))
            a, b, c = middles[0], middles[1], middles[2]
            out[y, x] = max(min(a, b), min(max(a, b), c))


image = np.random.default_rng(0).random((600, 600))
out = np.zeros_like(image)
for _ in range(100):
    despeckle(image, out)
print(out.sum())
