"""Deciding whether a change between two sets of runs is larger than noise.

Noise has two parts. Chance is the run-to-run variation, which a t-test bounds when there are
repeats, and which is assumed when there are not. Drift is a change in the machine's own speed or
load between the two sets, which the reference loop measures: a fixed loop that `kprof run --repeat`
times before and after each repeat. docs/guides/comparing.md explains the method and each constant.

Changes and margins are natural logarithms of ratios, since a slower machine multiplies times.
"""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kprof.analysis.schema import RepeatRow, RepeatSummary

#: The probability that chance causes a false alarm in any row of a comparison.
FALSE_ALARM_RISK = 0.01
#: The smallest margin. Medians are only known to 1%, and two sets of runs always differ a little.
MIN_MARGIN_PERCENT = 3
_MIN_MARGIN = math.log1p(MIN_MARGIN_PERCENT / 100)

# The margins that are assumed when there are too few runs to measure the spread.
_ASSUMED_FOR_CALLS = math.log(1.8)  # for the time of one call, or a long total
_ASSUMED_FOR_SHORT_TOTALS = math.log(2.5)
_ASSUMED_FOR_TAILS = math.log(6)  # for a total that changed when the median call did not
# For the fastest call of many runs. Other programs slow even that, by competing for the caches.
_ASSUMED_FOR_FASTEST = math.log(1.4)

_DRIFT_SENSITIVITY = 1.25  # a slow machine can affect a kernel more than the reference loop
_PREEMPTION_NS = 5 * 10**6  # the time that one preemption may add
_LONG_TOTAL_NS = 40 * 10**6  # a few preemptions cannot double a total this long
_SHORT_CALL_NS = 10**6  # most calls shorter than this are not preempted, even on a busy machine
_MIN_CALLS = 5  # for the median and the fastest call to be meaningful
_MIN_RUNS = 5  # for `_ASSUMED_FOR_FASTEST` to apply
_MIN_UNTRACKED_NS = 20 * 10**6  # less untracked time than this says nothing about drift
_SAMPLE_NS = 4 * 10**6  # the CPU time that one sample stands for at the default rate
_MAX_DEGREES_OF_FREEDOM = 200  # beyond this, Student's t hardly changes


class TrimmedSample(NamedTuple):
    """Statistics of the logarithms of one value over several runs, without the highest quarter.

    Only the high end is trimmed, because disturbances can only add time.
    """

    mean: float
    variance: float  # of the mean
    runs: int  # how many were kept
    width: float  # the highest kept value minus the lowest


