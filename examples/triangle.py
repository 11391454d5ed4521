"""A parallel loop that leaves workers idle, and its fix.

    kprof run examples/triangle.py            # reports `imbalance`
    kprof run examples/triangle.py --paired   # does not
    kprof scale --threads 1,2 examples/triangle.py

Row i of the sum over pairs has i terms, so the worker with the last rows gets most of the work.
"""

import argparse

import numpy as np
from numba import njit, prange

import kprof


@njit
def row_energy(points, i):
    energy = 0.0
    for j in range(i):
        dx, dy = points[i, 0] - points[j, 0], points[i, 1] - points[j, 1]
        energy += 1 / np.sqrt(dx * dx + dy * dy)
    return energy


@njit(parallel=True)
def energy_by_rows(points):
    total = 0.0
    for i in prange(len(points)):
        with kprof.region("row"):
            total += row_energy(points, i)
    return total


@njit(parallel=True)
def energy_by_paired_rows(points):
    """Each iteration takes a short row and a long one, so all cost the same."""
    total, last = 0.0, len(points) - 1
    for i in prange((len(points) + 1) // 2):
        with kprof.region("pair of rows"):
            partner = row_energy(points, last - i) if 2 * i != last else 0.0
            total += row_energy(points, i) + partner
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--paired", action="store_true", help="use the balanced loop")
    parser.add_argument("--points", type=int, default=40_000)
    options = parser.parse_args()
    points = np.random.default_rng(0).random((options.points, 2))
    energy = energy_by_paired_rows if options.paired else energy_by_rows
    print(f"energy {energy(points):.6e}")


if __name__ == "__main__":
    main()
