"""Heat flow in a square plate, by implicit time steps and conjugate gradients.

    kprof run examples/heat.py [--size 500] [--steps 30]

kprof finds the numba functions by itself. The annotations add the phases, and one NumPy loop.
"""

import argparse

import numpy as np
from numba import njit, prange, vectorize

import kprof


@njit(parallel=True)
def apply_operator(u, rate, out):
    """Set out = (I - rate * Laplacian) u, with the edges held at zero."""
    for i in prange(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            neighbours = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
            out[i, j] = (1 + 4 * rate) * u[i, j] - rate * neighbours


@njit(fastmath=True)
def dot(a, b):
    total = 0.0
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            total += a[i, j] * b[i, j]
    return total


@vectorize
def axpy(alpha, x, y):
    return alpha * x + y


@kprof.region
def solve(b, rate, tolerance=1e-8):
    """Return x such that (I - rate * Laplacian) x = b, and the iterations that it took."""
    x, product = np.zeros_like(b), np.zeros_like(b)
    residual, direction = b.copy(), b.copy()
    size = dot(residual, residual)
    target, iterations = size * tolerance**2, 0
    while size > target:
        apply_operator(direction, rate, product)
        step = size / dot(direction, product)
        axpy(step, direction, x, out=x)
        axpy(-step, product, residual, out=residual)
        size, previous = dot(residual, residual), size
        axpy(size / previous, direction, residual, out=direction)
        iterations += 1
    kprof.mark("converged")
    return x, iterations


@kprof.kernel(kind="reduce")
def roughness(u):
    return float(np.sqrt(sum(np.mean(slope**2) for slope in np.gradient(u))))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=500, help="points along a side")
    parser.add_argument("--steps", type=int, default=30, help="time steps")
    options = parser.parse_args()

    with kprof.region("set up"):
        u = np.pad(np.random.default_rng(0).random((options.size - 2,) * 2), 1)
    with kprof.region("time steps"):
        for step in range(1, options.steps + 1):
            u, iterations = solve(u, rate=10.0)
            if step % 10 == 0 or step == options.steps:
                print(f"step {step}: {iterations} iterations, roughness {roughness(u):.6f}")


if __name__ == "__main__":
    main()
