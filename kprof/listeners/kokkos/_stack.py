"""Fitting the spans of many tracks on a tool's one stack, each once and properly nested.

One track has the stack at a time, and its spans pass as they happen. Those of the others wait until
it is empty. Only a kernel, fence or copy may slip in under another track's region.
"""

import pickle
import tempfile
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from ctypes import c_uint64
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

from kprof.listeners._pairs import Track

#: Returns the call that begins a span, with its arguments, and the call that ends it.
Binder: TypeAlias = Callable[["Begin", c_uint64], tuple[Any, tuple[Any, ...], Any, tuple[Any, ...]]]

MOST_IN_MEMORY = 50_000  # steps; then those that wait go to a temporary file


@dataclass(slots=True)
class Begin:
    serial: int
    kind: str
    args: tuple[Any, ...]
    late: bool


Step: TypeAlias = Begin | int  # an end is the serial number of its begin


@dataclass(slots=True)
class _Frame:
    serial: int
    track: Track
    kind: str
    end: Any
    args: tuple[Any, ...]


class _Backlog:
    """The steps that wait, by track, with the longest waiting track first."""

    def __init__(self) -> None:
        # For each, the places in the file of its earlier steps, and then its latest.
        self.tracks: OrderedDict[Track, tuple[deque[int], list[Step]]] = OrderedDict()
        self._in_memory = 0
        self._file: IO[bytes] | None = None

    def add(self, track: Track, step: Step) -> None:
        if track not in self.tracks:
            self.tracks[track] = deque(), []
        self.tracks[track][1].append(step)
        self._in_memory += 1
        if self._in_memory % MOST_IN_MEMORY == 0:
            self._spill()

    def take(self, track: Track) -> Iterator[Step]:
        places, steps = self.tracks.pop(track)
        self._in_memory -= len(steps)
        while places and self._file:
            self._file.seek(places.popleft())
            yield from pickle.load(self._file)
        yield from steps

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _spill(self) -> None:
        # Unbuffered, or a forked child could write the rest of a buffer again.
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        for places, steps in self.tracks.values():
            if steps:
                place, data = self._file.seek(0, 2), pickle.dumps(steps)
                if self._file.write(data) < len(data):
                    raise OSError("no room for the spans that wait for a tool; set TMPDIR")
                places.append(place)
                self._in_memory -= len(steps)
                steps.clear()


class Stack:
    def __init__(self, bind: Binder) -> None:
        self._bind = bind
        self._frames: list[_Frame] = []
        self._backlog = _Backlog()
        #: The spans that the tool was not told of as they happened.
        self.mistimed = 0

    def add(self, track: Track, step: Step) -> None:
        frames, waiting = self._frames, self._backlog.tracks
        if track in waiting or (
            frames and frames[-1].track != track and not self._fits(track, step)
        ):
            self._backlog.add(track, step)
        else:
            self._take(track, step, False)
        while waiting and (not frames or frames[-1].track in waiting):
            self._catch_up(frames[-1].track if frames else next(iter(waiting)))

    def close(self) -> None:
        """End what is open, and hand over all that waits."""
        waiting = self._backlog.tracks
        while self._frames or waiting:
            track = self._frames[-1].track if self._frames else next(iter(waiting))
            if track in waiting:
                self._catch_up(track)
            while self._frames and self._frames[-1].track == track:
                self._pop()
        self._backlog.close()

    def _fits(self, track: Track, step: Step) -> bool:
        owner = self._frames[0].track
        if not isinstance(step, Begin) or step.kind == "region" or owner[0] != track[0]:
            return False
        return all(frame.kind == "region" for frame in reversed(self._frames))

    def _catch_up(self, track: Track) -> None:
        for step in self._backlog.take(track):
            self._take(track, step, True)

    # Ctrl-C can strike after any call. So none comes between noting a frame and telling the tool.

    def _take(self, track: Track, step: Step, waited: bool) -> None:
        frames = self._frames
        if isinstance(step, Begin):
            self.mistimed += waited or step.late
            begin, args, end, end_args = self._bind(step, c_uint64())
            frames += [_Frame(step.serial, track, step.kind, end, end_args)]
            begin(*args)
        else:
            while frames and frames[-1].track == track and frames[-1].serial >= step:
                self._pop()

    def _pop(self) -> None:
        frame = self._frames[-1]
        del self._frames[-1]
        frame.end(*frame.args)
