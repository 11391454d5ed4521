"""The verdict on one row of a comparison.

Comparing two runs, or two batches of repeats, row by row.
"""

import fnmatch
import math
import statistics
from collections.abc import Sequence
from fractions import Fraction
from typing import TypedDict

from kprof.analysis.diff import significance as noise
from kprof.analysis.diff import warnings
from kprof.analysis.diff.inputs import DiffInput
from kprof.analysis.diff.metrics import EXACT, METRICS, Figures, gather
from kprof.analysis.diff.significance import Shift, SignificanceTest, machine_of
from kprof.analysis.filter.result import nearest
from kprof.analysis.names.shorten import meant, short_names
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import Finding, Narrowing, gravest_first
from kprof.tracefile.errors import TraceError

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
    key: RowKey, old: Figures, new: Figures, limit: float, metric: str, judge: SignificanceTest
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


SCHEMA = 1
DEFAULT_LIMIT = 10.0  # percent: what "same" rules out, when no threshold is given
_SMALL_SHARE, _SMALL_NS = 0.01, 100_000
_ORDER = ("worse", "unsure", "better", "same", "small")
_HOW_TO_GET = {"device": "only GPU work has one", "peak": "record with `kprof run --memory`"}


class Lone(TypedDict):
    name: str
    kind: str
    space: str
    value: int | None


class Source(TypedDict):
    path: str
    runs: int
    command: list[str]


class Comparison(TypedDict):
    schema: int
    verdict: str
    metric: str
    fail_above: float | None
    only: list[str]
    narrowing: Narrowing | None
    old: Source
    new: Source
    rows: list[Change]
    added: list[Lone]
    removed: list[Lone]
    findings: list[Finding]


def compare(
    old: DiffInput,
    new: DiffInput,
    metric: str,
    fail_above: float | None = None,
    only: Sequence[str] = (),
) -> Comparison:
    before, after = _chosen(old, new, metric, only)
    pairs = {key: (before[key], after[key]) for key in before if key in after}
    known = {key: pair for key, pair in pairs.items() if all(side.values for side in pair)}
    small = set() if only or metric in EXACT else _small(known, old, new, metric)
    machine = machine_of(old.runs, new.runs)
    judge = SignificanceTest(machine, len(known) - len(small))
    limit = DEFAULT_LIMIT if fail_above is None else fail_above
    rows = [
        judge_counts(key, *pair, limit)
        if metric in EXACT
        else judge_times(key, *pair, limit, metric, judge)
        for key, pair in known.items()
    ]
    for row, key in zip(rows, known, strict=True):
        if key in small:
            row["verdict"], row["past_limit"] = "small", False
    rows.sort(
        key=lambda r: (not r["past_limit"], _ORDER.index(r["verdict"]), -abs(r["new"] - r["old"]))
    )

    findings = [*warnings.of_sides(old, new, metric, machine), *warnings.of_rows(pairs, metric)]
    findings.sort(key=gravest_first)
    return Comparison(
        schema=SCHEMA,
        verdict=_verdict(rows, findings),
        metric=metric,
        fail_above=fail_above,
        only=list(only),
        narrowing=new.narrowing,
        old=Source(path=old.path, runs=len(old.runs), command=old.command),
        new=Source(path=new.path, runs=len(new.runs), command=new.command),
        rows=rows,
        added=_lone(after, before, metric),
        removed=_lone(before, after, metric),
        findings=findings,
    )


def _chosen(
    old: DiffInput, new: DiffInput, metric: str, only: Sequence[str]
) -> list[dict[RowKey, Figures]]:
    sides = [gather(side, metric) for side in (old, new)]
    names = {key.name for side in sides for key in side}

    short = short_names(names) if only else {}
    exactly = {pattern: meant(pattern, names) for pattern in only}  # also one like a[i]

    def matches(name: str, pattern: str) -> bool:
        forms = (name, short.get(name, name))
        return name in exactly[pattern] or any(fnmatch.fnmatchcase(f, pattern) for f in forms)

    for pattern in only if names else ():
        if not any(matches(name, pattern) for name in names):
            what = "memory space" if metric == "peak" else "row"
            hint = nearest(pattern, {short.get(name, name) for name in names})
            raise TraceError(f'--only "{pattern}" matches no {what}; did you mean "{hint}"?')
    for side, rows in zip((old, new), sides, strict=True):
        if not any(figures.values for figures in rows.values()):
            fix = _HOW_TO_GET.get(metric, "see what it holds with `kprof report`")
            lacks = f"no row with {METRICS[metric]}" if rows else "no rows"
            raise TraceError(f"{side.path} has {'no peak' if metric == 'peak' else lacks}; {fix}")
    if only:
        sides = [
            {key: row for key, row in side.items() if any(matches(key.name, p) for p in only)}
            for side in sides
        ]
        if not any(figures.values for side in sides for figures in side.values()):
            raise TraceError(f"no row that --only matches has {METRICS[metric]}; choose others")
    return sides


def _small(known: warnings.Pairs, old: DiffInput, new: DiffInput, metric: str) -> set[RowKey]:
    """Return the rows that are too small to matter, on both sides."""
    small, weight = set(known), "total" if metric == "p50" else metric
    for side in (old, new):
        parts = gather(side, "device" if metric == "device" else "self")
        whole_ns = sum(
            centre(figures.values, weight)
            for key, figures in parts.items()
            if figures.values and key.kind not in ("loop", "section")  # which overlap the rest
        )
        least_ns, weights = max(whole_ns * _SMALL_SHARE, _SMALL_NS), gather(side, weight)
        small = {key for key in small if centre(weights[key].values, weight) < least_ns}
    return small


def _lone(side: dict[RowKey, Figures], other: dict[RowKey, Figures], metric: str) -> list[Lone]:
    rows = [
        Lone(name=name, kind=kind, space=space, value=centre(values, metric) if values else None)
        for (name, kind, space), (values, _) in side.items()
        if (name, kind, space) not in other
    ]
    return sorted(rows, key=lambda row: -(row["value"] or 0))


def _verdict(rows: list[Change], findings: list[Finding]) -> str:
    verdicts = {row["verdict"] for row in rows}
    if not rows or any(found["severity"] == "error" for found in findings):
        return "invalid"
    if any(row["past_limit"] for row in rows):
        return "regressed"
    return "unsure" if "unsure" in verdicts or verdicts == {"small"} else "passed"
