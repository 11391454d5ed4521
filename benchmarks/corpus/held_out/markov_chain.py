"""Many distributions carried forward through a dense Markov chain, by matrix products."""

import numpy as np

rng = np.random.default_rng(9)
transition = rng.random((600, 600))
transition /= transition.sum(axis=1, keepdims=True)
current, following = np.eye(600), np.empty((600, 600))
for _ in range(70):
    np.matmul(current, transition, out=following)
    current, following = following, current
print(current[:, 0].sum())
