"""The summary's entry for each process: what identifies it, and the resources that it used.

This module does not import NumPy.
"""

from kprof.analysis.schema import ProcessInfo
from kprof.tracefile.header import get_typed
from kprof.tracefile.read.run import Process
from kprof.tracefile.usage import UNKNOWN

# A process that was killed, or is running, has run on since its usage was last measured. The
# figures are taken as whole if that gap is small, and as unknown if it is most of the process.
_MAX_GAP_NS = 20 * 10**6
_MAX_GAP_SHARE = 0.1
_UNKNOWN_GAP_SHARE = 0.75
_RSS_TOLERANCE = 0.05  # a peak that is known this closely is not marked as a lower bound


def process_info(process: Process, run_start_ns: int, end_ns: int) -> ProcessInfo:
    """Describe a process that ended at `end_ns`. Both times are on the trace's clock."""
    info = ProcessInfo(
        pid=process.header.pid,
        host=process.host,
        rank=process.rank,
        worker=process.is_worker,
        engine=get_typed(process.header.meta, "engine", str),
        lines=process.header.meta.get("lines") is True,
        start_ns=process.start_ns - run_start_ns,
        wall_ns=max(end_ns - process.start_ns, 0),
        cpu_ns=None,
        cpu_wait_ns=None,
        max_rss_bytes=None,
        lower_bounds=[],
        cores=None,
    )
    if (usage := process.header.usage) is None:
        return info
    info["cores"] = usage.affinity.bit_count() or None
    # A worker that was terminated ran at least until it was last measured.
    measured_ns = min(usage.time_ns, process.until_ns) - process.header.start_ns
    info["wall_ns"] = max(info["wall_ns"], measured_ns)
    gap_ns = end_ns - process.shift_ns - usage.time_ns
    is_partial = gap_ns > max(_MAX_GAP_NS, _MAX_GAP_SHARE * info["wall_ns"])
    if is_partial and gap_ns > _UNKNOWN_GAP_SHARE * info["wall_ns"]:
        return info
    info["cpu_ns"] = usage.cpu_ns
    info["cpu_wait_ns"] = None if usage.wait_ns == UNKNOWN else usage.wait_ns
    info["max_rss_bytes"] = usage.max_rss_bytes or None
    if is_partial:
        keys = ("cpu_ns", "cpu_wait_ns", "max_rss_bytes")
        info["lower_bounds"] = [key for key in keys if info.get(key) is not None]
    elif 0 < usage.max_rss_bytes < (1 - _RSS_TOLERANCE) * usage.max_rss_bound_bytes:
        info["lower_bounds"] = ["max_rss_bytes"]
    return info


def without_usage(process: Process) -> Process:
    """Return a copy of a process whose resource usage is unknown."""
    return process._replace(header=process.header._replace(usage=None))
