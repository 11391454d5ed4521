"""Text output of the built-in listeners: which file it goes to, and how events are listed."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TextIO

from kprof import events as ev
from kprof.common.bounded import BoundedDict
from kprof.common.console import write_now
from kprof.common.text import visible
from kprof.listeners._pairs import (
    BEGIN_TYPE_OF,
    END_TYPES,
    NESTING_BEGIN_TYPES,
    Track,
    track_of,
)

_MAX_INDENT_LEVELS = 20

_default_output: ContextVar[TextIO | None] = ContextVar("kprof tool output", default=None)


@contextlib.contextmanager
def default_output(file: TextIO | None) -> Iterator[None]:
    """Make `file` the default output of the listeners that are built inside this block.

    `--tool` uses this. No code holds such a listener to read its results, so it must print them.
    """
    token = _default_output.set(file)
    try:
        yield
    finally:
        _default_output.reset(token)


def resolve_output(file: TextIO | None) -> TextIO | None:
    """Check a listener's `file` argument and return it. For None, return the default output."""
    if file is None:
        return _default_output.get()
    if not callable(getattr(file, "write", None)):
        raise TypeError(f"file must be an open text file, such as sys.stderr, not {file!r}")
    return file


def write_lines(file: TextIO, text: str) -> None:
    """Write `text` and a newline, escaping any character that the file's encoding lacks.

    It makes a single call, so that lines from other threads and processes are not interleaved.
    """
    encoding = getattr(file, "encoding", None) or "utf-8"
    line = text.encode(encoding, "backslashreplace").decode(encoding) + "\n"
    if file in (sys.stderr, sys.stdout, sys.__stderr__):
        write_now(file, line)  # so that a failure does not change the program's exit status
    else:
        file.write(line)
        file.flush()


def format_event(event: ev.Event) -> str:
    """Return an event's text, with control characters escaped: a user's event may print any."""
    return visible(str(event))


class Indenter:
    """Counts the open spans on each track, in order to indent events by their nesting depth."""

    def __init__(self) -> None:
        self._depths: BoundedDict[Track, int] = BoundedDict()

    def advance(self, event: ev.Event) -> str:
        """Update the depth for the next event, and return the event's indentation."""
        track = track_of(event)
        begin_type = BEGIN_TYPE_OF.get(type(event))
        depth = self._depths.get(track, 0)
        if begin_type in NESTING_BEGIN_TYPES and begin_type is type(event):
            self._depths.put(track, depth + 1)
        elif begin_type in NESTING_BEGIN_TYPES and depth:
            depth -= 1
            if depth:
                self._depths[track] = depth
            else:
                del self._depths[track]
        return "  " * min(depth, _MAX_INDENT_LEVELS)

    def current(self, track: Track) -> str:
        """Return the indentation for an event on `track` that neither begins nor ends a span."""
        return "  " * min(self._depths.get(track, 0), _MAX_INDENT_LEVELS)


def format_events(events: Sequence[ev.Event]) -> Iterator[str]:
    """Yield a numbered, indented line for each event."""
    prefixes = _track_prefixes(set(map(track_of, events)))
    number_width = len(str(max(len(events) - 1, 0))) + 2
    # If a recorder kept a type's begins but not its ends, each would seem to nest in the last.
    # So a type changes the indentation only if the list has its ends too.
    types_with_ends = {BEGIN_TYPE_OF[end_type] for end_type in END_TYPES & set(map(type, events))}
    indenter = Indenter()
    for index, event in enumerate(events):
        track = track_of(event)
        if BEGIN_TYPE_OF.get(type(event)) in types_with_ends:
            indent = indenter.advance(event)
        else:
            indent = indenter.current(track)
        yield f"{index:{number_width}}  {prefixes[track]}{indent}{format_event(event)}"


def _track_prefixes(tracks: set[Track]) -> dict[Track, str]:
    """Return the text that identifies each track, padded to one width. A lone track needs none."""
    if len(tracks) <= 1:
        return dict.fromkeys(tracks, "")
    show_pid = len({pid for pid, _ in tracks}) > 1
    prefixes = {
        (pid, track_id): f"pid {pid} t{track_id} " if show_pid else f"t{track_id} "
        for pid, track_id in tracks
    }
    width = max(map(len, prefixes.values()))
    return {track: prefix.ljust(width) for track, prefix in prefixes.items()}
