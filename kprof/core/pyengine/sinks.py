"""Sinks, which are the open trace files, and the table of labels that they share."""

import contextlib
import errno
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

from kprof.common.forks import after_fork
from kprof.core.pyengine import state
from kprof.core.pyengine.gate import Gate
from kprof.core.pyengine.usage import Meter
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.selection import Selection
from kprof.tracefile.writer import FileWriter, Record

#: A label with its id. NO_LABEL, with the id 0, is for events that happen while no sink is open.
InternedLabel: TypeAlias = tuple[int, Label | None]
NO_LABEL: InternedLabel = (0, None)

_Metadata: TypeAlias = tuple[str, str]  # a key and its value

_NO_LOCK = contextlib.nullcontext()

_pid = os.getpid()
_lock = threading.RLock()  # `_follow_fork` replaces it, possibly before any fork handler has run
# {index: (since, file)}. It is replaced and never modified, so a loop over it is always safe.
_sinks: dict[int, tuple[int, FileWriter]] = {}
_gates: dict[FileWriter, Gate] = {}  # one for each sink; it too is replaced and never modified
# Holds 0 if no pause needs attention. With one recording, this is its file's pause flag.
_pause_flag: Sequence[int] = (0,)
_labels: dict[Label, tuple[int, Label]] = {}
_label_ids = itertools.count(1)
# (record, after, upto) for each record that is yet to be written. A finalizer or a signal handler
# can emit in the middle of a write, and its records must wait for that write to finish.
_waiting: deque[tuple[Record | _Metadata, int, int]] = deque()
_writing = False
_meter = Meter()
_measuring = False


def intern(label: Label) -> tuple[int, Label]:
    """Return a label's id and its stored copy. Past the limit, new names share one label."""
    if label not in _labels and len(_labels) >= fmt.MAX_LABELS:
        label = label.overflowed()
    interned = _labels.get(label)
    if interned is None:
        interned = _labels.setdefault(label, (next(_label_ids), label))
    return interned


def live_epoch() -> int:
    """Return the epoch of an event that happens now, or 0 if paused or nothing is watching."""
    if _pause_flag[0] and _follow_pause_flags():
        return 0
    return state.epoch if (state.recording or state.listening) and not state.paused else 0


def _follow_pause_flags() -> bool:
    """Pause and resume sinks as `kprof pause` asks. Return whether every watcher is now paused."""
    if not _may_lock():
        return False
    with _lock:
        return _update_gates()  # no loop directly under the lock; see `_write_waiting`


def _update_gates() -> bool:
    """Do the work of `_follow_pause_flags`. The caller holds the lock."""
    global _pause_flag
    gates = list(_gates.values())
    for gate in gates:
        gate.set_paused(gate.is_asked_to_pause())
    if len(gates) == 1 and not gates[0].is_paused:
        _pause_flag = gates[0].file.pause_flag or (1,)
    else:
        _pause_flag = (len(gates),)
    return not state.listening and all(gate.is_paused for gate in gates)


def write(
    kind: int,
    flags: int,
    label: InternedLabel,
    context: int,
    upto: int,
    event_id: int = 0,
    fields: tuple[tuple[int, int], ...] = (),
    after: int = 0,
    stack: list[Any] | None = None,
    frame: object = None,
    mentioned: tuple[InternedLabel, ...] = (),
) -> int:
    """Stamp a record, write it to each sink with `after < since <= upto`, and return its time.

    `mentioned` has the labels that the record's fields refer to.

    If `stack` is given, `frame` is pushed on it or, if `frame` is None, its top is popped. That is
    done here so that an interrupt cannot leave the stack and the file inconsistent: Python runs
    signal handlers only at calls and loops, and there is none between queuing the record and
    changing the stack. That is also why this uses `+=` and `del`, and not `append` and `pop`.
    """
    global _waiting
    should_write = bool(_sinks) and _may_lock()
    with _lock if should_write else _NO_LOCK:
        time_ns = state.clock()
        if should_write:
            record = Record(kind, flags, *label, time_ns, context, event_id, fields, mentioned)
            _waiting += [(record, after, upto)]
        if stack is not None and frame is not None:
            stack += [frame]
        elif stack is not None:
            del stack[-1]
        if should_write:
            _write_waiting()
    return time_ns


def _write_waiting() -> None:
    """Write the waiting records, unless this thread is in the middle of doing so."""
    global _writing
    if _writing:
        return
    try:
        _writing = True
        # The loops are in a function of their own. Python 3.13 and 3.14 leave some backward jumps
        # out of the enclosing `try` or `with`, so an interrupt there would skip the clean-up.
        _drain_waiting()
    finally:
        _writing = False


def _drain_waiting() -> None:
    """Write each waiting record. It is removed only once written, in case of an interrupt."""
    while _waiting:
        record, after, upto = _waiting[0]
        for since, file in _sinks.values():
            if not after < since <= upto:
                continue
            if not isinstance(record, Record):
                file.write_meta(*record)
            elif (gate := _gates[file]).takes_all or gate.takes(record, upto):
                file.write(record)
            if file.has_grown:
                file.has_grown = False
                update_usage(False)
        del _waiting[0]


