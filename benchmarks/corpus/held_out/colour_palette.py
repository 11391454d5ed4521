"""A palette for an image, by k-means clustering of its colours."""

import numpy as np
from numba import njit


@njit(cache=True)
def assign(pixels, palette, labels):
    for p in range(len(pixels)):
        nearest = np.inf
        for c in range(len(palette)):
            distance = np.sum((pixels[p] - palette[c]) ** 2)
            if distance < nearest:
                nearest = distance
                labels[p] = c


pixels = np.random.default_rng(3).random((60_000, 3))
palette, labels = pixels[:48].copy(), np.zeros(len(pixels), np.int64)
for _ in range(10):
    assign(pixels, palette, labels)
    sizes = np.bincount(labels)
    for channel in range(3):
        palette[:, channel] = np.bincount(labels, pixels[:, channel]) / sizes
print(palette.sum())
