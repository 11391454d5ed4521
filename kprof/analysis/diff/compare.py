"""Comparing two runs, or two sets of repeats, row by row. This is the core of `kprof diff`."""

import fnmatch
from collections.abc import Sequence
from typing import TypedDict

from kprof.analysis.columns import Unit
from kprof.analysis.diff import warnings
from kprof.analysis.diff.inputs import DiffInput
from kprof.analysis.diff.metrics import Metric, all_metrics
from kprof.analysis.diff.significance import SignificanceTest, estimate_drift
from kprof.analysis.diff.values import RowValues, collect_values
from kprof.analysis.diff.verdicts import Change, compare_exact, compare_noisy, typical_value
from kprof.analysis.filter.result import most_similar_name
from kprof.analysis.names.shorten import resolve_name, short_names
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import Finding, Narrowing, severity_order
from kprof.tracefile.errors import TraceError

SCHEMA = 1  # the version of the JSON format
DEFAULT_LIMIT_PERCENT = 10.0  # the threshold for verdicts when there is no --fail-above
# A row is too small to matter if it is under this share of the run, or under this time.
_SMALL_SHARE = 0.01
_SMALL_NS = 100_000
_VERDICT_ORDER = ("worse", "unsure", "better", "same", "small")


class UnmatchedRow(TypedDict):
    """A row that only one of the two inputs has."""

    name: str
    kind: str
    space: str
    value: int | None


class InputInfo(TypedDict):
    """What identifies one of the two inputs."""

    path: str
    runs: int
    command: list[str]


class Comparison(TypedDict):
    """The result of `kprof diff`, and its JSON. docs/guides/comparing.md explains each key."""

    schema: int
    verdict: str
    metric: str
    fail_above: float | None
    only: list[str]
    narrowing: Narrowing | None
    old: InputInfo
    new: InputInfo
    rows: list[Change]
    added: list[UnmatchedRow]
    removed: list[UnmatchedRow]
    findings: list[Finding]


def compare(
    old: DiffInput,
    new: DiffInput,
    metric_name: str,
    fail_above: float | None = None,
    only: Sequence[str] = (),
) -> Comparison:
    """Compare the rows of two inputs by one metric.

    `fail_above` is the threshold in percent. `only` has names or glob patterns that select rows.
    Raise `TraceError` if an input has no value of the metric, or a pattern matches nothing.
    """
    metric = all_metrics()[metric_name]
    before, after = _selected_values(old, new, metric, only)
    pairs = {key: (before[key], after[key]) for key in before if key in after}
    comparable = [key for key in pairs if before[key].values and after[key].values]
    small: set[RowKey] = set()
    if not only and not metric.exact:
        small = _small_rows(comparable, old, metric) & _small_rows(comparable, new, metric)
    machine = estimate_drift(old.runs, new.runs)
    test = SignificanceTest(machine, len(comparable) - len(small))
    limit_percent = DEFAULT_LIMIT_PERCENT if fail_above is None else fail_above

    changes = []
    for key in comparable:
        if metric.exact:
            change = compare_exact(key, before[key], after[key], limit_percent)
        else:
            change = compare_noisy(key, before[key], after[key], limit_percent, metric, test)
        if key in small:
            change["verdict"] = "small"
            change["past_limit"] = False
        changes.append(change)
    changes.sort(key=_worst_first)

    findings = [
        *warnings.about_inputs(old, new, metric, machine),
        *warnings.about_rows(pairs, metric),
    ]
    findings.sort(key=severity_order)
    return Comparison(
        schema=SCHEMA,
        verdict=_overall_verdict(changes, findings),
        metric=metric.name,
        fail_above=fail_above,
        only=list(only),
        narrowing=new.narrowing,
        old=InputInfo(path=old.path, runs=len(old.runs), command=old.command),
        new=InputInfo(path=new.path, runs=len(new.runs), command=new.command),
        rows=changes,
        added=_unmatched_rows(after, before, metric),
        removed=_unmatched_rows(before, after, metric),
        findings=findings,
    )


