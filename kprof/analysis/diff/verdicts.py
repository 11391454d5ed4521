"""The verdict on one row of a comparison: "worse", "better", "same" or "unsure"."""

import math
import statistics
from fractions import Fraction
from typing import TypedDict

from kprof.analysis.columns import Unit
from kprof.analysis.diff.metrics import Metric
from kprof.analysis.diff.significance import Shift, SignificanceTest, trimmed_logs
from kprof.analysis.diff.values import RowValues
from kprof.analysis.pairing.call_tree import RowKey

_LEAF_SELF_SHARE = 0.9  # a row with this much of its time as self time is treated as childless


class Change(TypedDict):
    """One compared row. docs/guides/comparing.md explains each key."""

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


def typical_value(values: list[int], exact: bool) -> int:
    """Return one value for several runs: the median if `exact`, else a trimmed geometric mean."""
    if exact or min(values) == 0 or len(set(values)) == 1:
        return statistics.median_low(values)
    return round(math.exp(statistics.fmean(trimmed_logs(values))))


def compare_exact(key: RowKey, old: RowValues, new: RowValues, limit_percent: float) -> Change:
    """Compare a row by an exact metric.

    If its values vary between repeats, it has changed only if the old and new ones do not overlap.
    """
    before, after = old.values, new.values
    change = _new_change(key, typical_value(before, exact=True), typical_value(after, exact=True))
    widest_spread = max(max(values) - min(values) for values in (before, after))
    change["noise"] = widest_spread / change["old"] if change["old"] else None
    change["evidence"] = "repeats" if widest_spread else "exact"
    if min(after) > max(before):
        sign = 1
    elif max(after) < min(before):
        sign = -1
    else:
        sign = 0
    could_exceed_limit = _exceeds_limit(min(before), max(after), limit_percent)
    _set_verdict(change, sign, could_exceed_limit, limit_percent)
    return change


def compare_noisy(
    key: RowKey,
    old: RowValues,
    new: RowValues,
    limit_percent: float,
    metric: Metric,
    test: SignificanceTest,
) -> Change:
    """Compare a row by a metric that varies from run to run, such as a time."""
    change = _new_change(
        key, typical_value(old.values, exact=False), typical_value(new.values, exact=False)
    )
    rows = old.rows + new.rows
    median = fastest = None
    # Call durations include the children's time, so they only reflect self time in a leaf.
    is_leaf = all(row["self_ns"] >= _LEAF_SELF_SHARE * row["total_ns"] for row in rows)
    if metric.is_host_duration and (metric.name != "self" or is_leaf):
        median = test.median_call(old.rows, new.rows, summed=metric.name != "p50")
        fastest = test.fastest_call(old.rows, new.rows, summed=metric.name != "p50")
    repeated = min(len(old.values), len(new.values)) > 1
    if metric.unit is not Unit.TIME:
        shift = test.counts(old.values, new.values)
    elif metric.name == "device":
        shift = test.device_times(old.values, new.values, min(row["calls"] for row in rows))
    elif metric.name == "cpu":
        shift = test.sampled_times(old.values, new.values)
    elif metric.name == "p50" and median and repeated:
        shift = median
    else:
        shift = test.total_times(old.values, new.values, median)

    direction = _sign(change["new"] - change["old"])
    sign = direction if shift.sign == direction else 0
    log_limit = math.log1p(limit_percent / 100)
    change["noise"] = _noise(shift, direction)
    change["evidence"] = "repeats" if repeated else "assumed"
    _set_verdict(change, sign, shift.change + shift.max_fall > log_limit, limit_percent)
    if not sign and median and fastest and fastest.sign:
        _decide_by_calls(change, shift, median, fastest, log_limit, repeated)
    return change


def _decide_by_calls(
    change: Change, total: Shift, median: Shift, fastest: Shift, log_limit: float, repeated: bool
) -> None:
    """Revise the verdict on a row whose fastest call changed significantly, but not its total.

    A busy machine makes totals far noisier than single calls, so the calls can show a change that
    the total hides.
    """
    sign = fastest.sign
    # Take the size of the change from the calls too, or noise in the total could exceed the limit.
    size = min(median.change * sign, abs(fastest.change))
    if size <= max(log_limit, abs(fastest.change) / 2):
        return
    # The total must agree, unless repeats show that it is too noisy to rule out such a change.
    total_agrees = total.change * sign > log_limit
    total_margin = total.max_fall if sign > 0 else total.max_rise
    total_is_too_noisy = repeated and total.change * sign + total_margin > size
    if total_agrees or total_is_too_noisy:
        change["verdict"] = "worse" if sign > 0 else "better"
        change["past_limit"] = sign > 0
        change["noise"] = _noise(fastest, sign)
        change["evidence"] = "calls"
        change["change_by_calls"] = math.expm1(size * sign)


def _sign(number: float) -> int:
    return (number > 0) - (number < 0)


def _noise(shift: Shift, direction: int) -> float:
    """Return the largest change in `direction` that noise could explain, as a fraction."""
    return -math.expm1(-shift.max_fall) if direction < 0 else math.expm1(shift.max_rise)


def _set_verdict(change: Change, sign: int, could_exceed_limit: bool, limit_percent: float) -> None:
    """Set `verdict` and `past_limit`. `sign` is that of a significant change, or 0 for none."""
    change["past_limit"] = sign > 0 and _exceeds_limit(change["old"], change["new"], limit_percent)
    if sign:
        change["verdict"] = "worse" if sign > 0 else "better"
    else:
        change["verdict"] = "unsure" if could_exceed_limit else "same"


def _exceeds_limit(old: int, new: int, limit_percent: float) -> bool:
    # With fractions, a rise of exactly 10% cannot exceed a limit of 10 through rounding.
    return (new - old) * 100 > old * Fraction(str(limit_percent))


def _new_change(key: RowKey, old: int, new: int) -> Change:
    """Return a `Change` that has no verdict yet."""
    fraction: float | None = 0.0
    if old:
        fraction = (new - old) / old
    elif new:
        fraction = None  # a rise from zero
    return Change(
        name=key.name,
        kind=key.kind,
        space=key.space,
        old=old,
        new=new,
        change=fraction,
        change_by_calls=None,
        noise=None,
        evidence="",
        verdict="",
        past_limit=False,
    )