def _may_lock() -> bool:
    """Prepare for a write, and return whether it is safe to wait for `_lock`."""
    _follow_fork()
    if not sys.is_finalizing():
        return True
    # At shutdown, a daemon thread may have been stopped for good while it held the lock.
    return _lock.acquire(blocking=False)


def drop_span() -> None:
    """Count as dropped the begin and the end of a span that is nested too deeply to record."""
    if live_epoch() and _may_lock():
        with _lock:
            for _, file in _sinks.values():
                file.drop(2, fmt.LOSS_TOO_DEEP)


def write_meta(key: str, value: str) -> None:
    """Write a metadata key and value, such as a library's version, to each sink that has a file."""
    with _lock:
        newest = max((since for since, _ in _sinks.values()), default=0)
        _waiting.append(((key, value), 0, newest))
        _write_waiting()


def update_usage(even_if_recent: bool) -> None:
    """Measure the process's resource usage if that is due, and write it in each file."""
    global _measuring
    if not (_sinks and (even_if_recent or _meter.is_due()) and _may_lock()):
        return
    with _lock:
        files = {index: file for index, (_, file) in _sinks.items() if file.takes_usage}
        if _measuring or state.clock_name() == "manual" or not (files or even_if_recent):
            return  # a worker's measurement stays due until it has a file
        try:
            _measuring = True  # a signal handler or a finalizer can emit in the meantime
            _meter.measure()
            for index, file in files.items():
                file.write_usage(_meter.share_of(index))
        finally:
            _measuring = False


def end_thread_usage() -> None:
    """Read the calling thread's times for the last time. The kernel discards them as it ends."""
    if _sinks and _may_lock():
        with _lock:
            if _meter.end_thread():
                update_usage(True)


def open_sink(
    prefix: bytes,
    meta: bytes,
    max_size: int,
    worker: bool,
    filters: tuple[bytes, bytes, bytes] = (b"", b"", b""),
    totals_only: bool = False,
) -> int:
    """Open a sink whose file is `prefix-PID-NONCE.kpt`, and return its index.

    `meta` is the header's JSON, and `max_size` the file's limit in bytes. A worker's file is not
    created until its first event. `filters` has the patterns of `--only` and of `--exclude`, one on
    each line, and the path of the marker that exists during a `kprof pause`. With `totals_only`,
    the file is folded from the start.
    """
    global _gates
    *pattern_lists, pause_marker = filters
    only, exclude = (
        tuple(filter(None, text.decode("utf-8", "surrogatepass").split("\n")))
        for text in pattern_lists
    )
    with _lock:
        free_indexes = [index for index in range(fmt.MAX_SINKS) if index not in _sinks]
        if not free_indexes:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        flags = (fmt.FILE_WORKER if worker else 0) | (fmt.FILE_TOTALS_ONLY if totals_only else 0)
        file = _new_file(prefix, meta, max_size, flags)
        file.pause_marker = pause_marker
        _meter.start(free_indexes[0])
        if not worker:
            file.create()
        _gates = {**_gates, file: Gate(file, Selection(only, exclude))}
        _set_sinks({**_sinks, free_indexes[0]: (state.next_epoch(), file)})
        return free_indexes[0]


def set_ending(index: int, ending: int) -> None:
    """Write in the header when and how the recording ended: STOPPED or EXITED."""
    with _lock:
        _write_waiting()  # an interrupt may have left records waiting
        update_usage(True)
        _sinks[index][1].set_ending(ending)


def close_sink(index: int) -> None:
    """Close a sink's file, and free its index."""
    with _lock:
        _, file = _sinks[index]
        _set_sinks({other: sink for other, sink in _sinks.items() if other != index})
        file.close()


def _new_file(prefix: bytes, meta: bytes, max_size: int, flags: int) -> FileWriter:
    flags = flags & ~fmt.FILE_PAUSED | (fmt.FILE_PAUSED if state.paused else 0)
    return FileWriter(prefix, meta, max_size, flags, state.now)


def _set_sinks(sinks: dict[int, tuple[int, FileWriter]]) -> None:
    global _sinks, _gates, _pause_flag
    _sinks = sinks
    _gates = {file: _gates[file] for _, file in sinks.values()}
    _pause_flag = (len(sinks),)  # the next event looks at each sink's own flag
    state.recording = bool(sinks)


def _follow_fork() -> None:
    """If this is a newly forked child, give it files of its own.

    Every write calls this too, since a finalizer can emit before the fork handlers have run.
    """
    global _pid, _lock, _writing, _meter, _measuring, _gates
    if _pid == os.getpid():
        return
    # The calls come first, so that no signal handler runs between the assignments.
    pid, lock, meter = os.getpid(), threading.RLock(), Meter()
    _pid = pid
    _lock = lock
    _meter = meter
    _writing = _measuring = False
    _waiting.clear()
    inherited = {index: file for index, (_, file) in _sinks.items()}
    new_sinks = {}
    for index, file in inherited.items():
        new_file = _new_file(file.prefix, file.meta, file.max_size, file.flags | fmt.FILE_WORKER)
        new_file.pause_marker = file.pause_marker
        _gates = {**_gates, new_file: Gate(new_file, _gates[file].patterns)}
        new_sinks[index] = (state.next_epoch(), new_file)
    _set_sinks(new_sinks)
    for file in inherited.values():
        file.close()


after_fork(_follow_fork)
