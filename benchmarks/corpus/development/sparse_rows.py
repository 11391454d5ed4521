"""The power method on a sparse matrix in compressed rows."""

import numpy as np


def multiply(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):
        for k in range(starts[row], starts[row + 1]):
            y[row] += values[k] * x[columns[k]]
    return y


rng = np.random.default_rng(0)
size, per_row = 5000, 12
starts = np.arange(size + 1) * per_row
columns, values = rng.integers(0, size, size * per_row), rng.random(size * per_row)
x = np.ones(size)
for _ in range(110):
    x = multiply(starts, columns, values, x)
    x /= np.linalg.norm(x)
print(x.sum())
