"""A running mean of large images, in place. Memory bandwidth limits it."""

import numpy as np
from numba import njit


@njit(cache=True)
def blend(background, image, weight):
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            background[y, x] += weight * (image[y, x] - background[y, x])


image = np.full((5000, 6000), 3, np.float32)
background = np.ones_like(image)
for count in range(100):
    blend(background, image, np.float32(1 / (count + 2)))
print(background.mean(dtype=np.float64))
