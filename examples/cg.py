"""Solve a Poisson problem by conjugate gradients, with the same kernels on any space.

kprof run examples/cg.py --space threads
NUMBA_ENABLE_CUDASIM=1 kprof run examples/cg.py --space cuda --size 6
"""

import argparse
import sys

import numpy as np

import kprof

SPACES = {"serial": kprof.Serial, "threads": kprof.Threads, "cuda": kprof.Cuda}


def laplacian(u, i, j):
    return 4 * u[i, j] - u[i - 1, j] - u[i + 1, j] - u[i, j - 1] - u[i, j + 1]


def solve(b, tolerance, max_steps):
    """Solve laplacian(x) = b with x zero on the border. Return x and the number of steps taken."""
    x, r, p, q = (kprof.View(label, b.shape, space=b.space) for label in "xrpq")
    inside = tuple(range(1, size - 1) for size in b.shape)

    # These kernels capture the views, alpha and beta. A new value causes no recompilation.
    def apply(i, j):
        q[i, j] = laplacian(p, i, j)
        return p[i, j] * q[i, j]

    def descend(i, j):
        x[i, j] += alpha * p[i, j]
        r[i, j] -= alpha * q[i, j]
        return r[i, j] * r[i, j]

    def turn(i, j):
        p[i, j] = r[i, j] + beta * p[i, j]

    kprof.deep_copy(r, b)
    kprof.deep_copy(p, b)
    squared = kprof.parallel_reduce("norm", inside, lambda i, j: r[i, j] ** 2)
    goal = squared * tolerance**2
    for step in range(1, max_steps + 1):
        with kprof.region("step"):
            alpha = squared / kprof.parallel_reduce("apply", inside, apply)
            previous, squared = squared, kprof.parallel_reduce("descend", inside, descend)
            if squared <= goal:
                return x, step
            beta = squared / previous
            kprof.parallel_for("turn", inside, turn)
    sys.exit(f"no convergence in {max_steps} steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--space", choices=SPACES, default="threads")
    parser.add_argument("--size", type=int, default=512, help="points on a side, border included")
    parser.add_argument("--tolerance", type=float, default=1e-10, help="of the relative residual")
    options = parser.parse_args()
    if options.size < 3:
        parser.error("--size must be at least 3")
    try:
        space = SPACES[options.space]()
    except RuntimeError as error:
        parser.error(str(error))

    n = options.size
    answer = np.pad(np.random.default_rng(0).random((n - 2, n - 2)), 1)
    b = kprof.View("b", (n, n), space=space)
    with kprof.region("set up"), b.map() as array:
        array[1:-1, 1:-1] = laplacian(answer, *np.ogrid[1 : n - 1, 1 : n - 1])
    with kprof.region("solve"):
        x, steps = solve(b, options.tolerance, 10 * n)
    with x.map(write=False) as array:
        print(f"{steps} steps on {options.space}; largest error {abs(array - answer).max():.1e}")


if __name__ == "__main__":
    main()
