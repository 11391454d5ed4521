"""The stub's clock, contexts and streams, and its rules for graph capture.

They follow cuda.h and the CUDA Programming Guide.
"""

import heapq
import itertools
import os
import threading
import time
from ctypes import c_uint64
from dataclasses import dataclass, field
from typing import NamedTuple

INVALID_VALUE, NOT_INITIALIZED, INVALID_CONTEXT, INVALID_HANDLE = 1, 3, 201, 400
ILLEGAL_STATE, NOT_READY, ILLEGAL_ADDRESS, CONTEXT_IS_DESTROYED = 401, 600, 700, 709
NOT_SUPPORTED = 801
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_MERGE, CAPTURE_ISOLATION = 900, 901, 902, 905
CAPTURE_IMPLICIT, CAPTURED_EVENT, CAPTURE_WRONG_THREAD = 906, 907, 908
GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # CUstreamCaptureMode
LEGACY, PER_THREAD = 1, 2
WAITS = ("cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize")
_ids = itertools.count(1)


def put(address, value, kind=c_uint64):
    """Store a result through an output pointer, unless that is null."""
    if address:
        kind.from_address(address).value = value


def low_32_bits(word):
    """Return an int argument, whose register may hold anything in its upper half."""
    return word & 0xFFFFFFFF


class Refused(Exception):
    """Raised with an error code, to make the current driver call return that code."""


@dataclass(eq=False)
class Capture:
    """A graph that is being captured."""

    mode: int
    thread: int
    nodes: list = field(default_factory=list)  # the arguments of `enqueue` for each piece of work
    events: int = 0  # how many events were recorded into it
    invalidated: bool = False
    ended: bool = False


@dataclass(eq=False)
class Stream:
    context: "Context"
    handle: int
    blocking: bool = True
    free_at: int = 0  # when its queued work ends, in ns
    capture: Capture | None = None
    id: int = field(default_factory=lambda: next(_ids))


class Context:
    def __init__(self, device):
        self.device, self.handle, self.id = device, 0x1000 + device, next(_ids)
        self.streams = [Stream(self, LEGACY)]
        self.active = False
        self.loaded = set()


class Work(NamedTuple):
    """A kernel, a copy or a fill, with the times in ns at which the device ran it."""

    kind: str
    name: str
    stream: int
    start: int
    end: int
    device: int


class _Thread(threading.local):
    def __init__(self):
        self.stack = []  # device numbers
        self.capture_mode = GLOBAL
        self.streams = {}


