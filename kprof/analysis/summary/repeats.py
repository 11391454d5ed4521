"""The summary of a run that was repeated with `kprof run --repeat`.

It is the full summary of one repeat (the "shown" one, which has the median wall time), plus a
short `RepeatSummary` of every repeat, from which `kprof diff` measures the run-to-run spread.
"""

from collections.abc import Iterator, Mapping
from typing import cast

from kprof.analysis.columns import repeat_columns
from kprof.analysis.schema import Finding, Peak, RepeatRow, RepeatSummary, SummaryData, finding
from kprof.common.units import plural
from kprof.tracefile.directory.repeats import Series
from kprof.tracefile.header import get_typed


def repeat_summary(summary: SummaryData, number: int = 1) -> RepeatSummary:
    """Return the short summary of repeat `number`, given its full summary."""
    columns = repeat_columns()
    return RepeatSummary(
        number=number,
        shown=False,
        complete=summary["complete"],
        exit_status=summary["meta"]["exit_status"],
        wall_ns=summary["wall_ns"],
        untracked_ns=summary["untracked_ns"],
        reference_ns=None,
        reference_min_ns=None,
        memory=[
            Peak(space=memory["space"], peak_bytes=memory["peak_bytes"])
            for memory in summary["memory"]
        ],
        rows=[
            cast(RepeatRow, {column.key: column.value(row) for column in columns})
            for row in summary["rows"]
        ],
    )


def add_repeats(
    series: Series,
    summary: SummaryData,
    repeat_summaries: Mapping[int, RepeatSummary],
    problems: list[str],
) -> SummaryData:
    """Add the repeats, and the findings about them, to the shown repeat's `summary`. Return it.

    `repeat_summaries` has the repeats that could be read, by number. `problems` has the error
    message of each that could not.
    """
    repeats = summary["repeats"]
    for repeat in series.repeats:
        if entry := repeat_summaries.get(repeat.number):
            entry["shown"] = repeat is series.shown
            entry["exit_status"] = repeat.exit_status
            entry["reference_ns"] = get_typed(repeat.reference, "mean_ns", int)
            entry["reference_min_ns"] = get_typed(repeat.reference, "min_ns", int)
            repeats.append(entry)
    failed = next((repeat for repeat in repeats if repeat["exit_status"]), None)
    if failed:
        summary["meta"]["exit_status"] = failed["exit_status"]
    errors = [
        *(finding("damaged", "error", "", f"{problem}.", problem=problem) for problem in problems),
        *_cut_short_findings(repeats, failed, series.planned),
        *_incomplete_repeat_findings(repeats),
    ]
    if errors:
        summary["complete"] = False
    summary["findings"] = [*errors, *summary["findings"], *_unequal_calls_findings(repeats)]
    return summary


def successful_repeats(repeats: list[RepeatSummary]) -> list[RepeatSummary]:
    """Return the repeats that exited with status 0 and whose traces are complete."""
    return [repeat for repeat in repeats if repeat["complete"] and repeat["exit_status"] == 0]


def _cut_short_findings(
    repeats: list[RepeatSummary], failed: RepeatSummary | None, planned: int
) -> Iterator[Finding]:
    """Yield a finding if a repeat failed, or if fewer than `planned` finished."""
    finished = sum(repeat["exit_status"] == 0 for repeat in repeats)
    if failed:
        status = failed["exit_status"] or 0
        ending = f"exit status {status}" if status > 0 else f"signal {-status}"
        reason = f"Repeat {failed['number']} ended with {ending}, which stopped the series."
    elif finished < planned:
        reason = "The rest were interrupted, are still to run, or were removed."
    else:
        return
    message = f"Only {finished:,} of {plural(planned, 'repeat')} finished. {reason}"
    yield finding("cut-short", "error", "", message, planned=planned, ended=finished)


def _incomplete_repeat_findings(repeats: list[RepeatSummary]) -> Iterator[Finding]:
    """Yield a finding for each repeat that lost data. The shown one has its own findings."""
    for repeat in repeats:
        if not (repeat["complete"] or repeat["shown"]) and repeat["exit_status"] == 0:
            folder = f"repeat-{repeat['number']}"
            message = f"Repeat {repeat['number']} is incomplete. The report of {folder} says why."
            yield finding("damaged", "error", "", message, problem=f"{folder} is incomplete")


def _unequal_calls_findings(repeats: list[RepeatSummary]) -> Iterator[Finding]:
    """Yield a finding for the first row whose number of calls differs between repeats."""
    calls_by_repeat = [
        {
            (row["name"], row["kind"], row["space"]): row["calls"]
            for row in repeat["rows"]
            if row["kind"] != "compile"
        }
        for repeat in successful_repeats(repeats)
    ]
    for key in dict.fromkeys(key for row_calls in calls_by_repeat for key in row_calls):
        name, _, _ = key
        calls = [row_calls.get(key, 0) for row_calls in calls_by_repeat]
        if min(calls) != max(calls):
            message = (
                f'The repeats did different work: "{name}" had {min(calls):,} to {max(calls):,} '
                "calls, which widens the spread. Seed random numbers, and do not let a repeat read "
                "what an earlier one wrote. Only the first repeat gets piped input, so redirect "
                "input from a file."
            )
            yield finding("unequal-repeats", "info", name, message, calls=calls)
            return
