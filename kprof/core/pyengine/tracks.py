"""What spans nest on: a thread, or an asyncio task."""

import itertools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass

from kprof.core.pyengine import sinks
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label

_track_ids = itertools.count(1)


@dataclass(slots=True)
class Frame:
    """An open span."""

    owner: int  # who may close it; 0 for a pushed region
    subject: int  # the id of the callable that it times, if any
    category: int
    label: tuple[int, Label | None]
    event_id: int
    epoch: int  # 0 if it began during a pause
    heard: bool  # whether listeners could get its begin
    context: int
    silent_below: int


class Track:
    __slots__ = ("frames", "id", "overflow", "silent")

    def __init__(self) -> None:
        self.id = next(_track_ids)
        self.frames: list[Frame] = []
        self.silent = 0  # pushed regions above the top frame that have no frame of their own
        self.overflow = 0  # other spans above it that were too deep for one

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        while self.frames and not finalizing():
            frame = self.frames.pop()
            if frame.label[0]:
                sinks.write(fmt.END, fmt.END_ABANDONED, frame.label, frame.context, frame.epoch)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.track = Track()
        self.delivering = False


thread = _Thread()
_find_task: Callable[[], Track | None] | None = None


def set_task_finder(finder: Callable[[], Track | None]) -> None:
    """Name the function that returns the running task's track."""
    global _find_task
    _find_task = finder


def current() -> Track:
    return (_find_task and _find_task()) or thread.track


def context_of(track: Track) -> int:
    """Return the value of the CONTEXT record for a track that runs on this thread."""
    return track.id | thread.track.id << 32
