"""How far two batches of runs can differ by chance. docs/comparing.md explains the method.

Everything is in natural logarithms, since a slower machine multiplies times.
"""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Batch(NamedTuple):
    """One figure of several runs, without the slowest quarter: disturbances only add time."""

    centre: float
    variance: float  # of the centre
    runs: int
    width: float  # from the least to the most


def batch_of(values: Sequence[float]) -> Batch:
    logs = sorted(math.log(max(value, 0.5)) for value in values)
    kept = logs[: len(logs) - len(logs) // 4]
    count = len(kept)
    if count == 1:
        return Batch(kept[0], math.inf, 1, 0.0)
    # Yuen's estimate: the runs left out count as the slowest one kept.
    squares = len(logs) * statistics.pvariance([min(log, kept[-1]) for log in logs])
    variance = squares / (count * (count - 1))
    return Batch(statistics.fmean(kept), variance, count, kept[-1] - kept[0])


def margin(old: Batch, new: Batch, risk: float, assumed: float) -> float:
    """Return the rise from `old` to `new` that chance exceeds with a probability of `risk`.

    Too few runs bound nothing. So it is at most the `assumed` margin, or the spread seen.
    """
    most, variance = max(assumed, old.width + new.width), old.variance + new.variance
    if variance == 0 or math.isinf(variance):
        return most if variance else 0.0
    # Welch's degrees of freedom, since the two batches need not be equally noisy.
    freedom = 1 / sum((side.variance / variance) ** 2 / (side.runs - 1) for side in (old, new))
    return min(students_t(risk, min(int(freedom + 1e-9), 200)) * math.sqrt(variance), most)


@functools.cache
def students_t(risk: float, freedom: int) -> float:
    """Return the value that Student's t exceeds with a probability of `risk`."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _within(angle, freedom) < 1 - 2 * risk else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _within(angle: float, freedom: int) -> float:
    """Return the probability that |t| < sqrt(freedom) * tan(angle), which is a finite series."""
    odd, cosine = freedom % 2, math.cos(angle)
    term, total = cosine if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total
