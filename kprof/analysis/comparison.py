"""Comparing two runs, or two batches of repeats, row by row."""

import fnmatch
from collections.abc import Sequence
from typing import TypedDict

from kprof.analysis import caveats
from kprof.analysis.changes import Change, centre, judge_counts, judge_times
from kprof.analysis.evidence import Judge, machine_of
from kprof.analysis.metrics import EXACT, METRICS, Figures, gather
from kprof.analysis.names import meant, short_names
from kprof.analysis.part import nearest
from kprof.analysis.schema import Finding, Narrowing, gravest_first
from kprof.analysis.sides import Side
from kprof.analysis.tree import RowKey
from kprof.tracefile.errors import TraceError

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
    old: Side, new: Side, metric: str, fail_above: float | None = None, only: Sequence[str] = ()
) -> Comparison:
    before, after = _chosen(old, new, metric, only)
    pairs = {key: (before[key], after[key]) for key in before if key in after}
    known = {key: pair for key, pair in pairs.items() if all(side.values for side in pair)}
    small = set() if only or metric in EXACT else _small(known, old, new, metric)
    machine = machine_of(old.runs, new.runs)
    judge = Judge(machine, len(known) - len(small))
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

    findings = [*caveats.of_sides(old, new, metric, machine), *caveats.of_rows(pairs, metric)]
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


def _chosen(old: Side, new: Side, metric: str, only: Sequence[str]) -> list[dict[RowKey, Figures]]:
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


def _small(known: caveats.Pairs, old: Side, new: Side, metric: str) -> set[RowKey]:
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
