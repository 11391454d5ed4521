"""The open recordings' files, and the labels that they share."""

import contextlib
import errno
import itertools
import os
import sys
import threading
from collections import deque
from typing import Any

from kprof.core.pyengine import state
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.writer import FileWriter, Record

NO_LABEL: tuple[int, Label | None] = (0, None)

_NO_LOCK = contextlib.nullcontext()

_pid = os.getpid()
_lock = threading.RLock()
_sinks: dict[int, tuple[int, FileWriter]] = {}  # replaced, never changed: {index: (since, file)}
_labels: dict[Label, tuple[int, Label]] = {}
_label_ids = itertools.count(1)
# A finalizer or a signal handler can emit in the middle of a write. Its records wait here.
_waiting: deque[tuple[Record, int, int]] = deque()
_writing = False


def intern(label: Label) -> tuple[int, Label]:
    """Return the id of a label, and the label that is stored for it."""
    if label not in _labels and len(_labels) >= fmt.MAX_LABELS:
        label = label.overflowed()
    return _labels.get(label) or _labels.setdefault(label, (next(_label_ids), label))


def write(
    kind: int,
    flags: int,
    label: tuple[int, Label | None],
    context: int,
    upto: int,
    event_id: int = 0,
    fields: tuple[tuple[int, int], ...] = (),
    after: int = 0,
    stack: list[Any] | None = None,
    frame: object = None,
    mentioned: tuple[tuple[int, Label | None], ...] = (),
) -> int:
    """Stamp a record, write it to each sink with `after < since <= upto`, and return its time.

    `stack` gains `frame`, or else loses its top, in the same step: Python runs signal handlers only
    at calls and loops, so an interrupt cannot leave the stack and the file at odds.
    """
    global _writing, _waiting
    writes = bool(_sinks) and _may_lock()
    with _lock if writes else _NO_LOCK:
        time_ns = state.now()
        if writes:
            record = Record(kind, flags, *label, time_ns, context, event_id, fields, mentioned)
            _waiting += [(record, after, upto)]
        if stack is not None and frame is not None:
            stack += [frame]
        elif stack is not None:
            del stack[-1]
        if writes and not _writing:
            try:
                _writing = True
                _drain()
            finally:
                _writing = False
    return time_ns


def _drain() -> None:
    while _waiting:
        record, after, upto = _waiting[0]
        for since, file in _sinks.values():
            if after < since <= upto:
                file.write(record)
        del _waiting[0]


def _may_lock() -> bool:
    _follow_fork()
    if not sys.is_finalizing():
        return True
    return _lock.acquire(blocking=False)  # a daemon thread may have been stopped holding it


def drop_span() -> None:
    """Count the two events of a span that is too deep to record."""
    if state.live_epoch() and _may_lock():
        with _lock:
            for _, file in _sinks.values():
                file.drop(2, fmt.LOSS_TOO_DEEP)


def write_meta(key: str, value: str) -> None:
    """Note a fact about this process, such as a library's version."""
    with _lock:
        for _, file in _sinks.values():
            file.write_meta(key, value)


def open_sink(prefix: bytes, meta: bytes, max_size: int, worker: bool) -> int:
    """Start writing `prefix-PID-NONCE.kpt`. A worker's file is made at its first event."""
    with _lock:
        free = [index for index in range(fmt.MAX_SINKS) if index not in _sinks]
        if not free:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        file = _new_file(prefix, meta, max_size, worker)
        if not worker:
            file.create()
        _replace({**_sinks, free[0]: (state.next_epoch(), file)})
        return free[0]


def set_ending(index: int, ending: int) -> None:
    """Note in the header that the recording ended in good order."""
    with _lock:
        if not _writing:
            _drain()  # what an interrupt left behind
        _sinks[index][1].set_ending(ending)


def close_sink(index: int) -> None:
    with _lock:
        _, file = _sinks[index]
        _replace({other: sink for other, sink in _sinks.items() if other != index})
        file.close()


def _new_file(prefix: bytes, meta: bytes, max_size: int, worker: bool) -> FileWriter:
    flags = fmt.FILE_WORKER * worker | fmt.FILE_PAUSED * state.paused
    return FileWriter(prefix, meta, max_size, flags, state.now)


def _replace(sinks: dict[int, tuple[int, FileWriter]]) -> None:
    global _sinks
    _sinks = sinks
    state.recording = bool(sinks)


def _follow_fork() -> None:
    """Give a forked child files of its own. Finalizers can emit before the fork handlers run."""
    global _pid, _lock, _writing
    if _pid == os.getpid():
        return
    _pid, _lock, _writing = os.getpid(), threading.RLock(), False
    _waiting.clear()
    inherited = {index: file for index, (_, file) in _sinks.items()}
    _replace(
        {
            index: (state.next_epoch(), _new_file(file.prefix, file.meta, file.max_size, True))
            for index, file in inherited.items()
        }
    )
    for file in inherited.values():
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_follow_fork)
