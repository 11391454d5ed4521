"""The verdict on one row of a comparison."""

import math
import statistics
from fractions import Fraction
from typing import TypedDict

from kprof.analysis import noise
from kprof.analysis.evidence import Judge, Shift
from kprof.analysis.metrics import EXACT, Figures
from kprof.analysis.tree import RowKey

_MOSTLY = 0.9


class Change(TypedDict):
    name: str
    kind: str
    space: str
    old: int
    new: int
    change: float | None
    change_by_calls: float | None
    noise: float | None
    evidence: str
    verdict: str
    past_limit: bool


def centre(values: list[int], metric: str) -> int:
    """Return the figure that stands for a side's runs."""
    if metric in EXACT or min(values) == 0 or len(set(values)) == 1:
        return statistics.median_low(values)
    return round(math.exp(noise.batch_of(values).centre))


def judge_counts(key: RowKey, old: Figures, new: Figures, limit: float) -> Change:
    """Counts and bytes are exact. Where they vary between repeats, the sides must not overlap."""
    before, after = old.values, new.values
    row = _change(key, centre(before, "calls"), centre(after, "calls"))
    widest = max(max(values) - min(values) for values in (before, after))
    row["noise"] = widest / row["old"] if row["old"] else None
    row["evidence"] = "repeats" if widest else "exact"
    sign = (min(after) > max(before)) - (max(after) < min(before))
    return _conclude(row, sign, _is_past(min(before), max(after), limit), limit)


def judge_times(
    key: RowKey, old: Figures, new: Figures, limit: float, metric: str, judge: Judge
) -> Change:
    row = _change(key, centre(old.values, metric), centre(new.values, metric))
    rows, median, fastest = old.rows + new.rows, None, None
    # The calls' times say nothing of a row's own time if much of them is its children's.
    is_leaf = all(one["self_ns"] >= _MOSTLY * one["total_ns"] for one in rows)
    if metric in ("total", "p50") or (metric == "self" and is_leaf):
        median = judge.median(old.rows, new.rows, summed=metric != "p50")
        fastest = judge.fastest(old.rows, new.rows, summed=metric != "p50")
    repeated = min(len(old.values), len(new.values)) > 1
    if metric == "device":
        shift = judge.device(old.values, new.values, min(one["calls"] for one in rows))
    elif metric == "p50" and median and repeated:
        shift = median
    else:
        shift = judge.sums(old.values, new.values, median)

    direction, bound = _sign(row["new"] - row["old"]), math.log1p(limit / 100)
    sign = direction * (shift.sign == direction)
    row["noise"], row["evidence"] = _noise(shift, direction), "repeats" if repeated else "assumed"
    _conclude(row, sign, shift.change + shift.fall > bound, limit)
    if sign or not (median and fastest and fastest.sign):
        return row

    # The calls must bear out the size too, or noise in the total could carry it over the limit.
    sign, size = fastest.sign, min(median.change * fastest.sign, abs(fastest.change))
    # A sum that went the other way overrules them, unless it was measured to be that noisy.
    is_swamped = repeated and shift.change * sign + (shift.fall if sign > 0 else shift.rise) > size
    if size > max(bound, abs(fastest.change) / 2) and (shift.change * sign > bound or is_swamped):
        row["verdict"], row["past_limit"] = "worse" if sign > 0 else "better", sign > 0
        row["noise"], row["evidence"] = _noise(fastest, sign), "calls"
        row["change_by_calls"] = math.expm1(size * sign)
    return row


def _sign(number: float) -> int:
    return (number > 0) - (number < 0)


def _noise(shift: Shift, direction: int) -> float:
    """Return the largest change in that direction which noise could explain."""
    return -math.expm1(-shift.fall) if direction < 0 else math.expm1(shift.rise)


def _conclude(row: Change, sign: int, could_be_past: bool, limit: float) -> Change:
    row["past_limit"] = sign > 0 and _is_past(row["old"], row["new"], limit)
    if sign:
        row["verdict"] = "worse" if sign > 0 else "better"
    else:
        row["verdict"] = "unsure" if could_be_past else "same"
    return row


def _is_past(old: int, new: int, percent: float) -> bool:
    return (new - old) * 100 > old * Fraction(str(percent))  # exactly 10% is not past 10


def _change(key: RowKey, old: int, new: int) -> Change:
    return Change(
        name=key.name,
        kind=key.kind,
        space=key.space,
        old=old,
        new=new,
        change=(new - old) / old if old else None if new else 0.0,
        change_by_calls=None,
        noise=None,
        evidence="",
        verdict="",
        past_limit=False,
    )
