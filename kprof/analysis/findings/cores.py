"""The cores that a run had, and `short-of-cores`: threads were ready, and had to wait for one.

The finding says which of four causes applied, and what to set. This module does not import NumPy.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kprof.analysis.findings.savings import peak_overlap, row_wall_ns
from kprof.analysis.schema import Finding, ProcessInfo, Row, SummaryData, finding
from kprof.analysis.sparse import nonzero
from kprof.common.units import duration, percent, plural
from kprof.tracefile.read.run import Process
from kprof.tracefile.usage import Usage

_MIN_LOST_NS = 500 * 10**6
_MIN_LOST_SHARE = 0.2  # of the wall time
_MIN_WAIT_SHARE = 0.15  # of the time in which threads wanted a core
_MIN_SHARE_OF_LONGEST_WAIT = 1 / 3  # for a process to count as one of those that competed
_MIN_THROTTLED_SHARE = 0.1  # of the lost time, for the quota to count as a cause
_MIN_STALL_SHARE = 0.1  # of the lost time, for a parallel loop to be named
_MAX_OBTAINED_SHARE = 0.75  # of the cores that it could have had, for others to count as a cause

#: The variables that size the pool of each library, by the name that samples give the library.
_POOL_VARIABLES = {
    "OpenMP": "OMP_NUM_THREADS",
    "OpenBLAS": "OPENBLAS_NUM_THREADS",
    "MKL": "MKL_NUM_THREADS",
}


class _Measured(NamedTuple):
    """A process whose wait for a core is known."""

    info: ProcessInfo
    usage: Usage


class _Shortage(NamedTuple):
    """What the processes on one host wanted, and what they were allowed."""

    processes: int  # that competed for cores at the same time
    threads: int  # that were busy in each
    cores: int  # in the union of their affinity masks
    machine_cores: int
    quota_cores: float | None  # None unless the quota held them back
    running_share: float  # of the time in which a thread wanted a core, the part in which it ran

    @property
    def allowed_cores(self) -> float:
        return min(self.cores, self.quota_cores or self.cores)

    @property
    def wanted_cores(self) -> int:
        return self.processes * self.threads

    @property
    def obtained_cores(self) -> float:
        return self.wanted_cores * self.running_share

    @property
    def causes(self) -> list[str]:
        """Those of "quota", "affinity", "oversubscribed" and "other-programs" that apply."""
        causes = ["quota"] if self.quota_cores else []
        if self.wanted_cores > self.cores:
            causes.append("affinity" if self.cores < self.machine_cores else "oversubscribed")
        possible_cores = min(self.allowed_cores, self.wanted_cores)
        if not causes or self.obtained_cores < _MAX_OBTAINED_SHARE * possible_cores:
            causes.append("other-programs")
        return causes

    @property
    def advised_threads(self) -> int:
        """The number of threads that each process has cores for."""
        cores = self.obtained_cores if "other-programs" in self.causes else self.allowed_cores
        return max(min(int(cores / self.processes), self.threads - 1), 1)


def advise(summary: SummaryData, processes: Sequence[Process], run_ns: int) -> Iterator[Finding]:
    """Yield a finding if waiting for cores cost much of the run, on the host where it cost most.

    `run_ns` is the wall time of the whole run. Waits are known only for whole processes, so a
    filtered summary gets its share of the loss.
    """
    by_host: dict[str, list[_Measured]] = {}
    for info, process in zip(summary["meta"]["processes"], processes, strict=True):
        if info["cpu_wait_ns"] and (usage := process.header.usage):
            by_host.setdefault(info["host"], []).append(_Measured(info, usage))
    if not by_host or not run_ns:
        return
    measured = max(by_host.values(), key=_delay_ns)
    cpu_ns = sum(each.usage.cpu_ns for each in measured)
    wait_ns = sum(each.usage.wait_ns for each in measured)
    stalls = [(_stall_ns(summary, row), row) for row in summary["rows"] if _team_size(row) > 1]
    # A thread that waits for a core also holds up the rest of its team. So add the part of the
    # loops' stalls in which they had a core, as far as the other threads' waits explain it.
    part = summary["wall_ns"] / run_ns
    delay_ns = _delay_ns(measured)
    others_wait_ns = wait_ns - sum(each.usage.delay_ns for each in measured)
    spinning_ns = sum(ns for ns, _ in stalls) * cpu_ns // (cpu_ns + wait_ns)
    team_delay_ns = min(spinning_ns, max(others_wait_ns, 0))
    lost_ns = min(round(delay_ns * part + team_delay_ns), summary["wall_ns"])
    if lost_ns < max(_MIN_LOST_NS, _MIN_LOST_SHARE * summary["wall_ns"]):
        return
    if wait_ns < _MIN_WAIT_SHARE * (cpu_ns + wait_ns):
        return

    stall_ns, loop = max(stalls, key=lambda stall: stall[0], default=(0, None))
    if stall_ns < _MIN_STALL_SHARE * lost_ns:
        loop = None
    shortage = _shortage(measured, loop, delay_ns)
    # With a core for each thread, the work itself would still take its time.
    idle_ns = summary["sampling"]["idle_ns"] if summary["sampling"] else 0
    work_ns = max(cpu_ns * part - spinning_ns - idle_ns, 0) / shortage.wanted_cores
    lost_ns = min(lost_ns, max(summary["wall_ns"] - round(work_ns), 0))
    if loop and wait_ns >= stall_ns / 2:  # the cause ranks above `launch-heavy`, its effect
        lost_ns = max(lost_ns, stall_ns)
    variables = _pool_variables(summary) if shortage.threads > 1 else []
    settings = dict.fromkeys(variables, str(shortage.advised_threads))
    host = measured[0].info["host"]
    where = f" on {host}" if len(by_host) > 1 else ""
    when = " in the whole run" if summary["narrowing"] else ""
    sentences = [
        f"Threads{where} waited {duration(wait_ns)} for a core{when}, "
        f"{percent(1 - shortage.running_share)} of the time that they needed one.",
        *_describe_causes(shortage),
        f'Each launch of "{loop["name"]}" waits for all its workers.' if loop else "",
        _describe_cure(shortage, settings, is_certain=bool(loop or summary["sampling"])),
    ]
    yield finding(
        "short-of-cores",
        "warning",
        loop["name"] if loop else "",
        " ".join(filter(None, sentences)),
        file=loop["file"] if loop else None,
        line=loop["line"] if loop else None,
        saving_ns=lost_ns,
        host=host,
        cpu_ns=cpu_ns,
        cpu_wait_ns=wait_ns,
        causes=shortage.causes,
        processes=shortage.processes,
        threads=shortage.threads,
        cores=shortage.cores,
        machine_cores=shortage.machine_cores,
        quota_cores=shortage.quota_cores,
        settings=settings,
    )


def cores_for_each_process(summary: SummaryData, processes: Sequence[Process]) -> int:
    """Return how many cores a process could have to itself, or 1 if that is unknown."""
    if not (usage := next(filter(None, (process.header.usage for process in processes)), None)):
        return 1
    cores = _affinity_cores([usage])
    if usage.quota_millicores:
        cores = min(cores, usage.quota_millicores // 1000)
    infos = summary["meta"]["processes"]
    host_cpu_ns = sum(info["cpu_ns"] or 0 for info in infos if info["host"] == infos[0]["host"])
    busy_processes = round(host_cpu_ns / max(summary["wall_ns"], 1)) if len(infos) > 1 else 1
    return max(min(cores, usage.machine_cores // max(busy_processes, 1)), 1)


def _affinity_cores(usages: Sequence[Usage]) -> int:
    """Return the number of cores in the union of some affinity masks, or else the machine's."""
    affinity = 0
    for usage in usages:
        affinity |= usage.affinity
    return affinity.bit_count() or max(1, *(usage.machine_cores for usage in usages))


