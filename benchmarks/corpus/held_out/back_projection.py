"""A tomographic slice, reconstructed by back projection of its sinogram."""

import numba
import numpy as np


@numba.njit(cache=True, parallel=True)
def back_project(sinogram, cosines, sines, image):
    size = len(image)
    for row in range(size):
        for angle in range(len(cosines)):
            start = size + (row - size / 2) * sines[angle] - size / 2 * cosines[angle]
            for column in range(size):
                place = start + column * cosines[angle]
                detector = int(place)
                left, right = sinogram[angle, detector], sinogram[angle, detector + 1]
                image[row, column] += left + (place - detector) * (right - left)


angles = np.linspace(0, np.pi, 720, endpoint=False)
sinogram = np.random.default_rng(6).random((len(angles), 1600))
image = np.zeros((800, 800))
back_project(sinogram, np.cos(angles), np.sin(angles), image)
print(image.mean())
