"""Joining a recording from a Dask worker.

Clients of every version call `kprof._dask_worker.join`, so that name must stay.
"""

import os
import shutil
import tempfile
from typing import Any

from kprof.core import sinks
from kprof.core.options import DASK_WORKERS, RecordingOptions, with_inherited_values
from kprof.integrations.dask import OUTBOX_PREFIX, tasks
from kprof.integrations.dask.uploader import PROTOCOL, Outbox, Uploader, UploadState
from kprof.runtime import lifecycle
from kprof.tracefile.directory import host, staging

_recordings: dict[str, "_JoinedRecording"] = {}  # by the name of the relay
_paused_by_client = False  # whether this module, and not the program, paused the process


def join(worker: Any, relay_name: str, settings: dict[str, Any]) -> Uploader:
    """Start recording `worker`. `settings` is from `worker_settings` in dask/collector.py."""
    if settings.get("protocol") != PROTOCOL:
        raise ValueError("its kprof differs from the client's; install one version on both")
    with sinks.lock:
        if relay_name not in _recordings:
            _recordings[relay_name] = _JoinedRecording(relay_name, settings, worker.local_directory)
        recording = _recordings[relay_name]
        recording.worker_count += 1
    return Uploader(
        worker, relay_name, recording.upload_state, recording.leave, recording.remove_outbox
    )


class _JoinedRecording:
    """A client's recording, in this process. All Dask workers in the process share it.

    Unless the process already writes directly to the trace, it records to an outbox, which is a new
    folder under `directory`.
    """

    def __init__(self, relay_name: str, settings: dict[str, Any], directory: str) -> None:
        self._relay_name = relay_name
        self._settings = settings
        self.worker_count = 0
        self._outbox_options: RecordingOptions | None = None
        outbox = None
        if not _writes_directly(settings):
            outbox = self._record_to_outbox(directory)
        self.upload_state = UploadState(outbox)
        tasks.attach()

    def _record_to_outbox(self, directory: str) -> Outbox:
        settings = self._settings
        # This process may have inherited the trace from another host, or from an earlier recording.
        for inherited in _recordings_to_same_trace(settings):
            lifecycle.stop(inherited)
        if os.environ.get("KPROF_OUTPUT") == settings["folder"]:
            del os.environ["KPROF_OUTPUT"]
        # The worker's directory is the first choice, since Dask cleans it up after a killed worker.
        # But mapped files are unsafe on a network file system.
        if staging.network_type(directory) and not staging.network_type(tempfile.gettempdir()):
            directory = tempfile.gettempdir()
        options = RecordingOptions(claim=settings["claim"], token=settings["token"])
        options = with_inherited_values(options, settings, DASK_WORKERS)
        options = options._replace(folder=tempfile.mkdtemp(prefix=OUTBOX_PREFIX, dir=directory))
        self._outbox_options = options
        try:
            sinks.calibrate(options.folder, options.memory)
            lifecycle.start(options, worker=True)
        except BaseException:
            self.remove_outbox()
            raise
        # A pause affects the whole process, so it applies only if no other recording is running.
        if not settings["paused"]:
            _set_paused_by_client(False)
        elif sinks.open_recordings() == [options] and not sinks.is_paused():
            _set_paused_by_client(True)
        return Outbox(options.folder, may_fold=settings.get("takes_folded_files", False))

    def leave(self, keeps_running: bool) -> bool:
        """Remove one worker. If it was the last, stop the recording here and return True.

        `keeps_running` says that this process is a dedicated worker, which outlives the recording.
        """
        with sinks.lock:
            self.worker_count -= 1
            if self.worker_count:
                return False
            del _recordings[self._relay_name]
        tasks.detach()
        for options in sinks.open_recordings():
            has_same_token = options.token == self._settings["token"]
            is_inherited = has_same_token and not lifecycle.started_here(options)
            # A worker that the program started would otherwise keep writing to a finished trace.
            if options == self._outbox_options or (is_inherited and keeps_running):
                lifecycle.stop(options)
        if not _recordings:
            _set_paused_by_client(False)
        return True

    def remove_outbox(self) -> None:
        if self._outbox_options:
            shutil.rmtree(self._outbox_options.folder, ignore_errors=True)


def _set_paused_by_client(paused: bool) -> None:
    """Pause the process, or undo such a pause. A pause by the program itself is left alone."""
    global _paused_by_client
    if paused != _paused_by_client:
        _paused_by_client = paused
        sinks.set_paused(paused)


def _recordings_to_same_trace(settings: dict[str, Any]) -> list[RecordingOptions]:
    return [
        options
        for options in sinks.open_recordings()
        if options.token == settings["token"] or options.folder == settings["folder"]
    ]


def _writes_directly(settings: dict[str, Any]) -> bool:
    """Return whether this process already writes to the client's trace, and so need not upload.

    That is so for the client's own process, for a worker that it started on its own host, and for
    another rank of its job.
    """
    is_same_host = settings["machine"] == [host.host_name(), host.clock_domain()]
    return any(
        lifecycle.started_here(options)
        or (is_same_host and options.token == settings["token"] and os.path.isdir(options.folder))
        for options in _recordings_to_same_trace(settings)
    )
