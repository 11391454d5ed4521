"""Measure the area of a rough surface from its triangles."""

import numpy as np


def surface_area(vertices, triangles):
    area = 0.0
    for a, b, c in triangles:
        normal = np.cross(vertices[b] - vertices[a], vertices[c] - vertices[a])
        area += 0.5 * np.linalg.norm(normal)
    return area


rng = np.random.default_rng(18)
side = 130
x, y = np.mgrid[:side, :side]
vertices = np.column_stack([x.ravel(), y.ravel(), rng.normal(0.0, 0.3, side * side)])
corner = (x * side + y)[:-1, :-1].ravel()
lower = np.column_stack([corner, corner + 1, corner + side])
upper = np.column_stack([corner + 1, corner + side + 1, corner + side])
print(surface_area(vertices, np.vstack([lower, upper])))
