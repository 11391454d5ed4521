"""The recordings that this process writes to, and passing them on to the processes it starts."""

import atexit
import errno
import json
import os
import sys
import threading
from collections.abc import Callable

from kprof._version import __version__
from kprof.core import calibration, kokkos, stopping
from kprof.core.backend import engine
from kprof.core.options import POSITIONAL_FIELDS
from kprof.core.options import RecordingOptions as RecordingOptions
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import host
from kprof.tracefile.errors import TraceError

INHERITED = "_KPROF_INHERITED"


lock = threading.RLock()
_open: dict[RecordingOptions, int] = {}
_paused = False
_span_ns: dict[str, int] = {}  # measured once, and passed on to workers
#: Called at exit, once the files say that this process has ended.
after_exit: list[Callable[[], None]] = []


def calibrate(folder: str, memory: bool = False) -> None:
    with lock:
        if not (_span_ns or _open or engine.clock_name() == "manual"):
            _span_ns.update(calibration.measure(folder))
        if memory and _span_ns and "array" not in _span_ns and not engine.watching_blocks():
            _span_ns.update(calibration.measure_arrays(folder))


def start(target: RecordingOptions, worker: bool) -> None:
    manual = engine.clock_name() == "manual"
    meta = {
        "host": host.host_name(),
        "rank": host.rank_and_size()[0],
        "ranks": host.rank_and_size()[1],
        "claim": target.claim,
        "token": target.token,
        "command": sys.orig_argv,
        "engine": engine.NAME,
        "memory": target.memory and engine.NAME == "c",
        "span_ns": {} if manual else _span_ns,
        "clock": engine.clock_name(),
        "clock_domain": f"manual {os.getpid()}" if manual else host.clock_domain(),
        "versions": {"kprof": __version__, "python": sys.version.split()[0]},
    }
    prefix = os.fsencode(host.file_prefix(target.place))
    with lock:
        try:
            index = engine.open_sink(prefix, json.dumps(meta).encode(), target.max_size, worker)
        except OSError as error:
            if error.errno == errno.EBUSY:
                message = f"{fmt.MAX_SINKS} recordings are running already; stop one first"
            else:
                message = f"cannot write in {target.place}: {error.strerror}; choose another path"
            raise TraceError(message) from None
        if target.memory:
            engine.watch_blocks(index, True)
        engine.repeat_kokkos_notes()
        _open[target] = index
        _export()


def stop(target: RecordingOptions) -> None:
    stopping.settle()
    if target.auto:
        kokkos.notice_if_missed()
    with lock:
        index = _open.pop(target)
        engine.set_ending(index, fmt.STOPPED)
        engine.close_sink(index)
        _export()


def targets() -> list[RecordingOptions]:
    return list(_open)


def pause() -> None:
    """Stop emitting events, on every thread, until `resume`. Spans that are open still end."""
    set_paused(True)


def resume() -> None:
    """Emit events again, however many times `pause` was called."""
    set_paused(False)


def is_paused() -> bool:
    return _paused


def set_paused(paused: bool) -> None:
    global _paused
    with lock:
        engine.set_paused(paused)  # every time: a Kokkos program can pause the engine too
        if paused != _paused:
            _paused = paused
            if _open:
                _export()


def describe() -> str:
    """Return what a worker needs to join this process's recordings."""
    facts = {"paused": _paused, "span_ns": _span_ns, "rank": host.rank_and_size()}
    return json.dumps({**facts, "targets": [one[:POSITIONAL_FIELDS] for one in targets()]})


def adopt(description: str) -> tuple[list[RecordingOptions], bool]:
    """Return the targets in a description, and whether they are paused. Keep its costs."""
    data = json.loads(description)
    _span_ns.update(data["span_ns"])
    return [RecordingOptions(*fields) for fields in data["targets"]], bool(data["paused"])


def is_new_rank(description: str) -> bool:
    """Whether the process described is a launcher, such as torchrun, and this one of its ranks."""
    rank, size = host.rank_and_size()
    # A program may set RANK for itself while it records. Its helpers are no ranks for that.
    is_helper = any(
        word.startswith(("from multiprocessing.", "from joblib.", "joblib.", "from loky.", "loky."))
        for word in sys.orig_argv
    )
    theirs = json.loads(description).get("rank")
    return rank is not None and size is not None and theirs != [rank, size] and not is_helper


def _export() -> None:
    kokkos.pass_on(targets(), _paused)
    if _open:
        os.environ[INHERITED] = describe()
    else:
        os.environ.pop(INHERITED, None)


@atexit.register
def _note_exit() -> None:
    """The files stay open: finalizers and daemon threads may emit yet."""
    stopping.settle()
    if any(target.auto for target in targets()):
        kokkos.notice_if_missed()
    with lock:
        for target, index in _open.items():
            if target.memory:  # finalisation frees even what the program leaked
                engine.watch_blocks(index, False)
            engine.set_ending(index, fmt.EXITED)
    for action in after_exit:
        action()


def _reset_lock() -> None:
    global lock
    lock = threading.RLock()
    after_exit.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
