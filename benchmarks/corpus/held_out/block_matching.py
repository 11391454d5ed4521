"""The shift between two frames of a video, by the least sum of absolute differences."""

import numpy as np
from numba import njit


@njit(cache=True)
def mismatch(block, frame, top, left):
    cost = np.float32(0)
    for y in range(block.shape[0]):
        row = frame[top + y, left:]
        for x in range(block.shape[1]):
            cost += abs(block[y, x] - row[x])
    return cost


rng = np.random.default_rng(1)
frame = rng.random((400, 400), dtype=np.float32)
block = frame[70:326, 41:297] + rng.normal(0, 0.05, (256, 256)).astype(np.float32)
costs = [mismatch(block, frame, top, left) for top in range(144) for left in range(144)]
print(np.argmin(costs))
