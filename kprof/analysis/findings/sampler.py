"""Findings about the line sampler: what it missed, and how to get it."""

import re
from collections.abc import Iterator, Mapping, Sequence

from kprof.analysis.schema import Finding, SummaryData, finding
from kprof.common.units import duration
from kprof.tracefile import layout as fmt

# Code without line tables is worth a finding once it has this much of the lines' CPU time.
_MIN_SHARE_WITHOUT_LINES = 0.05
_MIN_SAMPLES_WITHOUT_LINES = 10


def advise(summary: SummaryData, metadata: Sequence[Mapping[str, str]]) -> list[Finding]:
    """Return the findings about the sampler. `metadata` has the metadata of each process."""
    return [
        *_problems(metadata),
        *_lockstep(metadata),
        *_rate_out_of_reach(metadata),
        *_code_without_lines(summary),
    ]


def _problems(metadata: Sequence[Mapping[str, str]]) -> Iterator[Finding]:
    causes = {items[fmt.SAMPLER_PROBLEM] for items in metadata if fmt.SAMPLER_PROBLEM in items}
    for cause in sorted(causes):
        message = (
            f"Samples of lines are missing, because {cause}. The times of spans are not affected. "
            "To sample Python functions in another way, run with --no-lines --sample."
        )
        yield finding("not-sampled", "warning", "", message, cause=cause)


def _lockstep(metadata: Sequence[Mapping[str, str]]) -> Iterator[Finding]:
    if any(fmt.SAMPLER_LOCKSTEP in items for items in metadata):
        message = (
            "A loop ran in step with the sampler's timer, so some of its lines got too many "
            "samples and others too few. Run with --rate 997, which uses another timer."
        )
        yield finding("sampler-lockstep", "warning", "", message)


def _rate_out_of_reach(metadata: Sequence[Mapping[str, str]]) -> Iterator[Finding]:
    texts = (items.get(fmt.SAMPLER_RATE, "") for items in metadata)
    matches = (re.fullmatch("([0-9]{1,9}) ([0-9]{1,9})", text) for text in texts)
    if rates := [(int(match[1]), int(match[2])) for match in matches if match]:
        reached, wanted = min(rates)
        message = (
            f"The sampler ran at {reached:,} Hz, not the {wanted:,} Hz asked for. Higher rates "
            "need perf events, which this system did not allow. The times are still right, but "
            "rest on fewer samples. Run for longer, or set kernel.perf_event_paranoid to 2 or less."
        )
        yield finding("sampler-rate", "info", "", message, reached_hz=reached, wanted_hz=wanted)


def _code_without_lines(summary: SummaryData) -> Iterator[Finding]:
    sampling = summary["sampling"]
    functions = [
        function
        for function in summary["functions"]
        if function["compiled"] and not function["has_lines"] and function["self_ns"]
    ]
    if not sampling or sum(each["samples"] for each in functions) < _MIN_SAMPLES_WITHOUT_LINES:
        return
    cpu_ns = sum(function["self_ns"] for function in functions)
    if cpu_ns < _MIN_SHARE_WITHOUT_LINES * sampling["lines_ns"]:
        return
    names = [function["name"] for function in functions]
    which = f'"{names[0]}"' + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
    message = (
        f"{duration(cpu_ns)} of CPU time is in compiled code that has no line numbers "
        f"({which}). numba loaded it from its cache, or compiled it before the recording began. To "
        "get its lines, start the program with `kprof run --recompile`. In a notebook, define it "
        "again under %%kprof."
    )
    yield finding("no-line-tables", "info", names[0], message, functions=names, cpu_ns=cpu_ns)
