"""Findings about memory: allocation churn, leaks, and the overhead of recording arrays.

docs/guides/memory.md lists the thresholds.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.analysis.findings.savings import processes_wall_ns, row_wall_ns
from kprof.analysis.schema import Finding, Memory, SummaryData, finding
from kprof.common.units import duration, percent, plural, size
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import get_typed

_MS = 10**6
_SECOND = 10**9
_MB = 10**6

_MAX_LEAKS = 3
_MAX_SITES = 3  # named in one finding

# A space has churn if it passes all four of these.
_MIN_CHURN_ALLOCATIONS = 100
_MIN_CHURN_BYTES = 100 * _MB
_MIN_CHURN_TIMES_PEAK = 10
_MIN_CHURN_BYTES_PER_SECOND = 10 * _MB
# The most that an allocation is taken to cost, with its page faults and one pass over its bytes.
_MAX_NS_PER_BYTE = 1
_MAX_HOST_ALLOCATION_NS = 1000
_MAX_DEVICE_ALLOCATION_NS = _MS

# Memory that grew for a time T is no leak if it stopped growing T / 4 or more before the end (it
# was set-up), or started more than 30 T after the beginning (it is the output of a last stage).
_SET_UP_RATIO = 4
_LAST_STAGE_RATIO = 30
_IMPORTS_NS = 2 * _SECOND  # allowed for start-up, before the beginning of the real work

_MIN_OVERHEAD_NS = 10 * _MS
_MIN_OVERHEAD_SHARE = 0.05


class Leak(NamedTuple):
    """Memory from one allocation site that kept growing and was never freed."""

    site: tuple[str, str, str]  # the memory space, the blocks' name, and the allocating span's name
    bytes: int
    blocks: int
    growing_ns: int  # from the first of these allocations to the last


def advise(
    summary: SummaryData, results: Sequence[ProcessResult], source_of: Callable[[str], str]
) -> list[Finding]:
    """Return all the findings about memory. `source_of` gives a file's saved text, if any."""
    churn = [_churn(memory, summary, source_of) for memory in summary["memory"]]
    leaks = _find_leaks(summary, results)[:_MAX_LEAKS]
    leak_findings = [_leak_finding(leak, summary) for leak in leaks]
    return [*filter(None, churn), *leak_findings, *_high_overhead(summary, results)]


def overhead_ns(results: Sequence[ProcessResult]) -> int:
    """Estimate the time that recording NumPy's and numba's arrays added, over all processes."""
    total_ns = 0
    for result in results:
        costs = get_typed(result.process.header.meta, "span_ns", dict) or {}
        cost_ns = get_typed(costs, "array", int) or 0
        total_ns += result.array_allocations * min(max(cost_ns, 0), _SECOND)  # it may be corrupt
    return total_ns


def _high_overhead(summary: SummaryData, results: Sequence[ProcessResult]) -> Iterator[Finding]:
    """Yield a finding if recording arrays took a noticeable share of the run."""
    cost_ns = overhead_ns(results)
    rows = (row for row in summary["rows"] if row["kind"] not in ("compile", "loop", "section"))
    run_ns = sum(row["self_ns"] for row in rows) + summary["untracked_ns"]
    if cost_ns < _MIN_OVERHEAD_NS or cost_ns < _MIN_OVERHEAD_SHARE * run_ns:
        return
    count = sum(result.array_allocations for result in results)
    message = (
        f"Recording {count:,} arrays added about {duration(cost_ns)}, so code that creates many "
        "small arrays looks slower than it is. The sizes are exact. For accurate times, run again "
        "without --memory."
    )
    by_process = {index: result.array_allocations for index, result in enumerate(results)}
    saving_ns = processes_wall_ns(summary, by_process, cost_ns)
    yield finding(
        "high-overhead",
        "warning",
        "",
        message,
        saving_ns=saving_ns,
        overhead_ns=cost_ns,
        allocations=count,
    )


def _churn(memory: Memory, summary: SummaryData, source_of: Callable[[str], str]) -> Finding | None:
    """Return a finding if a memory space allocated and freed far more than it ever held."""
    allocated = memory["allocated_bytes"]
    peak = memory["peak_bytes"]
    count = memory["allocations"]
    running_ns = summary["wall_ns"] - summary["paused_ns"] - summary["unrecorded_ns"]
    live = peak * memory["processes"] if memory["live_bytes"] is None else memory["live_bytes"]
    min_freed = max(
        _MIN_CHURN_BYTES,
        # The peak is that of one process, whereas the bytes freed are summed over all of them.
        _MIN_CHURN_TIMES_PEAK * peak * memory["processes"],
        _MIN_CHURN_BYTES_PER_SECOND * running_ns // _SECOND,
    )
    if allocated - live < min_freed or count < _MIN_CHURN_ALLOCATIONS:
        return None
    # This imports the parser of source, which most reports do not need.
    from kprof.analysis.findings.reusing_arrays import churn_advice

    largest = memory["sites"][0]
    file, line = _locate(largest["name"], largest["region"], summary)
    sources = (
        f"{_describe_site(site['name'], site['region'])} ({percent(site['bytes'] / allocated)})"
        for site in memory["sites"][:_MAX_SITES]
        if site["bytes"] * 10 >= largest["bytes"]  # at least a tenth of the largest
    )
    message = (
        f"{memory['space']} memory peaked at {size(peak)}, but a total of {size(allocated)} was "
        f"allocated, in {count:,} allocations. Most came from {'; '.join(sources)}. "
        f"{_describe_self_time(largest['region'], summary)}"
        f"{churn_advice(summary, memory['space'], file, line, source_of)}"
    )
    data: dict[str, Any] = {
        "space": memory["space"],
        "allocated_bytes": allocated,
        "peak_bytes": peak,
        "allocations": count,
        "site": largest["name"],
    }
    name = largest["region"] or largest["name"]
    saving_ns = _churn_saving_ns(memory, summary)
    return finding(
        "allocation-churn",
        "warning",
        name,
        message,
        file=file,
        line=line,
        saving_ns=saving_ns,
        **data,
    )


