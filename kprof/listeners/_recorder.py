"""`Recorder`, which keeps events in a list, and `Logger`, which prints them as they arrive."""

import sys
from typing import TextIO

from kprof import events as ev
from kprof.common.units import plural
from kprof.core import registry
from kprof.core.eventset import EventTypes
from kprof.listeners._base import Matching
from kprof.listeners._matchers import MatcherLike
from kprof.listeners._output import (
    Indenter,
    format_event,
    format_events,
    resolve_output,
    write_lines,
)


class Recorder(Matching):
    """A listener that keeps events in the list `events`. Print the recorder to list them.

    It keeps the events that are instances of one of `types` and that `matcher` matches. With
    neither, it keeps all events. If `file` is given, or if it runs under `--tool`, it prints the
    list when it is finalized.
    """

    def __init__(
        self, *types: type[ev.Event], matcher: MatcherLike | None = None, file: TextIO | None = None
    ) -> None:
        super().__init__(matcher, types)
        self._file = resolve_output(file)
        self._events: list[ev.Event] = []
        # Why events were first missed, and the exception behind it. `kprof.testing` checks this,
        # so that no assertion passes only because events are missing.
        self._first_loss: tuple[str, Exception | None] | None = None

    @property
    def events(self) -> list[ev.Event]:
        """The events so far, in order. Reading this first delivers any queued by compiled code."""
        registry.flush()
        return self._events

    def clear(self) -> None:
        """Discard the events so far."""
        self.events.clear()
        self._first_loss = None

    def finalize(self) -> None:
        """Print the events, if there is a file to print to. Unregistering calls this."""
        if self._file is not None:
            write_lines(self._file, str(self))

    def __str__(self) -> str:
        events = self.events.copy()
        heading = plural(len(events), "event")
        if not events:
            return heading
        return "\n".join([f"{heading}:", *format_events(events)])

    def __repr__(self) -> str:
        return f"<kprof Recorder of {len(self._events):,} events; print() it to list them>"

    def _handle(self, event: ev.Event, matches: bool) -> None:
        if matches:
            self._events.append(event)

    def _on_events_lost(self, reason: str, cause: Exception | None = None) -> None:
        if self._first_loss is None:
            self._first_loss = (reason, cause)

    def _required_types(self) -> EventTypes:
        return self._types


class Logger(Matching):
    """A listener that prints a line for each event as it arrives, indented by nesting depth.

    A line has the seconds since the first event, the process id, the track and the event. It
    prints the events that are instances of one of `types` and that `matcher` matches; with
    neither, all events. `file` is standard error by default.
    """

    def __init__(
        self, *types: type[ev.Event], matcher: MatcherLike | None = None, file: TextIO | None = None
    ) -> None:
        super().__init__(matcher, types)
        self._file = resolve_output(file)
        self._indenter = Indenter()
        self._first_time_ns: int | None = None

    def _handle(self, event: ev.Event, matches: bool) -> None:
        if self._first_time_ns is None:
            self._first_time_ns = event.time_ns
        indent = self._indenter.advance(event)
        if matches:
            seconds = (event.time_ns - self._first_time_ns) / 1e9
            prefix = f"{seconds:11.6f}  pid {event.pid} t{event.track_id:<3} "
            file = sys.stderr if self._file is None else self._file
            write_lines(file, prefix + indent + format_event(event))
