"""The processes' CPU time, wait for a core and peak resident memory, as every view shows them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kprof.analysis.schema import ProcessInfo, SummaryData
from kprof.common import units


class Figure(NamedTuple):
    """One figure of resource usage, over some processes."""

    value: int | None  # None if it is unknown for all of them
    is_lower_bound: bool
    text: str  # "" if it is unknown


class UsageTotals(NamedTuple):
    """The times are sums over the processes. The memory is that of the largest."""

    cpu: Figure
    wait: Figure
    memory: Figure


def usage_totals(processes: Sequence[ProcessInfo]) -> UsageTotals:
    return UsageTotals(
        *(_figure(processes, key) for key in ("cpu_ns", "cpu_wait_ns", "max_rss_bytes"))
    )


def _figure(processes: Sequence[Mapping[str, Any]], key: str) -> Figure:
    values = [process[key] for process in processes if process[key] is not None]
    if not values:
        return Figure(None, False, "")
    is_lower_bound = len(values) < len(processes) or any(
        key in process["lower_bounds"] for process in processes
    )
    is_memory = key == "max_rss_bytes"
    value = max(values) if is_memory else sum(values)
    text = units.size(value) if is_memory else units.duration(value)
    return Figure(value, is_lower_bound, f"at least {text}" if is_lower_bound else text)


def usage_text(processes: Sequence[ProcessInfo]) -> str:
    """Describe the usage of some processes in one phrase, which is "" if nothing is known."""
    cpu, wait, memory = usage_totals(processes)
    scope = " in one process" if len(processes) > 1 else ""
    parts = [
        cpu.text and f"{cpu.text} CPU",
        wait.text and f"{wait.text} waiting for a core",
        memory.text and f"{memory.text} peak RSS{scope}",
    ]
    return ", ".join(filter(None, parts))


def run_usage_text(summary: SummaryData) -> str:
    """Return the line of usage for a report's heading, which is "" if nothing is known."""
    text = usage_text(summary["meta"]["processes"])
    return f"whole run: {text}" if text and summary["narrowing"] else text


def usage_cells(process: ProcessInfo) -> list[str]:
    """Return a process's three figures for a table, in which ">" marks a lower bound."""
    return [figure.text.replace("at least ", ">") or "-" for figure in usage_totals([process])]


def process_title(process: ProcessInfo) -> str:
    """Return a name such as "rank 2, pid 17" or "worker 17"."""
    title = f"{'worker' if process['worker'] else 'pid'} {process['pid']}"
    return title if process["rank"] is None else f"rank {process['rank']}, {title}"


def busiest_processes(summary: SummaryData) -> list[ProcessInfo]:
    """Return the processes whose usage is known, most CPU time first."""
    known = [process for process in summary["meta"]["processes"] if process["cpu_ns"] is not None]
    return sorted(known, key=lambda process: -(process["cpu_ns"] or 0))


def shortage_sentence(summary: SummaryData) -> str:
    """Return the warning for the top of a report if the run was short of cores, and else ""."""
    if any(finding["code"] == "short-of-cores" for finding in summary["findings"]):
        return "The run was short of cores, which inflates the times below: see the findings."
    return ""
