"""The sources of events that a recording starts and stops, and the interface that they share.

To add a source, implement `Source` in a module or folder of kprof/integrations/, where
`base.BaseSource` supplies the defaults, and add it to `SOURCES`. Every recorded process imports
each source's module, so that module must not import the library that it instruments.
"""

from contextlib import ExitStack
from typing import Protocol

from kprof.common.console import notify
from kprof.common.forks import after_fork
from kprof.core import sinks
from kprof.core.options import RecordingOptions
from kprof.integrations import (
    arrays,
    cells,
    cuda_source,
    dask,
    gpu_libraries,
    lines,
    sampling,
    thread_names,
    usage,
)
from kprof.integrations.numba import source as numba_source


class Source(Protocol):
    """Something that emits events without annotations, such as hooks in a library or a sampler.

    One instance serves every recording in the process, and recordings can overlap.
    """

    #: If false, it starts before the trace file opens and stops after the file closes, so that the
    #: recording leaves out the time that those steps take. If true, it runs only while the file is
    #: open.
    needs_open_file: bool

    def wanted(self, options: RecordingOptions) -> bool:
        """Return whether a recording with these options uses this source."""

    def prepare(self) -> None:
        """Do slow work that `start` needs, such as imports. The trace file is not open yet."""

    def start(self, options: RecordingOptions, worker: bool) -> None:
        """Start emitting for a recording, which another process started if `worker` is true.

        If this raises an exception, `stop` is not called.
        """

    def flush(self) -> None:
        """Emit pending events, because a recording is about to stop or the process to exit.

        This is called even if no recording wanted the source: annotations can leave events pending.
        It is not called when a listener is removed. For that, see kprof/core/pending_events.py.
        """

    def stop(self, options: RecordingOptions) -> None:
        """Undo `start`. This is not called for a recording that runs until the process exits."""

    def after_fork(self) -> None:
        """In a forked child, drop the state that belongs to the parent. Recordings continue."""


#: Sources start in this order, and stop in the reverse order.
SOURCES: list[Source] = [
    numba_source.SOURCE,
    numba_source.EXISTING_SIGNATURES,
    cuda_source.SOURCE,
    gpu_libraries.SOURCE,
    dask.SOURCE,
    arrays.SOURCE,
    lines.SOURCE,
    cells.SOURCE,
    sampling.SOURCE,
    thread_names.SOURCE,
    usage.SOURCE,
]


def prepare(options: RecordingOptions) -> None:
    """Prepare each source that `options` wants."""
    for source in SOURCES:
        if source.wanted(options):
            source.prepare()


def start(stack: ExitStack, options: RecordingOptions, worker: bool, needs_open_file: bool) -> None:
    """Start the wanted sources that have that `needs_open_file`. Closing `stack` stops them."""
    for source in SOURCES:
        if source.needs_open_file == needs_open_file and source.wanted(options):
            source.start(options, worker)
            stack.callback(source.stop, options)


def flush(needs_open_file: bool) -> None:
    """Flush the sources that have that `needs_open_file`. One's failure does not stop the rest."""
    for source in SOURCES:
        if source.needs_open_file == needs_open_file:
            try:
                source.flush()
            except Exception as error:
                notify(f"some pending events could not be recorded: {error!r}")


def _flush_all() -> None:
    flush(needs_open_file=True)
    flush(needs_open_file=False)


def _reset_in_child() -> None:
    for source in SOURCES:
        source.after_fork()


# Not `atexit`: this module can be imported late, and the flush must follow the program's handlers.
sinks.before_exit.append(_flush_all)
after_fork(_reset_in_child)
