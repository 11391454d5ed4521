"""Findings about the trace itself: events that were lost, and spans that did not pair up."""

import signal
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.analysis.aggregate.spans import FORCED, NEVER_POPPED, STRAY_POP, UNFINISHED
from kprof.analysis.schema import Finding, finding
from kprof.common.text import short_path
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.run import Process, Run

MAX_PAIRING_FINDINGS = 100

# For each kind of pairing fault: the finding's code, and a template for its message.
_PAIRING_FAULTS = {
    STRAY_POP: (
        "unbalanced",
        "pop_region() at {location} had no matching push_region(){times}, and was ignored.",
    ),
    FORCED: (
        "unbalanced",
        "{span} from {location} was still open when the span around it ended{times}, and was "
        "closed there. Look for a missing pop_region(), or a yield inside a with block.",
    ),
    NEVER_POPPED: (
        "unbalanced",
        "{span} was pushed at {location} and never popped{times}. {add_pop}",
    ),
    UNFINISHED: (
        "unfinished",
        "{span} from {location} was still open when recording ended{times}. Its time is counted "
        "up to that point.",
    ),
}
_ADD_POP_IN_PYTHON = "Add kprof.pop_region(), or use `with kprof.region(...)`."
_ADD_POP_IN_KOKKOS = "Add Kokkos::Profiling::popRegion()."
_SPAN_NOUNS = {fmt.REGION: "Region", fmt.SECTION: "Section", fmt.COMPILE: "Compilation of"}
_MAX_COUNT_DIGITS = 9  # a longer count in a file's metadata is taken to be corrupt
_DROP_CAUSES = {
    fmt.LOSS_SIZE_LIMIT: "the size limit was reached; raise --max-size, or annotate fewer spans",
    fmt.LOSS_WRITE_FAILED: "the file could not grow; free some disk space, or record elsewhere",
    fmt.LOSS_TOO_DEEP: f"spans were nested over {fmt.MAX_DEPTH:,} deep; look for a missing pop",
}


def losses(
    run: Run,
    damage: Sequence[str],
    interrupted: Sequence[Process] = (),
    running: Collection[str] = (),
) -> list[Finding]:
    """Return a finding for each reason why the trace is incomplete.

    `damage` has messages about unreadable files. `interrupted` has the processes whose files end
    inside an open span. `running` has the paths of files that are still being written, whose
    processes must not be reported as killed.
    """
    damaged = (
        _loss("damaged", f"{problem}. Everything that could be read is shown.", problem=problem)
        for problem in damage
    )
    return [*_killed_processes(run, interrupted, running), *_dropped_events(run), *damaged]


def losses_after_pass(
    run: Run, results: Sequence[ProcessResult], running: Collection[str]
) -> list[Finding]:
    """Return `losses`, including the damage that was found while the files were read."""
    damage = [f"{result.process.path} {result.damage}" for result in results if result.damage]
    interrupted = [result.process for result in results if result.interrupted and not result.damage]
    return losses(run, run.problems + damage, interrupted, running)


def unrecorded_workers(results: Sequence[ProcessResult]) -> list[Finding]:
    """Return a finding if workers were not recorded because they started before `record()`."""
    counts = (
        result.metadata.get(f"earlier-workers:{result.process.header.meta.get('token')}", "")
        for result in results
    )
    count = sum(
        int(text)
        for text in counts
        if text.isascii() and text.isdigit() and len(text) <= _MAX_COUNT_DIGITS
    )
    if not count:
        return []
    message = (
        f"Worker processes that were already running when recording began ({count:,}) are not in "
        "this trace. Start them inside the record() block, or use `kprof run`."
    )
    return [finding("unrecorded-workers", "warning", "", message, count=count)]


def too_many_names(labels: Iterable[Label]) -> list[Finding]:
    """Return a finding if any process had more names than could be told apart."""
    if not any(label.name == fmt.OVERFLOW_NAME for label in labels):
        return []
    message = (
        f'A process used too many names, so the later ones are all shown as "{fmt.OVERFLOW_NAME}". '
        f"The limit for each process is {fmt.PRINTED_LABELS:,} names in the text report, and "
        f"{fmt.MAX_LABELS:,} in the other formats. Keep counters out of names."
    )
    return [finding("too-many-names", "warning", fmt.OVERFLOW_NAME, message)]


