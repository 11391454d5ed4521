"""How far two batches of runs can differ by chance. docs/guides/comparing.md explains the method.

Everything is in natural logarithms, since a slower machine multiplies times.

Whether one row's change is more than noise. docs/guides/comparing.md explains each allowance.
"""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kprof.analysis.schema import RepeatFigures, RepeatRow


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


RISK = 0.01  # of a false alarm from chance, over all of a comparison's rows
LEAST_PERCENT = 3  # medians are known to 1%, and no two batches are quite alike
_LEAST = math.log1p(LEAST_PERCENT / 100)
# What is assumed where the spread was not measured.
_ASSUMED_FOR_CALLS = math.log(1.8)
_ASSUMED_FOR_SUMS = math.log(2.5)
_ASSUMED_FOR_TAILS = math.log(6)
_ASSUMED_FOR_BEST = math.log(1.4)  # busy neighbours slow even that, through the caches
_SENSITIVITY = 1.25  # a kernel can suffer more from a slow machine than the reference loop does
_INTERRUPTION_NS = 5 * 10**6
_LONG_NS = 40 * 10**6  # a few interruptions cannot double a total as long as this
_ENOUGH_CALLS = _ENOUGH_RUNS = 5
_SHORT_NS = 10**6  # most calls shorter than this run uninterrupted, however busy the machine is
_START_UP_NS = 20 * 10**6


class Drift(NamedTuple):
    """The least and the most by which the machine itself got slower, as logarithms."""

    least: float = 0.0
    most: float = 0.0


class Machine(NamedTuple):
    best: Drift  # of a core at its fastest
    speed: Drift  # of a core
    load: Drift  # of its speed, and the waiting for it
    measured: bool  # by the reference loop, and not guessed from untracked time


class Shift(NamedTuple):
    """A change, and the bounds within which noise alone would keep it. All are logarithms."""

    change: float
    rise: float
    fall: float

    @property
    def sign(self) -> int:
        return (self.change > self.rise) - (self.change < -self.fall)


def machine_of(old: Sequence[RepeatFigures], new: Sequence[RepeatFigures]) -> Machine:
    def times(key: Literal["reference_ns", "reference_min_ns", "untracked_ns"]) -> list[list[int]]:
        return [sorted(run[key] or 0 for run in runs) for runs in (old, new)]

    least, mean, untracked = times("reference_min_ns"), times("reference_ns"), times("untracked_ns")
    if all(side[0] for side in least + mean):
        speed, best = _drift(*least), math.log(least[1][0] / least[0][0])
        # The loop may have caught a quiet moment that no repeat did.
        return Machine(
            Drift(min(best, speed.most), max(best, speed.least)), speed, _drift(*mean), True
        )
    # Start-up and imports are much the same work in both.
    guess = _drift(*untracked) if all(side[0] >= _START_UP_NS for side in untracked) else Drift()
    return Machine(Drift(), Drift(), guess, False)


def _drift(old: list[int], new: list[int]) -> Drift:
    """Take sorted times, and compare the edges of their middle halves."""
    a, b = len(old) // 4, len(new) // 4
    return Drift(math.log(new[b] / old[-1 - a]), math.log(new[-1 - b] / old[a]))


class SignificanceTest:
    """Weighs the times of the rows of one comparison."""

    def __init__(self, machine: Machine, rows: int) -> None:
        self._machine = machine
        self._risk = RISK / max(rows, 1)

    def sums(self, old: list[int], new: list[int], median: Shift | None) -> Shift:
        """Weigh times that interruptions swell. `median` is the shift of the median call."""
        shift = self._shift(old, new, _assumed_for_sums(old, new), self._machine.load)
        if median and median.change * shift.change < shift.change**2 / 2:
            # Only the slowest calls moved, which is just what a busy machine does.
            assumed = max(_assumed_for_sums(old, new), _ASSUMED_FOR_TAILS)
            return self._shift(old, new, assumed, self._machine.load)
        return shift

    def device(self, old: list[int], new: list[int], calls: int) -> Shift:
        """The reference loop says nothing of a device."""
        assumed = _ASSUMED_FOR_CALLS if calls >= _ENOUGH_CALLS else _assumed_for_sums(old, new)
        return self._shift(old, new, assumed, Drift())

    def median(self, old: list[RepeatRow], new: list[RepeatRow], summed: bool) -> Shift | None:
        """Weigh the median call, if there are enough. `summed` multiplies it by their number."""
        if not (times := _call_times(old, new, "p50_ns", summed)):
            return None
        drift = self._machine.speed if _is_short(old + new) else self._machine.load
        return self._shift(*times, _ASSUMED_FOR_CALLS, drift)

    def fastest(self, old: list[RepeatRow], new: list[RepeatRow], summed: bool) -> Shift | None:
        """Weigh the fastest call of a whole batch, which needs only one quiet moment."""
        if not (times := _call_times(old, new, "min_ns", summed)):
            return None
        before, after = times
        is_steady = min(len(old), len(new)) >= _ENOUGH_RUNS
        drift = self._machine.best if _is_short(old + new) else self._machine.load
        assumed = _ASSUMED_FOR_BEST if is_steady else _ASSUMED_FOR_CALLS
        # The allowance and the drift are largely for the same slowing, so they do not add up.
        rise, fall = (
            max(math.hypot(assumed, slowing), _SENSITIVITY * slowing)
            for slowing in (max(drift.most, 0), max(-drift.least, 0))
        )
        # However much the runs vary, none on one side may overlap the other's.
        rise = max(rise, math.log(max(before) / min(before)))
        fall = max(fall, math.log(max(after) / min(after)))
        return Shift(math.log(min(after) / min(before)), rise, fall)

    def _shift(self, old: list[int], new: list[int], assumed: float, drift: Drift) -> Shift:
        before, after = batch_of(old), batch_of(new)
        chance = max(margin(before, after, self._risk, assumed), _LEAST)
        # A row that is steadier than the reference loop does not share the loop's scatter.
        middle, scatter = (drift.least + drift.most) / 2, before.width + after.width
        drift = Drift(max(drift.least, middle - scatter), min(drift.most, middle + scatter))
        return Shift(after.centre - before.centre, *self._bounds(chance, drift))

    def _bounds(self, chance: float, drift: Drift) -> tuple[float, float]:
        up, down = max(drift.most, 0), max(-drift.least, 0)
        if self._machine.measured:
            return chance + up, chance + down
        # A guess at the drift is mostly noise itself, and the assumed margin covers some.
        return math.hypot(chance, up), math.hypot(chance, down)


def _call_times(
    old: list[RepeatRow], new: list[RepeatRow], key: Literal["p50_ns", "min_ns"], summed: bool
) -> tuple[list[int], list[int]] | None:
    if any(row["calls"] < _ENOUGH_CALLS or not row[key] for row in old + new):
        return None
    times = [(row[key] or 0) * (row["calls"] if summed else 1) for row in old + new]
    return times[: len(old)], times[len(old) :]


def _is_short(rows: list[RepeatRow]) -> bool:
    return min(row["p50_ns"] or 0 for row in rows) < _SHORT_NS


def _assumed_for_sums(old: list[int], new: list[int]) -> float:
    least_ns = max(min(old + new), 1)
    if least_ns >= _LONG_NS:
        return _ASSUMED_FOR_CALLS
    return max(_ASSUMED_FOR_SUMS, math.log1p(_INTERRUPTION_NS / least_ns))
