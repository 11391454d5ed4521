"""A run's state in a few words, for the header and for plain lines."""

from kprof.analysis.live.snapshot import Snapshot
from kprof.common import units
from kprof.report.canvas import Piece
from kprof.report.words import ending_text


def state(picture: Snapshot) -> Piece:
    summary = picture.summary
    if picture.notice:
        return "trace gone", "bold red"
    if picture.progress is not None:
        return f"reading, {picture.progress:.0%}", "bold yellow"
    if picture.ended:
        if status := summary["meta"]["exit_status"]:
            return ending_text(status), "bold red"
        if any(finding["code"] == "killed" for finding in summary["findings"]):
            return "killed", "bold red"
        return "finished", "bold"
    if picture.recording_paused:
        return "running, not recording", "bold yellow"
    return "running", "bold green"


def facts(picture: Snapshot) -> list[Piece]:
    """Return them with the most pressing first, as a narrow screen cuts the last."""
    summary = picture.summary
    pieces = [(elapsed(summary["wall_ns"]), "")]
    if summary["dropped_events"]:
        pieces.append((f"{units.count(summary['dropped_events'])} events dropped", "bold red"))
    if any(finding["code"] == "damaged" for finding in summary["findings"]):
        pieces.append(("trace damaged", "bold red"))
    if picture.ended or picture.progress is not None:
        pieces.append((f"{units.count(picture.events)} event{'s' * (picture.events != 1)}", ""))
    else:
        pieces.append((f"{units.count(round(picture.events_a_second))} events/s", ""))
    if summary["processes"] > 1:
        pieces.append((f"{summary['processes']:,} processes", ""))
    return pieces


def elapsed(ns: int) -> str:
    if ns < 100 * 10**9:
        return units.duration(ns)
    minutes, seconds = divmod(ns // 10**9, 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
