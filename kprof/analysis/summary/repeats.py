"""The summary of a repeated run: one repeat's, with the main figures of each of them."""

from collections.abc import Mapping

from kprof.analysis.schema import Finding, Peak, RepeatFigures, RepeatRow, SummaryData, finding
from kprof.common.units import plural
from kprof.tracefile.directory.repeats import Series
from kprof.tracefile.header import typed


def figures_of(summary: SummaryData, number: int = 1) -> RepeatFigures:
    """Return what a comparison needs of one run."""
    return RepeatFigures(
        number=number,
        shown=False,
        complete=summary["complete"],
        exit_status=summary["meta"]["exit_status"],
        wall_ns=summary["wall_ns"],
        untracked_ns=summary["untracked_ns"],
        reference_ns=None,
        reference_min_ns=None,
        memory=[Peak(space=m["space"], peak_bytes=m["peak_bytes"]) for m in summary["memory"]],
        rows=[
            RepeatRow(
                name=row["name"],
                kind=row["kind"],
                space=row["space"],
                calls=row["calls"],
                threads=row["threads"],
                total_ns=row["total_ns"],
                self_ns=row["self_ns"],
                min_ns=row["min_ns"],
                p50_ns=row["p50_ns"],
                device_ns=row.get("device_ns"),
                device_calls=row.get("device_calls"),
            )
            for row in summary["rows"]
        ],
    )


def combine(
    series: Series, shown: SummaryData, figures: Mapping[int, RepeatFigures], problems: list[str]
) -> SummaryData:
    """Add each repeat's figures to the summary of the one that is shown."""
    for repeat in series.repeats:
        if one := figures.get(repeat.number):
            one["shown"] = repeat is series.shown
            one["exit_status"] = repeat.exit_status
            one["reference_ns"] = typed(repeat.reference, "mean_ns", int)
            one["reference_min_ns"] = typed(repeat.reference, "min_ns", int)
            shown["repeats"].append(one)
    repeats = shown["repeats"]
    failed = next((one for one in repeats if one["exit_status"]), None)
    ended = sum(one["exit_status"] == 0 for one in repeats)
    found = [
        finding("damaged", "error", "", f"{problem}.", problem=problem) for problem in problems
    ]
    if failed or ended < series.planned:
        why = "The rest were interrupted, are still to run, or were removed."
        if failed and (status := failed["exit_status"]):
            how = f"exit status {status}" if status > 0 else f"signal {-status}"
            why = f"Repeat {failed['number']} ended with {how}, which stopped the series."
            shown["meta"]["exit_status"] = status
        message = f"Only {ended:,} of {plural(series.planned, 'repeat')} finished. {why}"
        found.append(
            finding("cut-short", "error", "", message, planned=series.planned, ended=ended)
        )
    for one in repeats:
        if not (one["complete"] or one["shown"]) and one["exit_status"] == 0:
            name = f"repeat-{one['number']}"
            message = f"Repeat {one['number']} is incomplete. The report of {name} says why."
            found.append(finding("damaged", "error", "", message, problem=f"{name} is incomplete"))
    shown["complete"] &= not found
    shown["findings"] = found + shown["findings"] + _unequal(repeats)
    return shown


def sound(repeats: list[RepeatFigures]) -> list[RepeatFigures]:
    """Return the repeats that ran to their end and lost nothing."""
    return [one for one in repeats if one["complete"] and one["exit_status"] == 0]


def _unequal(repeats: list[RepeatFigures]) -> list[Finding]:
    counts = [
        {(r["name"], r["kind"], r["space"]): r["calls"] for r in one["rows"]}
        for one in sound(repeats)
    ]
    for key in dict.fromkeys(key for each in counts for key in each if key[1] != "compile"):
        calls = [each.get(key, 0) for each in counts]
        if min(calls) != max(calls):
            message = (
                f'The repeats did different work: "{key[0]}" had {min(calls):,} to {max(calls):,} '
                "calls, which widens the spread. Seed random numbers, and let no repeat read what "
                "an earlier one wrote. Only the first gets piped input: redirect from a file."
            )
            return [finding("unequal-repeats", "info", key[0], message, calls=calls)]
    return []
