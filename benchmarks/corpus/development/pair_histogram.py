"""The histogram of distances between points, for a radial distribution function."""

import numpy as np

points = np.random.default_rng(0).random((1300, 3))
counts = np.zeros(50)
for i in range(len(points)):
    for j in range(i):
        distance = np.linalg.norm(points[i] - points[j])
        counts[int(distance * 25)] += 1
print(counts @ np.arange(50))