def _concurrency(measured: Sequence[_Measured]) -> int:
    """Return the largest number of processes that competed for cores at the same time."""
    return peak_overlap(each.info for each in _competing(measured))


def _competing(measured: Sequence[_Measured]) -> list[_Measured]:
    """Leave out the processes that waited little, such as one that only hands out tasks."""
    longest_ns = max((each.usage.wait_ns for each in measured), default=0)
    return [
        each for each in measured if each.usage.wait_ns >= _MIN_SHARE_OF_LONGEST_WAIT * longest_ns
    ]


def _delay_ns(measured: Sequence[_Measured]) -> int:
    """Estimate the wall time that the processes on one host lost.

    A main process mostly works while its workers do not, so their losses add up.
    """
    total_ns = 0
    for is_worker in (False, True):
        group = [each for each in measured if each.info["worker"] == is_worker]
        delays = [each.usage.delay_ns for each in _competing(group)]
        total_ns += max([*delays, sum(delays) // _concurrency(group)])
    return total_ns


def _team_size(row: Row) -> int:
    """Return how many workers a parallel loop had in each process, or 0 for any other row."""
    if row["kind"] != "loop":
        return 0
    return row["threads"] // max(len(nonzero(row["per_process_ns"])), 1)


def _stall_ns(summary: SummaryData, loop: Row) -> int:
    """Return the wall time in which a parallel loop may have been held up by a waiting worker."""
    return row_wall_ns(summary, loop, (loop["launch_ns"] or 0) + (loop["preempted_ns"] or 0))


def _shortage(measured: Sequence[_Measured], loop: Row | None, delay_ns: int) -> _Shortage:
    usages = [each.usage for each in _competing(measured)]
    cpu_ns = sum(each.usage.cpu_ns for each in measured)
    wait_ns = sum(each.usage.wait_ns for each in measured)
    weighted_threads = sum(usage.busy_threads * usage.wait_ns for usage in usages)
    threads = round(weighted_threads / sum(usage.wait_ns for usage in usages))
    if loop:  # its team may have been busy for only a part of the run
        threads = max(threads, _team_size(loop))
    throttled = max(usages, key=lambda usage: usage.throttled_ns)
    is_throttled = throttled.throttled_ns > _MIN_THROTTLED_SHARE * delay_ns
    return _Shortage(
        processes=_concurrency(measured),
        threads=max(threads, 1),
        cores=_affinity_cores(usages),
        machine_cores=max(usage.machine_cores for usage in usages),
        quota_cores=(throttled.quota_millicores / 1000 or None) if is_throttled else None,
        running_share=cpu_ns / (cpu_ns + wait_ns),
    )


def _pool_variables(summary: SummaryData) -> list[str]:
    """Return the environment variables that size the thread pools that the program used."""
    libraries = {native["library"] for line in summary["lines"] for native in line["native"]}
    libraries |= {function["library"] or "" for function in summary["functions"]}
    uses_numba = any(row["kind"] == "loop" for row in summary["rows"])
    sampling = summary["sampling"]
    if uses_numba:
        libraries.discard("OpenMP")  # numba's loops run on it, and its own variable sizes them
    elif sampling is None or sampling["idle_ns"] or "kokkos" in summary["meta"]["versions"]:
        libraries.add("OpenMP")  # OpenBLAS and MKL follow this variable too, if theirs is unset
    variables = [variable for name, variable in _POOL_VARIABLES.items() if name in libraries]
    return ["NUMBA_NUM_THREADS", *variables] if uses_numba else variables


def _describe_causes(shortage: _Shortage) -> Iterator[str]:
    causes = shortage.causes
    cores = plural(shortage.cores, "core")
    is_masked = shortage.cores < shortage.machine_cores
    if is_masked:
        cores = f"the {cores} in the affinity mask (the machine has {shortage.machine_cores:,})"
    busy = plural(shortage.threads, "busy thread")
    if shortage.processes > 1:
        busy = f"{shortage.processes:,} processes with {busy} each"
    if "quota" in causes:
        quota = f"{shortage.quota_cores:g} core{'' if shortage.quota_cores == 1 else 's'}"
        yield f"The container's CPU quota of {quota} throttled {busy}."
    if "affinity" in causes or "oversubscribed" in causes:
        yield f"{busy} shared {cores}."
    if causes == ["other-programs"]:
        yield f"Other programs were using {cores if is_masked else 'the cores'}."
    elif "other-programs" in causes:
        yield "Other programs competed for them too."


def _describe_cure(shortage: _Shortage, settings: dict[str, str], is_certain: bool) -> str:
    """`is_certain` says that the busy threads are known to be those of a library's pool."""
    ways = {
        "quota": "raise the quota",
        "affinity": "widen the mask (taskset, or the job's CPUs per task)",
        "oversubscribed": "use a machine with more cores",
        "other-programs": "run when the machine is idle",
    }
    more_cores = " and ".join(ways[cause] for cause in shortage.causes)
    if settings:
        assignments = " ".join(f"{name}={value}" for name, value in settings.items())
        start = "Set" if is_certain else "If the threads are OpenMP's or BLAS's, set"
        return f"{start} {assignments}, or else {more_cores}."
    cure = f"To go faster, {more_cores}."
    if shortage.wanted_cores > max(shortage.allowed_cores, 1):
        what = "threads" if shortage.threads > 1 else "processes"
        cure += f" Fewer {what} would save little time, but each span's time would be accurate."
    return cure