def _churn_saving_ns(memory: Memory, summary: SummaryData) -> int:
    """Return an upper bound on the wall time of a space's allocations, which are not timed.

    They took no longer than the spans that made them, nor than so many bytes plausibly take.
    """
    is_host = memory["space"] == "Host"
    each_ns = _MAX_HOST_ALLOCATION_NS if is_host else _MAX_DEVICE_ALLOCATION_NS
    cost_ns = memory["allocations"] * each_ns + memory["allocated_bytes"] * _MAX_NS_PER_BYTE
    rows = [row for row in summary["rows"] if row["allocated_bytes"]]
    spans_ns = sum(row_wall_ns(summary, row, row["self_ns"]) for row in rows)
    if any(not site["region"] for site in memory["sites"]):
        spans_ns += summary["untracked_ns"]
    if rows:
        cost_ns = row_wall_ns(
            summary, max(rows, key=lambda row: row["allocated_bytes"] or 0), cost_ns
        )
    else:
        cost_ns //= max(memory["processes"], 1)
    return min(spans_ns, cost_ns)


def _locate(name: str, region: str, summary: SummaryData) -> tuple[str | None, int | None]:
    """Return the file and line of an allocation site, or else those of its region.

    An unlabelled array is named like "solver.py:12". The file's full path is used if it is known.
    """
    if match := re.fullmatch(r"(.+):([0-9]{1,9})", name):
        files = [row["file"] for row in summary["rows"]] + [
            line["file"] for line in summary["lines"]
        ]
        paths = (file for file in files if file and file.endswith(f"/{match[1]}"))
        return next(paths, match[1]), int(match[2])
    row = next((row for row in summary["rows"] if row["name"] == region), None)
    return (row["file"], row["line"]) if row else (None, None)


def _describe_self_time(region: str, summary: SummaryData) -> str:
    """Return a sentence with the bytes that `region` allocated and its self time, or "".

    The time spent on the allocations alone is not measured, so the self time is an upper bound.
    """
    rows = [row for row in summary["rows"] if row["name"] == region and row["kind"] != "compile"]
    self_ns = sum(row["self_ns"] for row in rows if row["allocated_bytes"])
    allocated = sum(row["allocated_bytes"] or 0 for row in rows)
    if not self_ns:
        return ""
    return f'"{region}" allocated {size(allocated)} in {duration(self_ns)} of self time. '


def _describe_site(name: str, region: str) -> str:
    name = name or "(no name)"
    return f'{name} in "{region}"' if region else name


def _find_leaks(summary: SummaryData, results: Sequence[ProcessResult]) -> list[Leak]:
    """Return the leak candidates that grew for much of the run and until its end, largest first.

    The leaks of one site in several processes are added together.
    """
    compile_ns = sum(row["total_ns"] for row in summary["rows"] if row["kind"] == "compile")
    by_end = sorted(results, key=lambda result: result.end_ns)
    trace_end_ns = {result.process.trace: result.end_ns for result in by_end}
    leaks: dict[tuple[str, str, str], Leak] = {}
    for result in results:
        process = result.process
        header = process.header
        if result.damage or header.dropped:
            continue  # the deallocations may be among the lost events
        begin_ns = header.start_ns + _IMPORTS_NS + compile_ns + result.paused_ns
        # A worker that never closed its file may have run for long after its last event.
        end_ns = trace_end_ns[process.trace] if header.ending == fmt.RUNNING else result.end_ns
        for candidate in result.leak_candidates:
            growth_ns = candidate.late_ns - candidate.early_ns
            after_growth_ns = end_ns - process.shift_ns - candidate.last_ns
            is_set_up = _SET_UP_RATIO * after_growth_ns >= growth_ns
            is_last_stage = candidate.early_ns - begin_ns > _LAST_STAGE_RATIO * growth_ns
            if is_set_up or is_last_stage:
                continue
            site = candidate.site
            so_far = leaks.get(site, Leak(site, 0, 0, 0))
            leaks[site] = Leak(
                site,
                so_far.bytes + candidate.bytes,
                so_far.blocks + candidate.blocks,
                max(so_far.growing_ns, candidate.last_ns - candidate.first_ns),
            )
    return sorted(leaks.values(), key=lambda leak: (-leak.bytes, leak.site))


def _leak_finding(leak: Leak, summary: SummaryData) -> Finding:
    space, name, region = leak.site
    file, line = _locate(name, region, summary)
    if not file and "kokkos" in summary["meta"]["versions"]:
        holder = "a container that keeps each View. A subview also keeps its whole allocation alive"
    else:
        holder = (
            "a list, dict or cache that keeps each one. A slice also keeps its whole base array "
            "alive"
        )
    message = (
        f"{plural(leak.blocks, 'block')} from {_describe_site(name, region)} accumulated over "
        f"{duration(leak.growing_ns)}, and still hold {size(leak.bytes)} of {space} memory. A "
        "longer run would need more. Unless they are results that you mean to keep, look for "
        f"{holder}, so keep a copy of just the part that you need."
    )
    data: dict[str, Any] = {
        "space": space,
        "site": name,
        "bytes": leak.bytes,
        "blocks": leak.blocks,
        "growing_ns": leak.growing_ns,
    }
    return finding("leak", "warning", region or name, message, file=file, line=line, **data)
