"""Keeping compilation outside the kernels that a Kokkos tool sees.

numba compiles a function inside its first call. A tool reads its own clock at a kernel's begin and
end, so it would count that time as the kernel's. There are three remedies, best first:

- Hold back the kernel's begin until the compilation is over. That needs to know that one is coming.
  Live, `_prediction` says so. In a replay no time is lost by waiting for the next event.
- In a replay, if the tool has had the begin already, send the compilation after the kernel.
- Live, end the kernel before the compilation, and begin it again afterwards. The tool's time is
  then right, but it counts one call too many.
"""

from collections.abc import Callable

from kprof.listeners._pairs import Track
from kprof.listeners.kokkos._stack import KERNEL_KINDS, Begin, Step, ToolStack


class _OpenKernel:
    """The state of a track that is inside a kernel."""

    __slots__ = ("compilation", "is_awaited", "postponed", "sent", "spans")

    def __init__(self) -> None:
        self.spans: list[Begin] = []  # the kernel and the spans in it, outside any compilation
        self.sent = 0  # how many of those the tool has open
        self.compilation = 0  # the serial number of the outermost open compilation, or 0
        self.is_awaited: Callable[[], bool] | None = None  # whether a compilation is still to come
        self.postponed: list[Step] = []  # the compilations to send after the kernel's end


class CompilationMover:
    """Passes each track's steps on to a `ToolStack`, with no compilation inside a kernel."""

    def __init__(self, stack: ToolStack) -> None:
        self._stack = stack
        self._kernels: dict[Track, _OpenKernel] = {}
        self._waiting_track: Track | None = None  # has late begins that wait for the next event
        #: How many times a kernel was ended early, and begun again after a compilation.
        self.split_count = 0

    def begin(self, track: Track, step: Begin, is_awaited: Callable[[], bool] | None) -> None:
        """Add a begin. For a call that will compile, `is_awaited` is true until it has."""
        if self._waiting_track is not None and self._waiting_track != track:
            self.release()
        kernel = self._kernels.get(track)
        if kernel is None:
            if step.kind not in KERNEL_KINDS:
                self._stack.add(track, step)
                return
            kernel = self._kernels[track] = _OpenKernel()
        if not kernel.compilation and step.is_compilation:
            self._waiting_track = None
            if kernel.sent and not step.is_late:
                self._stack.add(track, kernel.spans[0].serial)
                kernel.sent = 0
                self.split_count += 1
            kernel.compilation = step.serial
        if kernel.compilation:
            self._add_to_compilation(track, kernel, step)
            return
        kernel.spans.append(step)
        kernel.is_awaited = is_awaited
        if step.is_late:
            self._waiting_track = track
        elif is_awaited is None:
            self._send_held(track, kernel)

    def end(self, track: Track, serial: int) -> None:
        """Add the end of the span with this serial number, and of any that are open inside it."""
        if self._waiting_track is not None:
            self.release()
        kernel = self._kernels.get(track)
        if kernel is None:
            self._stack.add(track, serial)
            return
        if compilation := kernel.compilation:
            self._add_to_compilation(track, kernel, max(serial, compilation))
            if serial > compilation:
                return
            kernel.compilation = 0
            if serial == compilation:
                if kernel.spans[-1].is_late:
                    self._waiting_track = track
                elif kernel.is_awaited is None or not kernel.is_awaited():
                    self._send_held(track, kernel)
                return
        spans = kernel.spans
        if kernel.sent < len(spans):  # the awaited compilation failed, or did not come
            spans[-1].is_late = True
            self._send_held(track, kernel)
        self._stack.add(track, serial)
        while spans and spans[-1].serial >= serial:
            spans.pop()
        kernel.sent = len(spans)
        kernel.is_awaited = None
        if not spans:
            del self._kernels[track]
            for step in kernel.postponed:
                self._stack.add(track, step)

    def release(self) -> None:
        """Send the late begins that are held back, since the next event is no compilation."""
        track, self._waiting_track = self._waiting_track, None
        if track is not None:
            self._send_held(track, self._kernels[track])

    def close(self) -> None:
        """Send everything that is held back, and end all open spans."""
        self.release()
        for track, kernel in list(self._kernels.items()):
            if kernel.spans and (kernel.postponed or kernel.sent < len(kernel.spans)):
                self.end(track, kernel.spans[0].serial)
        self._stack.close()

    def _add_to_compilation(self, track: Track, kernel: _OpenKernel, step: Step) -> None:
        if kernel.sent:
            kernel.postponed.append(step)
        else:
            self._stack.add(track, step)

    def _send_held(self, track: Track, kernel: _OpenKernel) -> None:
        while kernel.sent < len(kernel.spans):
            kernel.sent += 1  # first, so that an interrupt cannot lead to a second begin
            self._stack.add(track, kernel.spans[kernel.sent - 1])