class Machine:
    """The stub's state. Tests read and change the attributes that `reset` sets."""

    def __init__(self):
        self.pid = None
        self.now = 10**9
        self.contexts = [Context(0), Context(1)]
        self.streams, self.events, self.memory, self.names = {}, {}, {}, {}
        self.graphs, self.loaded_kernels = {}, {}
        self.damaged = []  # allocations that have been reported, and are never freed
        self.downloads_end = 0  # when the last queued copy to the host ends
        self._scheduled = []  # a heap of (time, number, action)
        self._in_action = False
        self.thread = _Thread()
        self.on_time = None
        self._lock = threading.RLock()
        self.reset()

    def reset(self):
        """Finish all work, forget the calls so far, and restore the settings."""
        self.finish_work()
        # If true, kernels run, and all work takes effect only when the clock reaches its end. If
        # false, kernels only take time, and copies and fills take effect as they are queued.
        self.runs_kernels = False
        self.seed = 0  # for the order of the next kernel's blocks and threads
        self.freed = []  # poisoned allocations, kept to notice a later write
        self.calls = []  # the name of each call
        self.work = []
        self.misuse = []  # calls that would be undefined, or break a capture, on a real driver
        self.failing = {}  # {function: error code}
        # {function: callable}, to run before that function, with no lock held.
        self.before = {}
        self.kernel_ns = 100_000  # or a function of the kernel's name and its parameters' address
        self.launch_ns = 5_000  # the host's time for one launch
        self.load_ns = 50_000_000  # the host's time to load a module
        self.lazy_ns = 0  # the host's time to load a kernel into a context, at its first use
        self.copy_ns = 0  # the device's time for a copy or a fill, apart from its bytes
        self.bytes_per_ns = 10
        self.drift = 0.0  # the fraction by which the device's clock runs fast

    def run_kernels(self):
        """Run kernels until the next `reset`. All work takes far longer than queueing it does."""
        self.runs_kernels, self.kernel_ns, self.copy_ns = True, 10_000_000, 1_000_000

    @property
    def waits(self):
        """The calls so far that wait for the device."""
        return [name for name in self.calls if name in WAITS]

    @property
    def kernels(self):
        return [work for work in self.work if work.kind == "kernel"]

    def advance(self, ns):
        """Move the clock forward by `ns`, and carry out the work that has ended by then."""
        with self._lock:
            self.now += max(round(ns), 0)
            # A finalizer can call the driver during an action, and must not start the next one.
            while self._scheduled and self._scheduled[0][0] <= self.now and not self._in_action:
                self._in_action = True
                try:
                    heapq.heappop(self._scheduled)[2]()
                finally:
                    self._in_action = False
            if self.on_time:
                self.on_time(self.now)

    def schedule(self, time_ns, action):
        """Call `action` when the clock reaches `time_ns`, or at once if kernels do not run."""
        if self.runs_kernels:
            heapq.heappush(self._scheduled, (time_ns, next(_ids), action))
        else:
            action()

    def idle_at(self):
        """Return the time at which all queued work ends."""
        ends = [stream.free_at for context in self.contexts for stream in context.streams]
        return max(ends + [time_ns for time_ns, _, _ in self._scheduled])

    def finish_work(self):
        self.advance(self.idle_at() - self.now)

    def skip_sleeps(self, skipping=True):
        """Make kprof's sleeps, as it waits for the device, advance this clock with no delay."""
        from kprof.integrations.cuda import timing

        timing.sleep = (lambda seconds: self.advance(seconds * 1e9)) if skipping else time.sleep

    def drive_clock(self, driving=True):
        """Make kprof read this clock, and skip its sleeps."""
        from kprof.core.backend import engine

        self.now = max(self.now, engine.now())  # a recording may be running
        self.skip_sleeps(driving)
        self.on_time = engine.set_time if driving else None
        engine.set_time(self.now if driving else None)

    def call(self, name, args):
        """Log and run one driver function, and return its error code."""
        if action := self.before.get(name):
            action()
        with self._lock:
            if name != "cuGetProcAddress":
                self.calls.append(name)
            needs_no_init = name.startswith(("cuInit", "cuGet", "cuDriverGet"))
            if self.pid != os.getpid() and not needs_no_init:
                return NOT_INITIALIZED
            try:
                return self.failing.get(name) or getattr(self, name)(*args) or 0
            except Refused as refusal:
                return refusal.args[0]

    def context(self):
        if not self.thread.stack:
            raise Refused(INVALID_CONTEXT)
        return self.contexts[self.thread.stack[-1]]

    def stream(self, handle):
        if handle in (0, LEGACY):
            return self.context().streams[0]
        if handle == PER_THREAD:
            context = self.context()
            if context not in self.thread.streams:
                self.thread.streams[context] = Stream(context, handle)
                context.streams.append(self.thread.streams[context])
            return self.thread.streams[context]
        return self.find(self.streams, handle)

    def find(self, table, handle):
        if handle not in table:
            self.misuse.append(f"{self.calls[-1]} on a handle that is not alive")
            raise Refused(INVALID_HANDLE)
        return table[handle]

    def new_handle(self, table, base):
        """Return the lowest free handle, so that handles are reused as early as possible."""
        if base + len(table) not in table and len(table) > 100:
            return base + len(table)
        return next(handle for handle in itertools.count(base) if handle not in table)

    def enqueue(self, stream, ns, kind=None, name="", action=None):
        """Queue `ns` of work, whose effect is `action`, and return the time at which it ends.

        The legacy stream and the blocking streams wait for each other.
        """
        self.refuse(self.captures_joined_by(stream), CAPTURE_IMPLICIT)
        if stream.capture:
            if stream.capture.invalidated:
                raise Refused(CAPTURE_INVALIDATED)
            if kind:
                stream.capture.nodes.append((ns, kind, name, action))
            return self.now
        legacy, *others = stream.context.streams
        if stream is legacy:
            predecessors = others
        elif stream.blocking:
            predecessors = [legacy]
        else:
            predecessors = []
        start = max(self.now, stream.free_at, *(s.free_at for s in predecessors if s.blocking))
        stream.free_at = start + ns
        if kind:
            self.work.append(
                Work(kind, name, stream.handle, start, start + ns, stream.context.device)
            )
        if action:
            self.schedule(stream.free_at, action)
        return stream.free_at

    def refuse(self, captures, code=CAPTURE_UNSUPPORTED):
        """If there are any `captures`, invalidate them and fail the current call."""
        if captures := [capture for capture in captures if capture]:
            for capture in captures:
                capture.invalidated = True
            self.misuse.append(f"{self.calls[-1]} broke a capture")
            raise Refused(code)

    def captures_joined_by(self, stream):
        """Return the captures on blocking streams, if this is the legacy stream that joins them."""
        legacy, *others = stream.context.streams
        return [s.capture for s in others if s.capture and s.blocking] if stream is legacy else []

    def refuse_if_captured(self, stream):
        """Fail a call that no capture mode allows on a stream that is being captured."""
        self.refuse([stream.capture])
        self.refuse(self.captures_joined_by(stream), CAPTURE_IMPLICIT)

    def refuse_if_unsafe_in_capture(self):
        """Fail a call that cuda.h terms potentially unsafe, unless the capture modes allow it."""
        mode, thread = self.thread.capture_mode, threading.get_ident()
        captures = [s.capture for context in self.contexts for s in context.streams if s.capture]
        if mode != RELAXED:
            self.refuse(
                each
                for each in captures
                if (each.mode != RELAXED if each.thread == thread else each.mode == mode == GLOBAL)
            )
