"""Gamma correction of video frames, whose power has no cheaper form."""

import numpy as np
from numba import njit


@njit(cache=True)
def correct(frame, out):
    for i in range(len(frame)):
        out[i] = frame[i] ** 0.4545


frame = np.random.default_rng(0).random(300_000)
out = np.empty_like(frame)
for _ in range(300):
    correct(frame, out)
print(out.sum())
