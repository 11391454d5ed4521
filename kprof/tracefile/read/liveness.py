"""Finding out whether a recorded process is still running, and what time its clock shows."""

from kprof.common import clock
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import host
from kprof.tracefile.directory.pids import is_running as is_running
from kprof.tracefile.header import MAX_TIME_NS, get_typed
from kprof.tracefile.read.run import Launch, Process


def is_writing(process: Process) -> bool:
    """Whether the process's file may still grow. For another host, only the header can tell."""
    header = process.header
    if header.ending == fmt.STOPPED or process.until_ns < MAX_TIME_NS:
        return False
    if copy := get_typed(header.meta, "copy", dict):
        # This is a copy of a remote worker's file, so check the process that receives the data.
        expects_more = header.loss_causes & (fmt.LOSS_UNSENT | fmt.LOSS_CUT_OFF) == fmt.LOSS_UNSENT
        elsewhere = copy.get("host") != host.host_name()
        return expects_more and (
            elsewhere or is_running(get_typed(copy, "pid", int) or 0, MAX_TIME_NS)
        )
    if process.host != host.host_name():
        return header.ending == fmt.RUNNING
    domain = get_typed(header.meta, "clock_domain", str) or ""
    if domain.startswith("manual"):  # a test sets the clock, so the start time means nothing
        return is_running(header.pid, MAX_TIME_NS)
    return domain == host.clock_domain() and is_running(header.pid, header.start_ns)


def is_on_this_host(launch: Launch) -> bool:
    """Whether the launch was on this host, since its last boot."""
    return (launch.host, launch.clock_domain) == (host.host_name(), host.clock_domain())


def now_ns(process: Process) -> int | None:
    """Return the current time in trace time, or None if a test sets the process's clock by hand."""
    header = process.header
    if header.meta.get("clock") == "manual":
        return None
    if process.host == host.host_name() and "copy" not in header.meta:
        return clock.monotonic_ns() + process.shift_ns
    return process.start_ns + clock.unix_ns() - header.start_unix_ns
