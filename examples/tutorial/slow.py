"""Heat spreading over a plate, written in the most obvious way. See docs/start/tutorial.md."""

import numpy as np

import kprof


def diffuse(u):
    new = u.copy()
    new[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return new


def hot_cells(u):
    return sum(1 for value in u.flat if value > 0.5)


def main():
    u = np.zeros((500, 500))
    u[200:300, 200:300] = 1
    history = []
    with kprof.region("simulate"):
        for step in range(1000):
            u = diffuse(u)
            if step % 10 == 0:
                history.append(hot_cells(u))
    print(f"{history[-1]} hot cells, peak {u.max():.6f}")


if __name__ == "__main__":
    main()
