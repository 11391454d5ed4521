"""The heat equation by FFT: a Python loop whose time is in large library calls."""

import numpy as np

field = np.random.default_rng(0).random((512, 512))
k = np.fft.fftfreq(512)
decay = np.exp(-0.01 * (k[:, None] ** 2 + k[None, :257] ** 2))
for _ in range(450):
    field = np.fft.irfft2(decay * np.fft.rfft2(field))
print(field.std())
