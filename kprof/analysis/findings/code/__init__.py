"""Findings that join the samples of a line with its source, and say what to change there."""

from collections.abc import Sequence

from kprof.analysis.findings.code.allocations import allocating_in_loop
from kprof.analysis.findings.code.hot_code import HotCode
from kprof.analysis.findings.code.loop_nests import nests_of
from kprof.analysis.findings.code.not_parallel import not_parallel
from kprof.analysis.findings.code.not_vectorised import not_vectorised
from kprof.analysis.findings.code.python_loops import python_loops
from kprof.analysis.findings.code.slow_math import slow_math
from kprof.analysis.findings.code.strided import strided
from kprof.analysis.lines.hot_loops import HotLoop, LoopKey
from kprof.analysis.schema import Finding, SummaryData, finding_order
from kprof.tracefile.read.run import Process

__all__ = ["HotCode", "advise", "cores_for_each_process"]

_MAX_FINDINGS_PER_CODE = 3


def advise(
    code: HotCode, cores: int, loops: Sequence[tuple[LoopKey, HotLoop]] = ()
) -> list[Finding]:
    """Return the findings about code.

    `cores` is the number that each process could use, and `loops` are the hot compiled loops.
    """
    nests = list(nests_of(code, loops))
    checks = [
        not_vectorised(code, nests),
        strided(code, nests),
        allocating_in_loop(code),
        slow_math(code),
        python_loops(code),
        not_parallel(code, cores),
    ]
    ranked = (sorted(check, key=finding_order) for check in checks)
    return [result for results in ranked for result in results[:_MAX_FINDINGS_PER_CODE]]


def cores_for_each_process(summary: SummaryData, processes: Sequence[Process]) -> int:
    """Return how many cores a process could have to itself, or 1 if that is unknown."""
    usages = [process.header.usage for process in processes]
    if not (usage := next(filter(None, usages), None)):
        return 1
    cores = usage.affinity.bit_count() or usage.machine_cores
    if usage.quota_millicores:
        cores = min(cores, usage.quota_millicores // 1000)
    infos = summary["meta"]["processes"]
    host_cpu_ns = sum(info["cpu_ns"] or 0 for info in infos if info["host"] == infos[0]["host"])
    busy_processes = round(host_cpu_ns / max(summary["wall_ns"], 1)) if len(infos) > 1 else 1
    return max(min(cores, usage.machine_cores // max(busy_processes, 1)), 1)
