"""The noise of each pixel of a camera, from a stack of dark frames."""

import numpy as np
from numba import njit


@njit(cache=True)
def add_squares(stack, bias, squares):
    frames, height, width = stack.shape
    for x in range(width):
        for y in range(height):
            for frame in range(frames):
                squares[y, x] += (stack[frame, y, x] - bias[y, x]) ** 2


stack = np.random.default_rng(7).random((24, 500, 700), dtype=np.float32)
bias = stack.mean(axis=0)
squares = np.zeros_like(bias)
for exposure in range(40):
    add_squares(stack, bias + np.float32(0.001 * exposure), squares)
print(np.sqrt(squares).mean(dtype=np.float64))