def _selected_values(
    old: DiffInput, new: DiffInput, metric: Metric, only: Sequence[str]
) -> tuple[dict[RowKey, RowValues], dict[RowKey, RowValues]]:
    """Return the old and the new values of the rows that `only` selects, or of all rows."""
    before, after = collect_values(old, metric), collect_values(new, metric)
    names = {key.name for key in (*before, *after)}
    if only and names:
        names = _matching_names(names, only, metric)
    _require_metric(old, before, metric)
    _require_metric(new, after, metric)
    before = {key: row for key, row in before.items() if key.name in names}
    after = {key: row for key, row in after.items() if key.name in names}
    if not any(row.values for row in (*before.values(), *after.values())):
        raise TraceError(f"no row that --only matches has {metric.phrase}; choose others")
    return before, after


def _matching_names(names: set[str], patterns: Sequence[str], metric: Metric) -> set[str]:
    """Return the `names` that any pattern matches, in their full or their shortened form."""
    short = short_names(names)
    selected: set[str] = set()
    for pattern in patterns:
        # A pattern is also tried as a literal name, since one like a[i] has glob characters.
        matches = set(resolve_name(pattern, names))
        for name in names:
            if any(fnmatch.fnmatchcase(form, pattern) for form in (name, short.get(name, name))):
                matches.add(name)
        if not matches:
            noun = "row" if metric.column else "memory space"
            closest = most_similar_name(pattern, {short.get(name, name) for name in names})
            raise TraceError(f'--only "{pattern}" matches no {noun}; did you mean "{closest}"?')
        selected |= matches
    return selected


def _require_metric(diff_input: DiffInput, rows: dict[RowKey, RowValues], metric: Metric) -> None:
    """Raise `TraceError`, with the cause and a fix, if none of an input's `rows` has a value."""
    if any(row.values for row in rows.values()):
        return
    fix = metric.hint or "see what it holds with `kprof report`"
    if metric.column is None:
        problem = "no peak"
    elif not rows:
        problem = "no rows"
    elif metric.column.key in diff_input.missing_columns:
        problem = f'no {metric.phrase}, since its rows lack the key "{metric.column.key}"'
        fix = "if an older kprof saved it, record and save it again with this version"
    else:
        problem = f"no row with {metric.phrase}"
    raise TraceError(f"{diff_input.path} has {problem}; {fix}")


def _small_rows(keys: list[RowKey], diff_input: DiffInput, metric: Metric) -> set[RowKey]:
    """Return those of `keys` whose rows are too small to matter in one input."""

    def sizes_by(name: str) -> dict[RowKey, int]:
        rows = collect_values(diff_input, all_metrics()[name])
        return {
            key: typical_value(row.values, exact=False) for key, row in rows.items() if row.values
        }

    def sum_of(sizes: dict[RowKey, int]) -> int:
        # Loops and sections overlap the other rows, so their time would be counted twice.
        return sum(size for key, size in sizes.items() if key.kind not in ("loop", "section"))

    sizes = sizes_by("total" if metric.name == "p50" else metric.name)
    if metric.is_host_duration:
        run_size = sum_of(sizes_by("self"))
    elif metric.name == "device":
        run_size = sum_of(sizes)
    else:  # a row's value may include its children's, so the values cannot be added up
        run_size = max(sizes.values())
    threshold = run_size * _SMALL_SHARE
    if metric.unit is Unit.TIME:
        threshold = max(threshold, _SMALL_NS)
    return {key for key in keys if sizes[key] < threshold}


def _worst_first(change: Change) -> tuple[bool, int, int]:
    """Sort the rows past the threshold first, and then by verdict and by size of change."""
    size = abs(change["new"] - change["old"])
    return not change["past_limit"], _VERDICT_ORDER.index(change["verdict"]), -size


def _unmatched_rows(
    rows: dict[RowKey, RowValues], other_rows: dict[RowKey, RowValues], metric: Metric
) -> list[UnmatchedRow]:
    """Return the `rows` that are not in `other_rows`, largest first."""
    unmatched = [
        UnmatchedRow(
            name=key.name,
            kind=key.kind,
            space=key.space,
            value=typical_value(row.values, metric.exact) if row.values else None,
        )
        for key, row in rows.items()
        if key not in other_rows
    ]
    return sorted(unmatched, key=lambda row: -(row["value"] or 0))


def _overall_verdict(changes: list[Change], findings: list[Finding]) -> str:
    if not changes or any(finding["severity"] == "error" for finding in findings):
        return "invalid"
    if any(change["past_limit"] for change in changes):
        return "regressed"
    verdicts = {change["verdict"] for change in changes}
    return "unsure" if "unsure" in verdicts or verdicts == {"small"} else "passed"
