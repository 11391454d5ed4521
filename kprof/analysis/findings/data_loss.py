"""What the reader of a report should know: what was lost, and what did not pair."""

import signal
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from kprof.analysis.aggregate import file_pass as faults
from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.analysis.schema import Finding, finding
from kprof.common.text import short_path
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.run import Process, Run

MAX_PAIRING_FINDINGS = 100

_PAIRING = {
    faults.STRAY_POP: (
        "unbalanced",
        "pop_region() at {place} had no push_region() to end{times}, and was ignored.",
    ),
    faults.FORCED: (
        "unbalanced",
        "{what} from {place} was still open when the span round it ended{times}, and was "
        "closed there. Look for a missing pop_region(), or a yield inside a with block.",
    ),
    faults.NEVER_POPPED: (
        "unbalanced",
        "{what} was pushed at {place} and never popped{times}. Add kprof.pop_region(), or use "
        "`with kprof.region(...)`.",
    ),
    faults.UNFINISHED: (
        "unfinished",
        "{what} from {place} was still open when its record ended{times}; its time counts up "
        "to then.",
    ),
}
_LOSSES = {
    fmt.LOSS_SIZE_LIMIT: "the size limit was reached; raise --max-size, or annotate less",
    fmt.LOSS_WRITE_FAILED: "the file could not grow; free some disk space, or record elsewhere",
    fmt.LOSS_TOO_DEEP: f"spans were nested over {fmt.MAX_DEPTH:,} deep; look for a missing pop",
}


def losses(
    run: Run,
    damage: Sequence[str],
    interrupted: Sequence[Process] = (),
    running: Collection[str] = (),
) -> list[Finding]:
    """Return a finding for each reason why the trace is not the whole story."""
    damaged = (
        _loss("damaged", f"{problem}. What could be read is shown.", problem=problem)
        for problem in damage
    )
    return [*_endings(run, interrupted, running), *_drops(run), *damaged]


def losses_after_pass(
    run: Run, results: Sequence[ProcessResult], running: Collection[str]
) -> list[Finding]:
    damage = [f"{life.process.path} {life.damage}" for life in results if life.damage]
    cut_short = [life.process for life in results if life.interrupted and not life.damage]
    return losses(run, run.problems + damage, cut_short, running)


def earlier_workers(results: Sequence[ProcessResult]) -> list[Finding]:
    notes = (
        life.notes.get(f"earlier-workers:{life.process.header.meta.get('token')}", "")
        for life in results
    )
    count = sum(int(note) for note in notes if note.isascii() and note.isdigit() and len(note) < 10)
    if not count:
        return []
    message = (
        f"Worker processes that were already running when recording began ({count:,}) are not in "
        "this trace. Start them inside the record() block, or use `kprof run`."
    )
    return [finding("unrecorded-workers", "warning", "", message, count=count)]


def too_many_names(labels: Iterable[Label]) -> list[Finding]:
    if not any(label.name == fmt.OVERFLOW_NAME for label in labels):
        return []
    message = (
        f'A process used too many names, so the later ones share "{fmt.OVERFLOW_NAME}". The text '
        f"report tells {fmt.PRINTED_LABELS:,} of a process's apart, and the other formats "
        f"{fmt.MAX_LABELS:,}. Keep counters out of names."
    )
    return [finding("too-many-names", "warning", fmt.OVERFLOW_NAME, message)]


def pairing(counts: Counter[tuple[str, Label]]) -> list[Finding]:
    ranked = sorted(counts.items(), key=_worst_first)
    findings = []
    for (fault, label), count in ranked[:MAX_PAIRING_FINDINGS]:
        code, template = _PAIRING[fault]
        kind = {fmt.REGION: "Region", fmt.SECTION: "Section", fmt.COMPILE: "Compilation of"}
        is_native = not label.file and label.name != fmt.OVERFLOW_NAME
        unplaced = "native code" if is_native else "an unknown place"
        message = template.format(
            what=f'{kind.get(label.category, "Kernel")} "{label.name}"',
            place=f"{short_path(label.file)}:{label.line}" if label.file else unplaced,
            times=f" ({count:,} times)" if count > 1 else "",
        )
        if fault == faults.NEVER_POPPED and is_native:
            message = message.rpartition(" Add ")[0] + " Add Kokkos::Profiling::popRegion()."
        data = {"cause": fault, "file": label.file or None, "line": label.line or None}
        severity = "info" if fault == faults.UNFINISHED else "warning"
        findings.append(finding(code, severity, label.name, message, **data, count=count))
    if rest := ranked[MAX_PAIRING_FINDINGS:]:
        code = _PAIRING[rest[0][0][0]][0]
        message = f"Spans did not pair at {len(rest):,} more places."
        findings.append(finding(code, "info", "", message, places=len(rest)))
    return findings


def _worst_first(item: tuple[tuple[str, Label], int]) -> tuple[bool, int, str, Label]:
    (fault, label), count = item
    return fault == faults.UNFINISHED, -count, fault, label


def _endings(
    run: Run, interrupted: Sequence[Process], running: Collection[str]
) -> Iterator[Finding]:
    # exec keeps the pid and starts a new file, so only the last file of a pid says how it ended.
    last = {process.key: process for process in run.processes}
    cut_short = {process.path for process in interrupted}
    silent = {
        key: process
        for key, process in last.items()
        if process.header.ending == fmt.RUNNING
        and process.path not in running
        and (not process.is_worker or (process.path in cut_short and not process.header.dropped))
    }
    for launch in run.launches:
        status = launch.exit_status
        if status is None or launch.pid is None:
            continue
        rank = last[launch.key].rank if launch.key in last else None
        who = "The program" if rank is None or len(run.launches) == 1 else f"Rank {rank}"
        without_notice = silent.pop(launch.key, None) is not None
        # Python ends an uncaught Ctrl-C by that signal, but only after a full clean-up.
        if status < 0 and (without_notice or status != -signal.SIGINT):
            message = f"{who} was killed by {_signal_name(-status)}."
        elif without_notice:
            message = f"{who} ended without its clean-up, as os._exit() does."
        else:
            continue
        yield _loss(
            "killed",
            f"{message} All it had emitted is here.",
            pids=[launch.pid],
            hosts=[launch.host],
        )
    if silent:
        pids = [process.header.pid for process in silent.values()]
        first = _process_name(run, next(iter(silent.values())))
        who = f"{first} was" if len(pids) == 1 else f"{len(pids)} processes were"
        message = f"{who} killed, or had not ended. All that was emitted so far is here."
        yield _loss("killed", message, pids=pids, hosts=[one.host for one in silent.values()])


def _process_name(run: Run, process: Process) -> str:
    host = f" on {process.host}" * any(one.host != process.host for one in run.processes)
    rank = "" if process.rank is None else f" (rank {process.rank})"
    return f"Process {process.header.pid}{host}{rank}"


def _drops(run: Run) -> Iterator[Finding]:
    dropped = sum(process.header.dropped for process in run.processes)
    if dropped:
        causes = [
            text
            for cause, text in _LOSSES.items()
            if any(process.header.loss_causes & cause for process in run.processes)
        ]
        why = ". Also, ".join(causes) or "the cause is unknown"
        message = f"{dropped:,} events were dropped, so counts and times are too low: {why}."
        yield _loss("dropped", message, count=dropped)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _loss(code: str, message: str, **data: Any) -> Finding:
    return finding(code, "error", "", message, **data)
