"""A Dask worker's way into a recording. Clients of any version call `join`, so it stays here."""

import os
import shutil
import tempfile
from typing import Any

from kprof.core import sinks
from kprof.core.sinks import RecordingOptions
from kprof.integrations.dask import OUTBOX, tasks
from kprof.integrations.dask.uploader import PROTOCOL, Courier, Outbox, Shipment
from kprof.runtime import lifecycle
from kprof.tracefile.directory import host, staging

_parts: dict[str, "_Part"] = {}  # by the name of the relay
_paused = False  # whether it is for a recording's sake that this process is paused


def join(worker: Any, relay: str, settings: dict[str, Any]) -> Courier:
    if settings.get("protocol") != PROTOCOL:
        raise ValueError("its kprof differs from the client's; install one version on both")
    with sinks.lock:
        if relay not in _parts:
            _parts[relay] = _Part(relay, settings, worker.local_directory)
        part = _parts[relay]
        part.workers += 1
    return Courier(worker, relay, part.shipment, part.leave, part.clear)


class _Part:
    """This process's part in one recording. All of its workers share it."""

    def __init__(self, relay: str, settings: dict[str, Any], directory: str) -> None:
        self._relay, self._settings, self.workers = relay, settings, 0
        self._target: RecordingOptions | None = None
        if not _writes_to_the_trace(settings):
            self._start(settings, directory)
        outbox = self._target and Outbox(self._target.folder)
        self.shipment = Shipment(os.urandom(8).hex(), outbox)
        tasks.attach()

    def _start(self, settings: dict[str, Any], directory: str) -> None:
        for target in _same_trace(settings):  # inherited, but out of reach or out of date
            lifecycle.stop(target)
        if os.environ.get("KPROF_OUTPUT") == settings["folder"]:
            del os.environ["KPROF_OUTPUT"]
        # Dask clears a killed worker's directory when the next one starts, but it may be on a
        # network file system, where mapped files are unsafe.
        if staging.network_type(directory) and not staging.network_type(tempfile.gettempdir()):
            directory = tempfile.gettempdir()
        folder = tempfile.mkdtemp(prefix=OUTBOX, dir=directory)
        names = ("auto", "max_size", "claim", "token", "memory")
        self._target = RecordingOptions(folder=folder, **{name: settings[name] for name in names})
        try:
            sinks.calibrate(folder, self._target.memory)
            lifecycle.start(self._target, worker=True)
        except BaseException:
            self.clear()
            raise
        if not settings["paused"]:
            _set_paused(False)
        elif sinks.targets() == [self._target] and not sinks.is_paused():
            _set_paused(True)

    def leave(self, lives_on: bool) -> bool:
        """Return whether that was the last worker, and the recording has stopped here.

        `lives_on` says that this process is nothing but a worker, and outlasts the recording.
        """
        with sinks.lock:
            self.workers -= 1
            if self.workers:
                return False
            del _parts[self._relay]
        tasks.detach()
        for target in sinks.targets():
            # A worker that the program started would otherwise write to a finished trace for ever.
            inherited = lives_on and lifecycle.starters.get(target) != os.getpid()
            if target == self._target or (inherited and target.token == self._settings["token"]):
                lifecycle.stop(target)
        if not _parts:
            _set_paused(False)
        return True

    def clear(self) -> None:
        if self._target:
            shutil.rmtree(self._target.folder, ignore_errors=True)


def _set_paused(paused: bool) -> None:
    """A pause acts on the whole process, so one user's must give way to another's recording."""
    global _paused
    if paused != _paused:
        _paused = paused
        sinks.set_paused(paused)


def _same_trace(settings: dict[str, Any]) -> list[RecordingOptions]:
    token, folder = settings["token"], settings["folder"]
    return [one for one in sinks.targets() if one.token == token or one.folder == folder]


def _writes_to_the_trace(settings: dict[str, Any]) -> bool:
    """Whether it is the client's own process, a local worker that it started, or another rank."""
    local = settings["machine"] == [host.host_name(), host.clock_domain()]
    return any(
        lifecycle.starters.get(target) == os.getpid()
        or (local and target.token == settings["token"] and os.path.isdir(target.folder))
        for target in _same_trace(settings)
    )
