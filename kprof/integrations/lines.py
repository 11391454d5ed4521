"""The source for `lines` and `sample`: the C engine's sampler, and numba's line tables for it.

The sampler itself is in _native/lib/sampler/. This module starts and stops it, and keeps its
thread out of the way of `os.fork()`.
"""

import os
import sys
from types import ModuleType

from kprof.core import sinks
from kprof.core.backend import engine
from kprof.core.options import RecordingOptions
from kprof.integrations import own_files, signal_guard
from kprof.integrations.base import BaseSource
from kprof.integrations.imports import when_imported
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt


class LinesSource(BaseSource):
    """Runs the sampler while any recording wants lines, or samples of Python's stack."""

    needs_open_file = True

    def __init__(self) -> None:
        #: The recordings that the sampler is writing to.
        self.recordings: list[RecordingOptions] = []
        #: Why the sampler could not run for the recording that started last, or None if it could.
        self.latest_problem: str | None = None
        self._patches = Patches()
        self._signal_patches = Patches()
        self._is_set_up = False

    def wanted(self, options: RecordingOptions) -> bool:
        return (options.lines or options.sample) and engine.NAME == "c"

    def start(self, options: RecordingOptions, worker: bool) -> None:
        self.latest_problem = unsupported_reason() or self._start_sampler(options, worker)
        if self.latest_problem:
            if options.lines:  # `sample` has a fallback
                engine.write_meta(fmt.SAMPLER_PROBLEM, self.latest_problem)
            return
        with sinks.lock:
            self.recordings.append(options)
            if not self._signal_patches:
                signal_guard.install(self._signal_patches)
        if options.lines:
            when_imported("numba", self._hook_numba, owner=self)

    def stop(self, options: RecordingOptions) -> None:
        if options not in self.recordings:
            return
        self.recordings.remove(options)
        engine.stop_sampler(sinks.index_of(options))
        with sinks.lock:
            if not self._wants_line_tables():
                when_imported("numba", None, owner=self)
                self._patches.undo()
            if not self.recordings:
                self._signal_patches.undo()

    def _wants_line_tables(self) -> bool:
        """`sample` alone shows only Python functions, so it leaves numba as it is."""
        return any(options.lines for options in self.recordings.copy())

    def _start_sampler(self, options: RecordingOptions, worker: bool) -> str | None:
        """Return None, or the reason why the sampler cannot run."""
        with sinks.lock:
            if not self._is_set_up:
                self._is_set_up = True
                own_files.set_folder_rules(worker)
                os.register_at_fork(
                    before=engine.suspend_sampler,
                    after_in_parent=engine.resume_sampler_after_fork,
                    after_in_child=_resume_in_child,
                )
                sinks.before_exit.append(self._stop_at_exit)
        own_files.set_runner_rules()
        return engine.start_sampler(sinks.index_of(options), options.rate)

    def _stop_at_exit(self) -> None:
        """The sampler reads the interpreter's state, which Python is about to free."""
        for options in self.recordings:
            engine.stop_sampler(sinks.index_of(options))

    def _hook_numba(self, numba: ModuleType) -> None:
        from kprof.integrations.numba import lines

        with sinks.lock:
            if self._patches:
                lines.save_sources()
            elif self._wants_line_tables():
                lines.install(self._patches, any(options.recompile for options in self.recordings))


def unsupported_reason() -> str | None:
    """Return why this engine has no sampler, or None if it has one."""
    if engine.NAME != "c":
        return "kprof's own sampler needs the C engine"
    if not hasattr(engine, "start_sampler"):
        return "the sampler needs x86-64 Linux with glibc, and Python 3.11 to 3.15"
    return None


def _resume_in_child() -> None:
    """Sample a forked child, unless it exists only to run `subprocess`'s `preexec_fn`."""
    caller = sys._getframe().f_back
    if caller is None or caller.f_code.co_qualname != "Popen._execute_child":
        engine.resume_sampler_after_fork()


SOURCE = LinesSource()
