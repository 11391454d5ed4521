"""The standard error of a sample's skewness, by the bootstrap."""

import numpy as np


def skewness(sample):
    deviation = sample - sample.mean()
    third_moment = np.mean(deviation**3)
    return third_moment / deviation.std() ** 3


rng = np.random.default_rng(4)
rainfall = rng.gamma(2.0, 3.0, 15_000)
estimates = [skewness(rng.choice(rainfall, len(rainfall))) for _ in range(1000)]
print(np.std(estimates))