def pairing_findings(counts: Counter[tuple[str, Label]]) -> list[Finding]:
    """Return findings for unbalanced and unfinished spans, counted by (fault, label)."""
    ranked = sorted(counts.items(), key=_worst_first)
    findings = [
        _pairing_finding(fault, label, count)
        for (fault, label), count in ranked[:MAX_PAIRING_FINDINGS]
    ]
    if rest := ranked[MAX_PAIRING_FINDINGS:]:
        (worst_fault, _), _ = rest[0]
        code, _ = _PAIRING_FAULTS[worst_fault]
        message = f"Spans were unbalanced or unfinished at {len(rest):,} more places."
        findings.append(finding(code, "info", "", message, places=len(rest)))
    return findings


def _pairing_finding(fault: str, label: Label, count: int) -> Finding:
    code, template = _PAIRING_FAULTS[fault]
    is_native = not label.file and label.name != fmt.OVERFLOW_NAME
    if label.file:
        location = f"{short_path(label.file)}:{label.line}"
    else:
        location = "native code" if is_native else "an unknown place"
    message = template.format(
        span=f'{_SPAN_NOUNS.get(label.category, "Kernel")} "{label.name}"',
        location=location,
        times=f" ({count:,} times)" if count > 1 else "",
        add_pop=_ADD_POP_IN_KOKKOS if is_native else _ADD_POP_IN_PYTHON,
    )
    file, line = label.file or None, label.line or None
    severity = "info" if fault == UNFINISHED else "warning"
    result = finding(code, severity, label.name, message, file=file, line=line)
    result["data"] = {"cause": fault, "file": file, "line": line, "count": count}
    return result


def _worst_first(item: tuple[tuple[str, Label], int]) -> tuple[bool, int, str, Label]:
    """A sort key that puts unbalanced spans before unfinished ones, and frequent faults first."""
    (fault, label), count = item
    return fault == UNFINISHED, -count, fault, label


def _killed_processes(
    run: Run, interrupted: Sequence[Process], running: Collection[str]
) -> Iterator[Finding]:
    """Yield a finding for each launched program that died, and one for all other such processes."""
    # exec keeps the pid and starts a new file, so only the last file of a pid says how it ended.
    last_files = {process.key: process for process in run.processes}
    interrupted_paths = {process.path for process in interrupted}
    # Pools routinely kill idle workers. So an unclosed worker's file counts only if it ends inside
    # a span, and dropped events do not explain that.
    unclosed = {
        key: process
        for key, process in last_files.items()
        if process.header.ending == fmt.RUNNING
        and process.path not in running
        and (
            not process.is_worker
            or (process.path in interrupted_paths and not process.header.dropped)
        )
    }
    for launch in run.launches:
        status = launch.exit_status
        if status is None or launch.pid is None:
            continue
        rank = last_files[launch.key].rank if launch.key in last_files else None
        who = "The program" if rank is None or len(run.launches) == 1 else f"Rank {rank}"
        is_unclosed = unclosed.pop(launch.key, None) is not None
        # After an uncaught Ctrl-C, Python cleans up fully and then kills itself with SIGINT.
        if status < 0 and (is_unclosed or status != -signal.SIGINT):
            message = f"{who} was killed by {_signal_name(-status)}."
        elif is_unclosed:
            message = f"{who} ended without its clean-up, as os._exit() does."
        else:
            continue
        yield _loss(
            "killed",
            f"{message} The trace has every event up to that point.",
            pids=[launch.pid],
            hosts=[launch.host],
        )
    if unclosed:
        pids = [process.header.pid for process in unclosed.values()]
        first = _process_name(run, next(iter(unclosed.values())))
        who = f"{first} was" if len(pids) == 1 else f"{len(pids)} processes were"
        message = f"{who} killed, or had not ended. The trace has every event recorded so far."
        yield _loss(
            "killed", message, pids=pids, hosts=[process.host for process in unclosed.values()]
        )


def _process_name(run: Run, process: Process) -> str:
    has_other_hosts = any(other.host != process.host for other in run.processes)
    host = f" on {process.host}" if has_other_hosts else ""
    rank = "" if process.rank is None else f" (rank {process.rank})"
    return f"Process {process.header.pid}{host}{rank}"


def _dropped_events(run: Run) -> Iterator[Finding]:
    """Yield one finding if any process dropped events, naming every cause."""
    dropped = sum(process.header.dropped for process in run.processes)
    if dropped:
        causes = [
            text
            for cause, text in _DROP_CAUSES.items()
            if any(process.header.loss_causes & cause for process in run.processes)
        ]
        reasons = ". Also, ".join(causes) or "the cause is unknown"
        message = f"{dropped:,} events were dropped, so counts and times are too low: {reasons}."
        yield _loss("dropped", message, count=dropped)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _loss(code: str, message: str, **data: Any) -> Finding:
    return finding(code, "error", "", message, **data)
