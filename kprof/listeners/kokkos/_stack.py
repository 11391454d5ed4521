"""Merging the spans of many tracks into one properly nested sequence of calls to a Kokkos tool.

A tool has a single stack of open spans. One track owns that stack at a time, and its spans are
passed on as they happen. The spans of other tracks are queued until the stack is empty. There is
one exception: if only regions are open, another track of the same process may begin a kernel, a
fence or a copy at once. A worker thread's kernels are then timed correctly while the main thread
waits inside a region.
"""

import os
import pickle
import tempfile
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

from kprof.listeners._pairs import Track

KERNEL_KINDS = ("parallel_for", "parallel_reduce", "parallel_scan")
#: When this many steps are queued in memory, they are moved to a temporary file.
MAX_STEPS_IN_MEMORY = 50_000


@dataclass(slots=True)
class Begin:
    """The begin of a span. It must be picklable, since queued steps may be moved to a file."""

    serial: int  # identifies the span; later spans have larger numbers
    kind: str
    args: tuple[Any, ...]
    is_late: bool  # whether its event was delivered after it happened
    is_compilation: bool


#: A span's begin, or its end. An end is represented by its begin's serial number.
Step: TypeAlias = Begin | int
#: (the tool's begin function, its arguments, the tool's end function, its arguments)
ToolCalls: TypeAlias = tuple[Any, tuple[Any, ...], Any, tuple[Any, ...]]


@dataclass(slots=True)
class _Frame:
    """A span that is open on the tool's stack."""

    serial: int
    track: Track
    kind: str
    end_function: Any
    end_args: tuple[Any, ...]


class _Backlog:
    """A queue of steps for each track that is waiting for the tool's stack."""

    def __init__(self) -> None:
        # For each track: the file offsets of its older batches of steps, and its steps in memory.
        # The track that has waited longest is first.
        self.tracks: OrderedDict[Track, tuple[deque[int], list[Step]]] = OrderedDict()
        self._steps_in_memory = 0
        self._file: IO[bytes] | None = None

    def add(self, track: Track, step: Step) -> None:
        if track not in self.tracks:
            self.tracks[track] = deque(), []
        _, steps = self.tracks[track]
        steps.append(step)
        self._steps_in_memory += 1
        if self._steps_in_memory % MAX_STEPS_IN_MEMORY == 0:
            self._spill()

    def drain(self, track: Track) -> Iterator[Step]:
        """Remove a track's queue, and yield its steps in order."""
        offsets, steps = self.tracks.pop(track)
        self._steps_in_memory -= len(steps)
        while offsets and self._file:
            self._file.seek(offsets.popleft())
            yield from pickle.load(self._file)
        yield from steps

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _spill(self) -> None:
        """Move all the steps that are in memory to the end of the temporary file."""
        if self._file is None:
            # Unbuffered, or a forked child could write the buffer's contents a second time.
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        for offsets, steps in self.tracks.values():
            if steps:
                offset = self._file.seek(0, os.SEEK_END)
                data = pickle.dumps(steps)
                if self._file.write(data) < len(data):
                    raise OSError(
                        "there is no disk space for the spans that are queued for a Kokkos tool; "
                        "set TMPDIR to a folder with more"
                    )
                offsets.append(offset)
                self._steps_in_memory -= len(steps)
                steps.clear()


class ToolStack:
    """Mirrors the tool's stack of open spans, and decides when the tool gets each step.

    `make_calls` returns the calls that begin and end the span of a `Begin`.
    """

    def __init__(self, make_calls: Callable[[Begin], ToolCalls]) -> None:
        self._make_calls = make_calls
        self._frames: list[_Frame] = []
        self._backlog = _Backlog()
        #: The number of spans that the tool got late, and so timed wrongly.
        self.late_count = 0

    def add(self, track: Track, step: Step) -> None:
        """Send a step to the tool or queue it. Then send any queued steps that can now go."""
        frames = self._frames
        waiting = self._backlog.tracks
        if track in waiting or (
            frames and frames[-1].track != track and not self._may_interrupt(track, step)
        ):
            self._backlog.add(track, step)
        else:
            self._send(track, step, False)
        while waiting and (not frames or frames[-1].track in waiting):
            self._send_backlog(frames[-1].track if frames else next(iter(waiting)))

    def close(self) -> None:
        """Send all queued steps, and end all open spans."""
        waiting = self._backlog.tracks
        while self._frames or waiting:
            track = self._frames[-1].track if self._frames else next(iter(waiting))
            if track in waiting:
                self._send_backlog(track)
            while self._frames and self._frames[-1].track == track:
                self._pop()
        self._backlog.close()

    def _may_interrupt(self, track: Track, step: Step) -> bool:
        """Return whether a step may be sent although another track owns the stack."""
        owner_pid, _ = self._frames[0].track
        pid, _ = track
        if not isinstance(step, Begin) or step.kind == "region" or pid != owner_pid:
            return False
        return all(frame.kind == "region" for frame in reversed(self._frames))

    def _send_backlog(self, track: Track) -> None:
        for step in self._backlog.drain(track):
            self._send(track, step, True)

    # Python can raise KeyboardInterrupt after any call. To keep `_frames` equal to the tool's
    # stack, the two methods below make no call between changing the list and calling the tool.
    # That is why they use `+=` and `del`, and not `append` and `pop`.

    def _send(self, track: Track, step: Step, was_queued: bool) -> None:
        frames = self._frames
        if isinstance(step, Begin):
            if was_queued or step.is_late:
                self.late_count += 1
            begin_function, begin_args, end_function, end_args = self._make_calls(step)
            frames += [_Frame(step.serial, track, step.kind, end_function, end_args)]
            begin_function(*begin_args)
        else:  # end the span, after any that are still open inside it
            while frames and frames[-1].track == track and frames[-1].serial >= step:
                self._pop()

    def _pop(self) -> None:
        frame = self._frames[-1]
        del self._frames[-1]
        frame.end_function(*frame.end_args)
