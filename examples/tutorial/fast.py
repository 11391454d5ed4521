"""Heat spreading over a plate, after following kprof's output. See docs/start/tutorial.md."""

import numba
import numpy as np

import kprof


@numba.njit(cache=True)
def diffuse(u, new):
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            new[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


def hot_cells(u):
    return np.count_nonzero(u > 0.5)


def main():
    u = np.zeros((500, 500))
    u[200:300, 200:300] = 1
    spare, history = u.copy(), []
    with kprof.region("simulate"):
        for step in range(1000):
            diffuse(u, spare)
            u, spare = spare, u
            if step % 10 == 0:
                history.append(hot_cells(u))
    print(f"{history[-1]} hot cells, peak {u.max():.6f}")


if __name__ == "__main__":
    main()
