"""Listeners that keep or print events."""

import sys
from typing import TextIO

from kprof import events as ev
from kprof.common.units import plural
from kprof.core import registry
from kprof.core.eventset import Types
from kprof.listeners._base import Matching
from kprof.listeners._layout import Layout, listing, text_of
from kprof.listeners._matchers import MatcherLike
from kprof.listeners._output import chosen_output, write


class Recorder(Matching):
    """Keeps the events that are of one of `types` and that `matcher` matches; by default, all.

    With `file`, or as a tool, it lists them when it is finalized.
    """

    def __init__(
        self, *types: type[ev.Event], matcher: MatcherLike | None = None, file: TextIO | None = None
    ) -> None:
        super().__init__(matcher, types)
        self._file = chosen_output(file)
        self._events: list[ev.Event] = []
        self._loss: tuple[str, Exception | None] | None = None  # so that no test passes by it

    @property
    def events(self) -> list[ev.Event]:
        """The events so far, in order, with those that compiled code had queued."""
        registry.flush()
        return self._events

    def clear(self) -> None:
        """Forget the events so far."""
        self.events.clear()
        self._loss = None

    def finalize(self) -> None:
        if self._file is not None:
            write(self._file, str(self))

    def __str__(self) -> str:
        events = self.events.copy()
        heading = plural(len(events), "event")
        return "\n".join([heading + ":" * bool(events), *listing(events)])

    def __repr__(self) -> str:
        return f"<kprof Recorder of {len(self._events):,} events; print() it to list them>"

    def _see(self, event: ev.Event, matches: bool) -> None:
        if matches:
            self._events.append(event)

    def _note_loss(self, reason: str, cause: Exception | None = None) -> None:
        self._loss = self._loss or (reason, cause)

    def _needs(self) -> Types:
        return self._types


class Logger(Matching):
    """Prints each event as it happens, with its time, process and track, indented by nesting.

    `types` and `matcher` choose the events. `file` is stderr by default.
    """

    def __init__(
        self, *types: type[ev.Event], matcher: MatcherLike | None = None, file: TextIO | None = None
    ) -> None:
        super().__init__(matcher, types)
        self._file = chosen_output(file)
        self._layout = Layout()
        self._origin_ns: int | None = None

    def _see(self, event: ev.Event, matches: bool) -> None:
        if self._origin_ns is None:
            self._origin_ns = event.time_ns
        indent = self._layout.indent(event)
        if matches:
            seconds = (event.time_ns - self._origin_ns) / 1e9
            line = f"{seconds:11.6f}  pid {event.pid} t{event.track_id:<3} {indent}{text_of(event)}"
            write(sys.stderr if self._file is None else self._file, line)
