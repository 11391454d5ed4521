"""A rod that cools, with backward Euler steps that the Thomas algorithm solves."""

import numpy as np


def solve_tridiagonal(lower, diagonal, upper, right):
    n = len(right)
    pivot, x = diagonal.copy(), right.copy()
    for i in range(1, n):
        factor = lower[i] / pivot[i - 1]
        pivot[i] -= factor * upper[i - 1]
        x[i] -= factor * x[i - 1]
    x[-1] /= pivot[-1]
    for i in range(n - 2, -1, -1):
        x[i] = (x[i] - upper[i] * x[i + 1]) / pivot[i]
    return x


temperature = np.sin(np.linspace(0, np.pi, 4000))
beside, diagonal = np.full(4000, -50.0), np.full(4000, 101.0)
for _ in range(300):
    temperature = solve_tridiagonal(beside, diagonal, beside, temperature)
print(temperature.sum())
