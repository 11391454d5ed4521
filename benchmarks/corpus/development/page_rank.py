"""Rank the nodes of a large random graph, stored as compressed sparse rows."""

import numpy as np
from numba import njit


@njit(cache=True, fastmath=True)
def spread(row_starts, columns, weights, rank, new):
    base = 0.15 / rank.size
    for row in range(rank.size):
        total = 0.0
        for k in range(row_starts[row], row_starts[row + 1]):
            total += weights[k] * rank[columns[k]]
        new[row] = base + 0.85 * total


rng = np.random.default_rng(21)
nodes = 1_000_000
row_starts = np.concatenate([[0], np.cumsum(rng.integers(2, 9, nodes))])
columns = rng.integers(0, nodes, row_starts[-1], dtype=np.int32)
weights = 1.0 / np.bincount(columns, minlength=nodes)[columns]
rank = np.full(nodes, 1.0 / nodes)
new = np.empty_like(rank)
for _ in range(14):
    spread(row_starts, columns, weights, rank, new)
    rank, new = new, rank
print(rank.max() * nodes)
