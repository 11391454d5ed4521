"""Starting and stopping recordings in this process, and making its workers join them."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from kprof import integrations
from kprof.common.console import notify
from kprof.common.forks import after_fork
from kprof.core import sinks, tasks
from kprof.core.backend import announce_fallback
from kprof.core.options import RecordingOptions
from kprof.integrations import pools
from kprof.integrations.imports import when_imported
from kprof.runtime import finisher, sources
from kprof.tracefile.directory import staging
from kprof.tracefile.errors import TraceError


class _Running(NamedTuple):
    """A recording that is running in this process."""

    stack: ExitStack  # closing it stops the recording
    main_pid: int | None  # the process that started it; None if it was joined as a worker


_running: dict[RecordingOptions, _Running] = {}
_joined_description = ""  # the last description of a parent's recordings that was applied


def new_token() -> str:
    """Return a value for `RecordingOptions.token`."""
    return os.urandom(4).hex()


def start(options: RecordingOptions, worker: bool) -> None:
    """Start a recording's sources, and open this process's trace file.

    `worker` says that another process started the recording. If a step fails, the earlier steps
    are undone.
    """
    if not options.attached:  # `kprof attach` says it, on its own stderr
        announce_fallback()
    sources.prepare(options)
    with ExitStack() as stack:  # its callbacks run from the last to the first
        sources.start(stack, options, worker, needs_open_file=False)
        stack.callback(_stop_inviting_if_idle)
        stack.callback(lambda: tasks.set_wanted("recordings", bool(sinks.open_recordings())))
        tasks.set_wanted("recordings", True)
        sinks.start(options, worker)
        stack.callback(sinks.stop, options)
        stack.callback(sources.flush, needs_open_file=False)
        if not worker:
            integrations.write_library_versions()
        if not options.attached:
            _invite_workers()
        sources.start(stack, options, worker, needs_open_file=True)
        stack.callback(sources.flush, needs_open_file=True)
        _running[options] = _Running(stack.pop_all(), None if worker else os.getpid())


def stop(options: RecordingOptions) -> None:
    """Flush and stop a recording's sources, and close this process's trace file."""
    _running.pop(options).stack.close()


def started_here(options: RecordingOptions) -> bool:
    """Return whether this process started the recording, rather than joined or inherited it."""
    running = _running.get(options)
    return running is not None and running.main_pid == os.getpid()


def gather_at_exit(stage: staging.StagingFolder) -> Callable[[], None]:
    """Have a staging folder's files moved into the trace at exit. Return the callback for that."""
    callback = functools.partial(_gather, stage)
    sinks.after_exit.append(callback)
    return callback


def finish_at_exit(options: RecordingOptions) -> Callable[[], None] | None:
    """Have a running recording's trace finished at exit, if it is sampled. Return that callback.

    Call this after `gather_at_exit`, since the files must be in the trace by then.
    """
    if not finisher.is_needed(options):
        return None
    callback = functools.partial(finisher.finish, options)
    sinks.after_exit.append(callback)
    return callback


def _gather(stage: staging.StagingFolder) -> None:
    try:
        stage.gather()
    except TraceError as error:
        notify(str(error))


def join(description: str, as_rank: bool = False) -> None:
    """Join the recordings in a parent's `sinks.describe()`, and leave any others of a parent's.

    With `as_rank`, this process is one of a job's main processes and not a worker. It then gets
    tokens of its own, which keep its samples and its workers apart from those of other ranks.
    After an exec, the "parent" is this same process, which stays the main process if it was.
    """
    global _joined_description
    _joined_description = description
    wanted, paused = sinks.read_description(description)
    if as_rank:
        wanted = [options._replace(token=new_token()) for options in wanted]
    wanted_ids = {options.id for options in wanted}
    for options in sinks.open_recordings():
        if options.id not in wanted_ids and not started_here(options):
            stop(options)
    sinks.set_paused(paused)
    open_ids = {options.id for options in sinks.open_recordings()}
    own_tokens = sinks.tokens_from_before_exec(description)
    for options in wanted:
        if options.id not in open_ids:
            start(options, worker=not (as_rank or options.token in own_tokens))


class _Invitation:
    """An object that, when a worker unpickles it, makes the worker join this process's recordings.

    One is pickled with each new multiprocessing worker, and with each task of an executor. The
    environment variable is not enough: a fork server keeps the environment that it started with.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        # An expression and not a reference to `accept`, since the worker's Python may lack kprof.
        call = f"__import__('kprof.recording').recording._accept({sinks.describe()!r})"
        return eval, (f"__import__('importlib.util').util.find_spec('kprof') and {call}", {})


def accept(description: str) -> _Invitation:
    """Unpickle an invitation: join the recordings described, unless nothing has changed.

    The result takes the invitation's place, so that the worker's own workers are invited in turn.
    """
    try:
        if description != _joined_description:
            join(description)
    except Exception as error:  # an exception here would kill the worker, and break its executor
        notify(f"not recording: {error}")
    return _Invitation()


def _invite_workers() -> None:
    when_imported("multiprocessing.process", _invite_multiprocessing_workers)
    pools.send_with_tasks(_Invitation)
    pools.note_subinterpreters()


def _stop_inviting_if_idle() -> None:
    with sinks.lock:  # another thread may be starting a recording
        if not sinks.inherited_recordings():
            when_imported("multiprocessing.process", None)
            pools.cancel_pending_patches()


def _invite_multiprocessing_workers(process_module: Any) -> None:
    # Each new `Process` copies this dictionary, and is pickled with it.
    process_module.current_process()._config["kprof"] = _Invitation()


def _mark_joined_after_fork() -> None:
    """A forked worker has its parent's recordings already, so it need not join them again.

    Joining at its first task would undo a `pause()` that its initialiser had called.
    """
    global _joined_description
    _joined_description = sinks.describe()


after_fork(_mark_joined_after_fork)
