"""This process's sinks: one open trace file for each running recording.

This module also holds the pause state, and the description of the recordings that child processes
read in order to join them. kprof/runtime/lifecycle.py decides when sinks open and close.
"""

import atexit
import errno
import json
import os
import sys
from collections.abc import Callable

from kprof._version import __version__
from kprof.common.forks import after_fork, fork_safe_lock
from kprof.core import calibration, kokkos
from kprof.core.backend import engine
from kprof.core.options import RecordingOptions, decode_for_child, encode_for_child
from kprof.tracefile import layout as fmt
from kprof.tracefile import pauses
from kprof.tracefile.directory import host
from kprof.tracefile.errors import TraceError

#: The environment variable that holds `describe()` while a recording is running.
INHERITED = "_KPROF_INHERITED"

# How an argument on the command line of a multiprocessing or joblib worker begins.
_WORKER_ARGUMENTS = ("from multiprocessing.", "from joblib.", "joblib.", "from loky.", "loky.")

#: Guards this module's state, and the hooks that sources install.
lock = fork_safe_lock()
#: Called at exit, while events can still be recorded.
before_exit: list[Callable[[], None]] = []
#: Called at exit, once the trace files are marked as ended. A forked child starts with none.
after_exit: list[Callable[[], None]] = []

_sink_indices: dict[RecordingOptions, int] = {}  # the engine's index of each recording's sink
_main_processes: dict[str, str] = {}  # by token: the `_identity` of the recording's main process
_paused = False
_span_ns: dict[str, int] = {}  # the overhead of each kind of span; workers inherit it


def calibrate(folder: str, memory: bool = False) -> None:
    """Measure kprof's overhead, if it is not yet known, using a temporary file in `folder`.

    With `memory`, also measure the overhead of recording an array. A measurement is skipped if a
    running recording would receive its events.
    """
    if engine.clock_name() == "manual":
        return
    with lock:
        if not (_span_ns or _sink_indices):
            _span_ns.update(calibration.measure_spans(folder))
        if memory and _span_ns and "array" not in _span_ns and not engine.watching_blocks():
            _span_ns.update(calibration.measure_arrays(folder))


def start(options: RecordingOptions, worker: bool) -> None:
    """Open this process's trace file for a recording, or raise TraceError."""
    metadata = json.dumps(_header_metadata(options)).encode()
    prefix = os.fsencode(host.file_prefix(options.write_folder))
    only, exclude = (
        "\n".join(patterns).encode("utf-8", "surrogatepass") for patterns in options.selection
    )
    marker = os.fsencode(pauses.marker_path(options.folder, os.path.basename(os.fsdecode(prefix))))
    filters = (only, exclude, marker)
    with lock:
        try:
            index = engine.open_sink(
                prefix, metadata, options.max_size, worker, filters, options.totals_only
            )
        except OSError as error:
            if error.errno == errno.EBUSY:
                message = f"{fmt.MAX_SINKS} recordings are running already; stop one first"
            else:
                message = (
                    f"cannot write in {options.write_folder}: {error.strerror}; choose another path"
                )
            raise TraceError(message) from None
        if options.memory:
            engine.watch_blocks(index, True)
        engine.rewrite_kokkos_metadata()
        _sink_indices[options] = index
        if not worker:
            _main_processes[options.token] = _identity()
        _update_environment()


def _header_metadata(options: RecordingOptions) -> dict[str, object]:
    is_manual_clock = engine.clock_name() == "manual"  # as tests use
    rank, ranks = host.rank_and_size()
    return {
        "host": host.host_name(),
        "rank": rank,
        "ranks": ranks,
        "claim": options.claim,
        "token": options.token,
        **({"attached": True} if options.attached else {}),
        "command": sys.orig_argv,
        "engine": engine.NAME,
        "memory": options.memory and engine.NAME == "c",
        "lines": options.lines,
        "sample": options.sample,
        **{key: patterns for key, patterns in options.selection._asdict().items() if patterns},
        "pausable": True,
        "span_ns": {} if is_manual_clock else _span_ns,
        "clock": engine.clock_name(),
        "clock_domain": f"manual {os.getpid()}" if is_manual_clock else host.clock_domain(),
        "versions": {"kprof": __version__, "python": sys.version.split()[0]},
    }


