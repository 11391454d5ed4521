"""A run's status in a few words, for the viewer's header and for its plain output."""

from kprof.analysis.live.snapshot import Snapshot
from kprof.common import units
from kprof.report.canvas import Segment
from kprof.report.phrases import exit_status_text

_CLOCK_FORMAT_FROM_NS = 100 * 10**9


def state(snapshot: Snapshot) -> Segment:
    """Return the run's state, such as "running" or "finished", and the style to show it in."""
    if snapshot.notice:
        return "trace gone", "bold red"
    if snapshot.progress is not None:
        return f"reading, {snapshot.progress:.0%}", "bold yellow"
    if snapshot.ended:
        if exit_status := snapshot.summary["meta"]["exit_status"]:
            return exit_status_text(exit_status), "bold red"
        if _has_finding(snapshot, "killed"):
            return "killed", "bold red"
        if snapshot.summary["running"]:
            return "finished, but its workers still run", "bold yellow"
        return "finished", "bold"
    if snapshot.summary["unrecorded_ns"]:
        return f"running, not recorded since {elapsed_text(_stopped_ns(snapshot))}", "bold red"
    if snapshot.recording_paused:
        return "running, not recording", "bold yellow"
    return "running", "bold green"


def details(snapshot: Snapshot) -> list[Segment]:
    """Return the elapsed time, any data loss, and counts. A narrow screen cuts off the last."""
    summary = snapshot.summary
    segments = [(elapsed_text(summary["wall_ns"]), "")]
    if summary["dropped_events"]:
        segments.append((f"{units.count(summary['dropped_events'])} events dropped", "bold red"))
    if _has_finding(snapshot, "damaged"):
        segments.append(("trace damaged", "bold red"))
    folding = summary["folding"]
    if not snapshot.ended and snapshot.progress is None and snapshot.has_rates:
        segments.append((f"{units.count(round(snapshot.events_per_second))} events/s", ""))
    elif not folding:  # a folded trace has no exact count
        noun = "event" if snapshot.events == 1 else "events"
        segments.append((f"{units.count(snapshot.events)} {noun}", ""))
    if folding and folding["timeline_from_ns"] is None:
        segments.append(("totals only", ""))
    elif folding and folding["timeline_from_ns"]:
        segments.append((f"timeline from {elapsed_text(folding['timeline_from_ns'])}", ""))
    if summary["processes"] > 1:
        segments.append((f"{summary['processes']:,} processes", ""))
    if summary["selection"] and summary["selection"]["left_out"]:
        segments.append(("some names left out", "cyan"))
    if _has_finding(snapshot, "short-of-cores"):
        segments.append(("short of cores", "bold yellow"))
    return segments


def elapsed_text(ns: int) -> str:
    """Return a duration such as "3.05 s", or from 100 seconds, as hours:minutes:seconds."""
    if ns < _CLOCK_FORMAT_FROM_NS:
        return units.duration(ns)
    minutes, seconds = divmod(ns // 10**9, 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _stopped_ns(snapshot: Snapshot) -> int:
    """Return when recording stopped: the time in the report's finding, if there is one."""
    summary = snapshot.summary
    times = (finding["data"].get("stopped_ns") for finding in summary["findings"])
    return next(filter(None, times), summary["wall_ns"] - summary["unrecorded_ns"])


def _has_finding(snapshot: Snapshot, code: str) -> bool:
    return any(finding["code"] == code for finding in snapshot.summary["findings"])
