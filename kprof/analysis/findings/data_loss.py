"""Findings about the trace itself: events that were lost, and spans that did not pair up."""

import signal
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.analysis.aggregate.spans import FORCED, NEVER_POPPED, STRAY_POP, UNFINISHED
from kprof.analysis.schema import Finding, finding
from kprof.common.text import short_path
from kprof.common.units import duration
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory.host import host_name
from kprof.tracefile.header import describe_full_file
from kprof.tracefile.layout import Label
from kprof.tracefile.read import duplicates
from kprof.tracefile.read.liveness import is_on_this_host
from kprof.tracefile.read.run import Process, Run, exit_times, name_pids

MAX_PAIRING_FINDINGS = 100

# For each kind of pairing fault: the finding's code, and a template for its message.
_PAIRING_FAULTS = {
    STRAY_POP: (
        "unbalanced",
        "{pop} at {location} had no matching {push}{times}, and was ignored. Remove it, or look "
        "for a path that skips the push.",
    ),
    FORCED: (
        "unbalanced",
        "{span} from {location} was still open when the span around it ended{times}, and was "
        "closed there. Look for a missing {pop}, or {other_cause}.",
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
# The words for those templates, by the language of the code that made the span.
_PYTHON_WORDS = {
    "push": "push_region()",
    "pop": "pop_region()",
    "other_cause": "a yield inside a with block",
    "add_pop": "Add kprof.pop_region(), or use `with kprof.region(...)`.",
}
_KOKKOS_WORDS = {
    "push": "pushRegion()",
    "pop": "popRegion()",
    "other_cause": "a return or an exception that skips it",
    "add_pop": "Add Kokkos::Profiling::popRegion().",
}
_NVTX_WORDS = {
    **_KOKKOS_WORDS,
    "push": "push in its thread and domain",
    "pop": "NVTX pop",
    "add_pop": "Pop it on the same thread, and in the same domain.",
}
_SPAN_NOUNS = {fmt.REGION: "Region", fmt.SECTION: "Section", fmt.COMPILE: "Compilation of"}
_MAX_COUNT_DIGITS = 9  # a longer count in a file's metadata is taken to be corrupt
_TOO_DEEP = f"spans were nested over {fmt.MAX_DEPTH:,} deep; look for a missing pop"
_MAX_DAMAGE_FINDINGS = 20


def losses(
    run: Run,
    damage: Sequence[str],
    interrupted: Sequence[Process] = (),
    running: Collection[str] = (),
) -> list[Finding]:
    """Return a finding for each reason why the trace is incomplete.

    `damage` has messages about unreadable files. `interrupted` has the processes whose files end
    inside an open span. `running` has the paths of files that are being followed, and have not
    been read to their end. Their processes are not reported as killed, and nor are those that `run`
    marks as running.
    """
    if len(damage) > _MAX_DAMAGE_FINDINGS:
        omitted = len(damage) - _MAX_DAMAGE_FINDINGS
        damage = [*damage[:_MAX_DAMAGE_FINDINGS], f"Other files have problems too ({omitted:,})"]
    damaged = (
        _loss("damaged", f"{problem}. Everything that could be read is shown.", problem=problem)
        for problem in damage
    )
    killed = _killed_processes(run, interrupted, running)
    return [*_still_running(run), *killed, *_dropped_events(run), *damaged]


def losses_after_pass(
    run: Run, results: Sequence[ProcessResult], running: Collection[str]
) -> list[Finding]:
    """Return `losses`, including the damage that was found while the files were read."""
    damage = [f"{result.process.path} {result.damage}" for result in results if result.damage]
    interrupted = [result.process for result in results if result.interrupted and not result.damage]
    return losses(run, run.problems + damage, interrupted, running)


def duplicate_files(run: Run) -> list[Finding]:
    """Return a finding if a trace holds a process's file more than once."""
    copies = [duplicate for duplicate in run.duplicates if duplicate.is_in_one_trace]
    if not copies:
        return []
    message = f"{duplicates.describe(copies)}. Remove the copy or link from the trace."
    paths = [duplicate.path for duplicate in copies]
    return [finding("duplicate-files", "warning", "", message, files=paths)]


def unrecorded_workers(results: Sequence[ProcessResult]) -> list[Finding]:
    """Return a finding for each kind of worker that could not join the recording."""
    return [*_earlier_workers(results), *_subinterpreters(results)]


def folded_after_recording(results: Sequence[ProcessResult]) -> list[Finding]:
    """Return a finding if the totals of some workers include work from after the recording."""
    late = [result for result in results if result.folded_after_recording_ns]
    if not late:
        return []
    pids = [result.process.header.pid for result in late]
    after_ns = max(result.folded_after_recording_ns for result in late)
    message = (
        f"Workers ({name_pids(pids)}) kept working after the record() block ended, and up to "
        f"{duration(after_ns)} of that was folded into their totals. Stop the workers inside the "
        "block, or read the trace before giving them more work."
    )
    return [finding("folded-after-recording", "warning", "", message, pids=pids, after_ns=after_ns)]


def _subinterpreters(results: Sequence[ProcessResult]) -> list[Finding]:
    pids = [
        result.process.header.pid for result in results if fmt.SUBINTERPRETERS in result.metadata
    ]
    if not pids:
        return []
    message = (
        "The program used subinterpreters, in which annotations and waits are not recorded. Only "
        "the CPU time of their lines is sampled. To see the rest, use threads or processes."
    )
    return [finding("subinterpreters", "warning", "", message, pids=pids)]


def _earlier_workers(results: Sequence[ProcessResult]) -> list[Finding]:
    """Return a finding if workers were not recorded because they started before the recording."""
    prefix = fmt.EARLIER_WORKERS_KEY_PREFIX
    counts = (
        result.metadata.get(f"{prefix}{result.process.header.meta.get('token')}", "")
        for result in results
    )
    count = sum(
        int(text)
        for text in counts
        if text.isascii() and text.isdigit() and len(text) <= _MAX_COUNT_DIGITS
    )
    if not count:
        return []
    is_attached = any(result.process.header.meta.get("attached") for result in results)
    fix = "Attach to each of them" if is_attached else "Start them inside the record() block"
    message = (
        f"Worker processes that were already running when recording began ({count:,}) are not in "
        f"this trace. {fix}, or use `kprof run`."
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
    noun = _SPAN_NOUNS.get(label.category, "Kernel")
    words = _KOKKOS_WORDS if is_native else _PYTHON_WORDS
    if label.file == fmt.NVTX_FILE:
        noun, location, words = "NVTX range", "an unknown line", _NVTX_WORDS
        label = label._replace(file="")
    elif label.file:
        location = f"{short_path(label.file)}:{label.line}"
    else:
        location = "native code" if is_native else "an unknown place"
    message = template.format(
        span=f'{noun} "{label.name}"',
        location=location,
        times=f" ({count:,} times)" if count > 1 else "",
        **words,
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


def _still_running(run: Run) -> Iterator[Finding]:
    """Yield one finding if the program, or anything that it started, has not ended."""
    if not run.running:
        return
    pids = [launch.pid for launch in run.launches if launch.running and launch.pid]
    pids += [each.header.pid for each in run.processes if each.running and not each.is_worker]
    if pids:
        message = "The program is still running ({}), so times are counted up to now."
    else:
        message = "The program has ended, but left {} running."
    pids += [process.header.pid for process in run.processes if process.running]
    pids += [pid for launch in run.launches for pid in launch.left_running]
    pids = list(dict.fromkeys(pids))
    message = f"{message.format(name_pids(pids))} Run `kprof report` later to see the whole run."
    yield _loss("still-running", message, pids=pids)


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
        and not (process.running or process.path in running)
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
        yield _unclosed_finding(run, list(unclosed.values()))
    elif not running:
        yield from _killed_commands(run, last_files)


def _unclosed_finding(run: Run, processes: list[Process]) -> Finding:
    """Return the finding for killed processes whose exit status no launcher has recorded."""
    is_one = len(processes) == 1
    who = (
        f"{_process_name(run, processes[0])} was" if is_one else f"{len(processes)} processes were"
    )
    exits = exit_times(run)
    watched = {launch.key[:2] for launch in run.launches}  # each trace and host with a launcher
    if all(
        each.header.heartbeat_ns or exits[each.path] or each.key[:2] in watched
        for each in processes
    ):
        until = "the moment when kprof last saw the program running"
    else:
        until = (
            "the last record, and how long the program ran after that is unknown. Under "
            "`kprof run`, a kill is timed to within a second"
        )
    is_elsewhere = any(each.host != host_name() and not exits[each.path] for each in processes)
    doubt = ", or had not ended on another host" if is_elsewhere else ""
    return _loss(
        "killed",
        f"{who} killed{doubt}. Times are counted up to {until}.",
        pids=[process.header.pid for process in processes],
        hosts=[process.host for process in processes],
    )


def _killed_commands(run: Run, keys_with_files: Collection[object]) -> Iterator[Finding]:
    """Yield a finding if a command with no file, such as a shell, was killed with its launcher."""
    killed = [
        launch
        for launch in run.launches
        if launch.pid and launch.end_ns is None and not launch.running
        if launch.key not in keys_with_files and is_on_this_host(launch)
    ]
    if killed:
        message = (
            "The program was killed, and so was `kprof run`. Times are counted up to the "
            "moment when it last saw the program running."
        )
        pids, hosts = [launch.pid for launch in killed], [launch.host for launch in killed]
        yield _loss("killed", message, pids=pids, hosts=hosts)


def _process_name(run: Run, process: Process) -> str:
    has_other_hosts = any(other.host != process.host for other in run.processes)
    host = f" on {process.host}" if has_other_hosts else ""
    rank = "" if process.rank is None else f" (rank {process.rank})"
    return f"Process {process.header.pid}{host}{rank}"


def _dropped_events(run: Run) -> Iterator[Finding]:
    """Yield one finding if any process dropped events or samples, naming every cause."""
    headers = [process.header for process in run.processes]
    dropped = sum(header.dropped for header in headers)
    full = [process for process in run.processes if process.header.is_full]
    if not (dropped or full):
        return
    causes = sorted({describe_full_file(process.header.loss_causes) for process in full})
    if any(header.loss_causes & fmt.LOSS_TOO_DEEP for header in headers):
        causes.append(_TOO_DEEP)
    reasons = ". Also, ".join(causes) or "the cause is unknown"
    stopped = [process for process in full if process.header.lost_from_ns is not None]
    if dropped:
        message = f"{dropped:,} events were dropped, so counts and times are too low: {reasons}."
    else:
        message = f"No event was dropped, but other records, such as samples, were: {reasons}."
    stopped_ns = None
    if full := stopped or full:
        first = min(full, key=lambda process: process.header.loss_ns + process.shift_ns)
        start_ns = min([run.start_ns, *(launch.start_ns for launch in run.launches)])
        stopped_ns = first.header.loss_ns + first.shift_ns - start_ns
        message += f" {'Recording' if stopped else 'Sampling'} stopped at {duration(stopped_ns)}"
        if len({process.key for process in run.processes}) > 1:
            message += f" in process {first.header.pid}"
        message += f", and later in {len(full) - 1:,} more." if len(full) > 1 else "."
    yield _loss("dropped", message, count=dropped, stopped_ns=stopped_ns)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _loss(code: str, message: str, **data: Any) -> Finding:
    return finding(code, "error", "", message, **data)