def stop(options: RecordingOptions) -> None:
    """Mark a recording's trace file as stopped, and close it."""
    if options.auto and not options.attached:
        kokkos.notify_if_unrecorded()
    with lock:
        index = _sink_indices.pop(options)
        _main_processes.pop(options.token, None)
        engine.set_ending(index, fmt.STOPPED)
        engine.close_sink(index)
        _update_environment()


def open_recordings() -> list[RecordingOptions]:
    """Return the recordings that this process is writing to, oldest first."""
    return list(_sink_indices)


def inherited_recordings() -> list[RecordingOptions]:
    """Return the open recordings that child processes join, which is all but an attached one."""
    return [options for options in open_recordings() if not options.attached]


def index_of(options: RecordingOptions) -> int:
    """Return the engine's index of a recording's sink."""
    return _sink_indices[options]


def pause() -> None:
    """Stop emitting events, on every thread, until `resume`. Spans that are open still end."""
    set_paused(True)


def resume() -> None:
    """Emit events again, however many times `pause` was called."""
    set_paused(False)


def is_paused() -> bool:
    return _paused


def set_paused(paused: bool) -> None:
    """Pause or resume this process. Workers that it starts from now on begin in the same state."""
    global _paused
    with lock:
        engine.set_paused(paused)  # even if unchanged here: a Kokkos program can pause the engine
        if paused != _paused:
            _paused = paused
            if _sink_indices:
                _update_environment()


def describe() -> str:
    """Return, as JSON, what a child process needs in order to join this process's recordings.

    Other versions of kprof read it, so keys may be added but never changed. "targets" has each
    recording's positional fields, and "options" has, in the same order, its other options by name.
    "main", if present, identifies the main process of each recording, by its token.
    """
    encoded = [encode_for_child(options) for options in inherited_recordings()]
    description: dict[str, object] = {
        "paused": _paused,
        "span_ns": _span_ns,
        "rank": host.rank_and_size(),
        "targets": [positional for positional, _ in encoded],
        "options": [named for _, named in encoded],
    }
    if _main_processes:
        description["main"] = _main_processes
    return json.dumps(description)


def tokens_from_before_exec(description: str) -> set[str]:
    """Return the tokens of the described recordings that this very process started before exec."""
    main_processes = json.loads(description).get("main", {})
    return {token for token, identity in main_processes.items() if identity == _identity()}


def _identity() -> str:
    """Return a name for this process that exec does not change."""
    return f"{host.host_name()} {os.getppid()} {os.getpid()}"


def read_description(description: str) -> tuple[list[RecordingOptions], bool]:
    """Return the recordings in a parent's `describe()`, and whether the parent is paused.

    This also adopts the parent's measurements of overhead, so that a worker need not repeat them.
    """
    data = json.loads(description)
    _span_ns.update(data["span_ns"])
    positional = data["targets"]
    named = data.get("options", [{}] * len(positional))  # older versions lack the key
    recordings = [decode_for_child(*pair) for pair in zip(positional, named, strict=True)]
    return recordings, bool(data["paused"])


def is_new_rank(description: str) -> bool:
    """Return whether this is a rank that the described parent, such as torchrun, started."""
    rank, size = host.rank_and_size()
    if rank is None or size is None:
        return False
    # A program may set RANK for itself while it records. That does not make its workers ranks.
    if any(argument.startswith(_WORKER_ARGUMENTS) for argument in sys.orig_argv):
        return False
    return bool(json.loads(description).get("rank") != [rank, size])


def _update_environment() -> None:
    """Publish the current recordings and pause state to the processes that start from now on."""
    recordings = inherited_recordings()
    kokkos.export_recordings(recordings, _paused)
    if recordings:
        os.environ[INHERITED] = describe()
    else:
        os.environ.pop(INHERITED, None)


@atexit.register
def _mark_exit() -> None:
    """Mark the trace files as ended. They stay open, as finalizers and daemon threads can emit."""
    for callback in before_exit:
        callback()
    if any(options.auto for options in inherited_recordings()):
        kokkos.notify_if_unrecorded()
    with lock:
        for options, index in _sink_indices.items():
            if options.memory:  # Python's shutdown frees even leaked arrays, which would hide leaks
                engine.watch_blocks(index, False)
            engine.set_ending(index, fmt.EXITED)
    for callback in after_exit:
        callback()


after_fork(after_exit.clear)
