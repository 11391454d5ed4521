"""A hump of water that spreads along a channel, with the Lax-Friedrichs scheme."""

import numpy as np
from numba import njit

GRAVITY = 9.81


@njit(cache=True)
def step(depth, flow, new_depth, new_flow, ratio):
    for i in range(len(depth) - 2):
        west = flow[i] ** 2 / depth[i] + 0.5 * GRAVITY * depth[i] ** 2
        east = flow[i + 2] ** 2 / depth[i + 2] + 0.5 * GRAVITY * depth[i + 2] ** 2
        new_depth[i + 1] = 0.5 * (depth[i] + depth[i + 2] - ratio * (flow[i + 2] - flow[i]))
        new_flow[i + 1] = 0.5 * (flow[i] + flow[i + 2] - ratio * (east - west))


position = np.linspace(-1, 1, 8000)
depth, flow = 1 + 0.2 * np.exp(-10 * position**2), np.full_like(position, 0.1)
new_depth, new_flow = depth.copy(), flow.copy()
for _ in range(40_000):
    step(depth, flow, new_depth, new_flow, 0.2)
    depth, flow, new_depth, new_flow = new_depth, new_flow, depth, flow
print(depth.sum())
