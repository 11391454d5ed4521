"""Choose the grey level that best splits a film into light and dark, by Otsu's method."""

import numpy as np
from numba import njit


@njit(cache=True)
def count_levels(counts, image):
    for row in range(image.shape[0]):
        for column in range(image.shape[1]):
            counts[image[row, column]] += 1


def threshold(counts):
    share = np.cumsum(counts) / counts.sum()
    moment = np.cumsum(counts * np.arange(counts.size)) / counts.sum()
    gap = (moment[-1] * share - moment)[:-1]
    return np.argmax(gap * gap / (share * (1.0 - share))[:-1])


rng = np.random.default_rng(23)
frames = rng.integers(0, 256, (8, 1080, 1920), dtype=np.uint8)
counts = np.zeros(256, np.int64)
for n in range(1000):
    count_levels(counts, frames[n % 8])
print(threshold(counts))