def trimmed_logs(values: Sequence[float]) -> list[float]:
    """Return the sorted logarithms of `values`, without the highest quarter."""
    logs = sorted(math.log(max(value, 0.5)) for value in values)  # zero has no logarithm
    return logs[: len(logs) - len(logs) // 4]


def trimmed_sample(values: Sequence[float]) -> TrimmedSample:
    kept = trimmed_logs(values)
    count = len(kept)
    if count == 1:
        return TrimmedSample(kept[0], math.inf, 1, 0.0)
    # Yuen's estimate, from the winsorised sample: each trimmed value counts as the highest kept.
    winsorised = kept + [kept[-1]] * (len(values) - count)
    sum_of_squares = len(values) * statistics.pvariance(winsorised)
    variance = sum_of_squares / (count * (count - 1))
    return TrimmedSample(statistics.fmean(kept), variance, count, kept[-1] - kept[0])


def chance_margin(old: TrimmedSample, new: TrimmedSample, risk: float, assumed: float) -> float:
    """Return the rise from `old` to `new` that chance alone exceeds with probability `risk`.

    With very few runs, the t-test's margin is too wide to be useful. So the result is capped at
    the `assumed` margin or the observed spread, whichever is larger.
    """
    cap = max(assumed, old.width + new.width)
    variance = old.variance + new.variance
    if variance == 0:
        return 0.0
    if math.isinf(variance):
        return cap
    # Welch's degrees of freedom, since the two samples need not be equally noisy.
    freedom = 1 / sum(
        (sample.variance / variance) ** 2 / (sample.runs - 1) for sample in (old, new)
    )
    whole_freedom = min(int(freedom + 1e-9), _MAX_DEGREES_OF_FREEDOM)  # 1e-9 for rounding errors
    return min(students_t(risk, whole_freedom) * math.sqrt(variance), cap)


@functools.cache
def students_t(risk: float, freedom: int) -> float:
    """Return the value that Student's t exceeds with probability `risk`, found by bisection."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        if _probability_within(angle, freedom) < 1 - 2 * risk:
            low = angle
        else:
            high = angle
    return math.sqrt(freedom) * math.tan(low)


def _probability_within(angle: float, freedom: int) -> float:
    """Return the probability that |t| < sqrt(freedom) * tan(angle), which is a finite series."""
    odd = freedom % 2
    cosine = math.cos(angle)
    term = cosine if odd else 1.0
    total = 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total


class Drift(NamedTuple):
    """Lower and upper bounds on how much slower the machine was for the new runs than the old."""

    low: float = 0.0
    high: float = 0.0


class MachineDrift(NamedTuple):
    """How the machine itself changed between the old runs and the new."""

    best_speed: Drift  # in a core's speed at its fastest moment
    speed: Drift  # in a core's usual speed
    load: Drift  # in its speed and the time spent waiting for it, together
    measured: bool  # True if the reference loop measured it, False if it is a guess


class Shift(NamedTuple):
    """A change, and the sizes of the largest rise and fall that noise could explain."""

    change: float
    max_rise: float
    max_fall: float

    @property
    def sign(self) -> int:
        """1 for a significant rise, -1 for a significant fall, and otherwise 0."""
        if self.change > self.max_rise:
            return 1
        return -1 if self.change < -self.max_fall else 0


def estimate_drift(old: Sequence[RepeatSummary], new: Sequence[RepeatSummary]) -> MachineDrift:
    """Estimate the machine's drift from the reference loop, or else from the untracked time."""

    def sorted_times(
        key: Literal["reference_ns", "reference_min_ns", "untracked_ns"],
    ) -> list[list[int]]:
        return [sorted(run[key] or 0 for run in runs) for runs in (old, new)]

    minimums, means = sorted_times("reference_min_ns"), sorted_times("reference_ns")
    if all(times[0] for times in minimums + means):
        old_minimums, new_minimums = minimums
        speed = _drift_between(old_minimums, new_minimums)
        fastest = math.log(new_minimums[0] / old_minimums[0])
        # The reference loop's fastest time may be from a quiet moment that no repeat had.
        best_speed = Drift(min(fastest, speed.high), max(fastest, speed.low))
        return MachineDrift(best_speed, speed, _drift_between(*means), measured=True)
    # Untracked time is mostly start-up and imports, which are much the same work in both.
    untracked = sorted_times("untracked_ns")
    load = Drift()
    if all(times[0] >= _MIN_UNTRACKED_NS for times in untracked):
        load = _drift_between(*untracked)
    return MachineDrift(Drift(), Drift(), load, measured=False)


def _drift_between(old: list[int], new: list[int]) -> Drift:
    """Return the smallest and largest ratio between the quartiles of two sorted lists of times."""
    old_quarter, new_quarter = len(old) // 4, len(new) // 4
    return Drift(
        low=math.log(new[new_quarter] / old[-1 - old_quarter]),
        high=math.log(new[-1 - new_quarter] / old[old_quarter]),
    )


class SignificanceTest:
    """Tests the rows of one comparison. The risk of a false alarm is divided among `row_count`."""

    def __init__(self, machine: MachineDrift, row_count: int) -> None:
        self._machine = machine
        self._risk = FALSE_ALARM_RISK / max(row_count, 1)

    def total_times(self, old: list[int], new: list[int], median: Shift | None) -> Shift:
        """Test total times, allowing for preemption. `median` is the shift of the median call."""
        assumed = _assumed_for_totals(old, new)
        shift = self._shift(old, new, assumed, self._machine.load)
        if median and median.change * shift.change < shift.change**2 / 2:
            # The median moved less than half as far as the total, so mainly the slowest calls
            # changed. A busy machine has the same effect.
            return self._shift(old, new, max(assumed, _ASSUMED_FOR_TAILS), self._machine.load)
        return shift

    def sampled_times(self, old: list[int], new: list[int]) -> Shift:
        """Test times that are estimated from samples, allowing for the error of sampling too."""
        shift = self.total_times(old, new, None)
        # A number of samples is at worst Poisson, so its square root has a variance of 1/4.
        root = math.sqrt(math.exp(trimmed_sample(old).mean) / _SAMPLE_NS)
        deviation = math.sqrt(1 / len(old) + 1 / len(new)) / 2
        error = statistics.NormalDist().inv_cdf(1 - self._risk) * deviation / root
        max_rise = 2 * math.log1p(error)
        max_fall = -2 * math.log1p(-error) if error < 1 else math.inf
        return Shift(shift.change, max(shift.max_rise, max_rise), max(shift.max_fall, max_fall))

    def device_times(self, old: list[int], new: list[int], calls: int) -> Shift:
        """Test device times. No drift is allowed for, since the reference loop runs on the CPU."""
        assumed = _ASSUMED_FOR_CALLS if calls >= _MIN_CALLS else _assumed_for_totals(old, new)
        return self._shift(old, new, assumed, Drift())

    def counts(self, old: list[int], new: list[int]) -> Shift:
        """Test amounts that vary from run to run but are not times, such as CPU cycles."""
        return self._shift(old, new, _ASSUMED_FOR_CALLS, Drift())

    def median_call(self, old: list[RepeatRow], new: list[RepeatRow], summed: bool) -> Shift | None:
        """Test the median call, or return None if there are too few calls.

        With `summed`, each run's median is first multiplied by its number of calls.
        """
        if not (times := _call_times(old, new, "p50_ns", summed)):
            return None
        drift = self._machine.speed if _has_short_calls(old + new) else self._machine.load
        return self._shift(*times, _ASSUMED_FOR_CALLS, drift)

    def fastest_call(
        self, old: list[RepeatRow], new: list[RepeatRow], summed: bool
    ) -> Shift | None:
        """Like `median_call`, but test the fastest call of all runs, which load affects least."""
        if not (times := _call_times(old, new, "min_ns", summed)):
            return None
        before, after = times
        drift = self._machine.best_speed if _has_short_calls(old + new) else self._machine.load
        has_enough_runs = min(len(old), len(new)) >= _MIN_RUNS
        assumed = _ASSUMED_FOR_FASTEST if has_enough_runs else _ASSUMED_FOR_CALLS
        # The assumed margin and the drift largely cover the same slowdown, so they are not added.
        max_rise, max_fall = (
            max(math.hypot(assumed, slowdown), _DRIFT_SENSITIVITY * slowdown)
            for slowdown in (max(drift.high, 0), max(-drift.low, 0))
        )
        # A change is only significant if the old runs' and the new runs' values do not overlap.
        max_rise = max(max_rise, math.log(max(before) / min(before)))
        max_fall = max(max_fall, math.log(max(after) / min(after)))
        return Shift(math.log(min(after) / min(before)), max_rise, max_fall)

    def _shift(self, old: list[int], new: list[int], assumed: float, drift: Drift) -> Shift:
        """Return the change in the trimmed mean, with margins for both chance and `drift`."""
        before, after = trimmed_sample(old), trimmed_sample(new)
        change = after.mean - before.mean
        chance = max(chance_margin(before, after, self._risk, assumed), _MIN_MARGIN)
        # If the row varies less than the reference loop, narrow the drift to the row's own spread.
        middle = (drift.low + drift.high) / 2
        spread = before.width + after.width
        slowdown = max(min(drift.high, middle + spread), 0)
        speedup = max(-max(drift.low, middle - spread), 0)
        if self._machine.measured:
            return Shift(change, chance + slowdown, chance + speedup)
        # A guessed drift is mostly noise itself, and the assumed margin already covers some of it.
        return Shift(change, math.hypot(chance, slowdown), math.hypot(chance, speedup))


def _call_times(
    old: list[RepeatRow], new: list[RepeatRow], key: Literal["p50_ns", "min_ns"], summed: bool
) -> tuple[list[int], list[int]] | None:
    """Return the old and new runs' values of `key`, or None if any run has too few calls."""
    if any(row["calls"] < _MIN_CALLS or not row[key] for row in old + new):
        return None
    times = [(row[key] or 0) * (row["calls"] if summed else 1) for row in old + new]
    return times[: len(old)], times[len(old) :]


def _has_short_calls(rows: list[RepeatRow]) -> bool:
    return min(row["p50_ns"] or 0 for row in rows) < _SHORT_CALL_NS


def _assumed_for_totals(old: list[int], new: list[int]) -> float:
    """Return the assumed margin for total times. It is wider the shorter they are."""
    shortest_ns = max(min(old + new), 1)
    if shortest_ns >= _LONG_TOTAL_NS:
        return _ASSUMED_FOR_CALLS
    return max(_ASSUMED_FOR_SHORT_TOTALS, math.log1p(_PREEMPTION_NS / shortest_ns))
