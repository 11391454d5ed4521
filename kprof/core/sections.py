"""Sections: timed intervals that, unlike spans, need not nest."""

from typing import Self

from kprof.core.annotations import caller_location
from kprof.core.backend import engine
from kprof.core.naming import checked_name
from kprof.tracefile import layout as fmt


class Section:
    """A named timer that may overlap regions and other sections, and stop on another thread.

    `with section:` starts and stops it. Starting a running section, or stopping a stopped one,
    does nothing. `close` stops it permanently. Concurrent threads need a section each.
    """

    def __init__(self, name: str) -> None:
        self._span = engine.Span(fmt.SECTION, checked_name("Section", name), 0, *caller_location())
        self._id = engine.next_section_id()
        self._announced = 0  # sinks and listeners up to this epoch have had the create event
        self._running: tuple[int, int] | None = None  # while it runs: its start's epoch and time
        self._closed = False
        self._announce()

    @property
    def name(self) -> str:
        return self._span._name

    @property
    def section_id(self) -> int:
        return self._id

    def start(self) -> None:
        """Start the timer, unless it is running. Raises ValueError if the section is closed."""
        if self._closed:
            raise ValueError(f"section {self.name!r} is closed; make a new kprof.Section")
        if self._running:
            return
        if epoch := self._announce():
            started_ns = engine.emit_section(fmt.SECTION_START, self._span, self._id, 0, epoch)
            self._running = (epoch, started_ns)

    def stop(self) -> None:
        """Stop the timer, if it is running."""
        running, self._running = self._running, None
        if running:
            engine.emit_section(fmt.SECTION_STOP, self._span, self._id, 0, *running)

    def close(self) -> None:
        """Stop the timer, and destroy the section. It cannot be started again."""
        self.stop()
        announced, self._announced = self._announced, 0
        self._closed = True
        if announced:
            engine.emit_section(fmt.SECTION_DESTROY, self._span, self._id, 0, announced)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _announce(self) -> int:
        """Send the create event to the sinks and listeners that have not had it.

        Return the current epoch, which is 0 if nothing is watching or kprof is paused.
        """
        epoch = engine.live_epoch()
        if epoch > self._announced:
            previous, self._announced = self._announced, epoch
            engine.emit_section(fmt.SECTION_CREATE, self._span, self._id, previous, epoch)
        return epoch
