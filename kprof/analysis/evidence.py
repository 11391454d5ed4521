"""Whether one row's change is more than noise. docs/comparing.md explains each allowance."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kprof.analysis import noise
from kprof.analysis.schema import RepeatFigures, RepeatRow

RISK = 0.02  # of a false alarm from chance, over all of a comparison's rows
_LEAST = math.log(1.03)  # medians are known to 1%, and no two batches are quite alike
# What is assumed where the spread was not measured.
_ASSUMED_FOR_CALLS = math.log(1.8)
_ASSUMED_FOR_SUMS = math.log(2.5)
_ASSUMED_FOR_TAILS = math.log(6)
_INTERRUPTION_NS = 5 * 10**6
_ENOUGH_CALLS = 5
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
        return Machine(_drift(*(side[:1] for side in least)), _drift(*least), _drift(*mean), True)
    # Start-up and imports are much the same work in both.
    guess = _drift(*untracked) if all(side[0] >= _START_UP_NS for side in untracked) else Drift()
    return Machine(Drift(), Drift(), guess, False)


def _drift(old: list[int], new: list[int]) -> Drift:
    """Take sorted times, and compare the edges of their middle halves."""
    a, b = len(old) // 4, len(new) // 4
    return Drift(math.log(new[b] / old[-1 - a]), math.log(new[-1 - b] / old[a]))


class Judge:
    """Weighs the times of the rows of one comparison."""

    def __init__(self, machine: Machine, rows: int) -> None:
        self._machine = machine
        self._risk = RISK / max(2 * rows, 1)  # each row has two ways to be found slower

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

    def calls(
        self,
        old: list[RepeatRow],
        new: list[RepeatRow],
        key: Literal["p50_ns", "min_ns"],
        summed: bool,
    ) -> Shift | None:
        """Weigh the median or the fastest call, if there are enough. `summed` is times `calls`."""
        if any(row["calls"] < _ENOUGH_CALLS or row[key] is None for row in old + new):
            return None
        before, after = (
            [(row[key] or 0) * (row["calls"] if summed else 1) for row in rows]
            for rows in (old, new)
        )
        machine, is_short = self._machine, min(row[key] or 0 for row in old + new) < _SHORT_NS
        drift = (machine.best if key == "min_ns" else machine.speed) if is_short else machine.load
        return self._shift(before, after, _ASSUMED_FOR_CALLS, drift)

    def _shift(self, old: list[int], new: list[int], assumed: float, drift: Drift) -> Shift:
        before, after = noise.batch_of(old), noise.batch_of(new)
        chance = max(noise.margin(before, after, self._risk, assumed), _LEAST)
        rise, fall = (
            # A guess at the drift is mostly noise itself, and the assumed margin covers some.
            chance + slowing if self._machine.measured else math.hypot(chance, slowing)
            for slowing in (max(drift.most, 0), max(-drift.least, 0))
        )
        return Shift(after.centre - before.centre, rise, fall)


def _assumed_for_sums(old: list[int], new: list[int]) -> float:
    return max(_ASSUMED_FOR_SUMS, math.log1p(_INTERRUPTION_NS / max(min(old + new), 1)))
