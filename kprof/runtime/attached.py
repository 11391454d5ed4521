"""A recording that `kprof attach` starts in this process, from a thread of its own.

kprof/launcher/attach/bootstrap.py calls this. It may be from another version of kprof, so the
public names here must stay. Only this process is recorded, since nothing would stop its workers.
"""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from kprof.common.forks import after_fork, fork_safe_lock
from kprof.core import backend, sinks
from kprof.core.backend import engine
from kprof.core.options import RecordingOptions, from_environment
from kprof.integrations import lines, pools
from kprof.integrations.patches import Patches
from kprof.runtime import lifecycle

_starting = fork_safe_lock()  # two commands can attach at once


class AlreadyRecording(Exception):
    """This process is being recorded. The message is the trace's folder."""


def check_not_recording() -> None:
    """Raise `AlreadyRecording` if any recording is running in this process."""
    if recordings := sinks.open_recordings():
        raise AlreadyRecording(recordings[0].folder)


def engine_problem() -> str:
    """Return why the C engine is not in use, for the command to print, or ""."""
    return backend.fallback_reason or ""


def start(settings: Mapping[str, Any], script_name: str) -> Callable[[], None]:
    """Start recording, and return the function that stops it.

    `settings` has the trace's "folder", "claim" and "stage", and the options as environment
    "variables". `script_name` is the file name of the calling code, which is not the program's.
    """
    options = from_environment(settings["variables"])._replace(
        folder=settings["folder"],
        claim=settings["claim"],
        stage=settings["stage"],
        token=lifecycle.new_token(),
        attached=True,
    )
    with _starting:
        check_not_recording()
        if not lines.unsupported_reason():
            engine.set_unsampled_thread(threading.get_native_id())
            if options.lines:
                _prepare_sampler(script_name)
        sinks.calibrate(options.write_folder, options.memory)
        variables = set(os.environ)
        lifecycle.start(options, worker=False)
        for name in set(os.environ) - variables:
            if name.startswith("_KPROF_"):  # these are for workers
                del os.environ[name]
    pools.note_unrecorded_workers(options.token, pools.count_workers())
    return _also_at_worker_exit(lambda: _stop(options))


def _also_at_worker_exit(stop: Callable[[], None]) -> Callable[[], None]:
    """In a multiprocessing worker, have `stop` run at exit too. Return what runs it at most once.

    A forked worker ends with `os._exit`, and a trace file that it left open would read as killed.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return stop
    from multiprocessing.util import Finalize

    return Finalize(None, stop, exitpriority=-sys.maxsize)  # it runs last


def _stop(options: RecordingOptions) -> None:
    lifecycle.stop(options)
    if not lines.unsupported_reason():
        engine.set_unsampled_thread(0)  # a later thread may get the same id


def _prepare_sampler(script_name: str) -> None:
    if os.path.isabs(script_name):
        engine.set_own_files(os.fsencode(script_name), False)
    if "numba" in sys.modules:
        from kprof.integrations.numba import lines as numba_lines

        # Registering the code that numba has compiled can take seconds, which must not be in the
        # recording. The code stays registered once the patches are undone.
        patches = Patches()
        numba_lines.install(patches, recompile=False)
        patches.undo()


def _stop_in_child() -> None:
    for options in sinks.open_recordings():
        if options.attached:
            _stop(options)


after_fork(_stop_in_child)
