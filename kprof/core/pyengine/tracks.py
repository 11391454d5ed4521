"""Tracks, and finding the one on which the calling code runs."""

import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from kprof.core.pyengine import sinks
from kprof.tracefile import layout as fmt

_track_ids = itertools.count(1)


@dataclass(slots=True)
class Frame:
    """An open span: one entry in a track's stack."""

    owner: int  # the token that closes the span; 0 for a pushed region
    callable_id: int  # the id() of the callable that the span times, or 0
    category: int
    label: sinks.InternedLabel
    event_id: int
    epoch: int  # at the begin; 0 if that was during a pause
    delivered: bool  # whether the begin went to listeners, so that the end must too
    context: int  # the begin's `context_of`, for use if the span is abandoned
    unrecorded_pushes_below: int  # the track's count at the begin, restored at the end
    counters: dict[str, int] | None = None  # their values at the begin, if there are any counters


class Track:
    """The stack of open spans of a thread or a task."""

    __slots__ = ("__weakref__", "frames", "id", "too_deep_spans", "unrecorded_pushes")

    def __init__(self) -> None:
        self.id = next(_track_ids)
        self.frames: list[Frame] = []
        # Regions that were pushed after the top frame and got no frame, because nothing was
        # watching or the stack was full. Their pops only lower this count.
        self.unrecorded_pushes = 0
        self.too_deep_spans = 0  # other open spans that got no frame because the stack was full

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """End the spans that a finished thread or task has left open, as abandoned."""
        while self.frames and not finalizing():
            frame = self.frames.pop()
            if frame.label[0]:
                sinks.write(fmt.END, fmt.END_ABANDONED, frame.label, frame.context, frame.epoch)


# The track of each live thread, by the thread's id in the operating system.
_thread_tracks: weakref.WeakValueDictionary[int, Track] = weakref.WeakValueDictionary()


class _ThreadState(threading.local):
    """One thread's state."""

    def __init__(self) -> None:
        self.track = _thread_tracks[threading.get_native_id()] = Track()
        self.muted = False  # whether its events are kept from listeners


thread = _ThreadState()
_task_finder: Callable[[], Track | None] | None = None


def set_task_finder(finder: Callable[[], Track | None]) -> None:
    """Set the function that returns the running task's track, or None outside a task."""
    global _task_finder
    _task_finder = finder


def current() -> Track:
    """Return the running task's track, or else the calling thread's."""
    task_track = None if _task_finder is None else _task_finder()
    return thread.track if task_track is None else task_track


def thread_number(native_id: int) -> int:
    """Return the number in traces of a live thread, given its id in the operating system, or 0."""
    track = _thread_tracks.get(native_id)
    return 0 if track is None else track.id


def context_of(track: Track) -> int:
    """Return the value of the CONTEXT record for a track that runs on this thread."""
    return track.id | thread.track.id << 32
