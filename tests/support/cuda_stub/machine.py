"""The stub's clock, contexts and streams. They follow the rules that cuda.h states."""

import itertools
import os
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

INVALID_VALUE, NOT_INITIALIZED, INVALID_CONTEXT, INVALID_HANDLE = 1, 3, 201, 400
NOT_READY, ILLEGAL_ADDRESS, CONTEXT_IS_DESTROYED, CAPTURE_UNSUPPORTED = 600, 700, 709, 900
CAPTURE_IMPLICIT = 906
LEGACY, PER_THREAD = 1, 2
WAITS = ("cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize")
_CAPTURE_MODE_RELAXED = 2
_ids = itertools.count(1)


class Refused(Exception):
    """Raised with an error code, to make the current driver call return that code."""


@dataclass(eq=False)
class Stream:
    context: "Context"
    handle: int
    blocking: bool = True
    free_at: int = 0  # when its queued work ends, in ns
    capturing: bool = False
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
        self.capture_mode = 0
        self.streams = {}


class Machine:
    """The stub's state. Tests read and change the attributes that `reset` sets."""

    def __init__(self):
        self.pid = None
        self.now = 10**9
        self.contexts = [Context(0), Context(1)]
        self.streams, self.events, self.memory, self.names = {}, {}, {}, {}
        self.thread = _Thread()
        self.on_time = None
        self._lock = threading.RLock()
        self.reset()

    def reset(self):
        """Finish all work, forget the calls so far, and restore the settings."""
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
        self.bytes_per_ns = 10
        self.drift = 0.0  # the fraction by which the device's clock runs fast
        self.advance(max(s.free_at for c in self.contexts for s in c.streams) - self.now)

    @property
    def waits(self):
        """The calls so far that wait for the device."""
        return [name for name in self.calls if name in WAITS]

    @property
    def kernels(self):
        return [work for work in self.work if work.kind == "kernel"]

    def advance(self, ns):
        """Move the clock forward by `ns`."""
        self.now += max(round(ns), 0)
        if self.on_time:
            self.on_time(self.now)

    def drive_clock(self, driving=True):
        """Make kprof read this clock, and make its sleeps advance the clock with no real delay."""
        import time

        from kprof.core.backend import engine
        from kprof.integrations.cuda import timing

        self.now = max(self.now, engine.now())  # a recording may be running
        self.on_time = engine.set_time if driving else None
        engine.set_time(self.now if driving else None)
        timing.sleep = (lambda seconds: self.advance(seconds * 1e9)) if driving else time.sleep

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

    def enqueue(self, stream, ns, kind=None, name=""):
        """Queue `ns` of work, and return the time at which it ends.

        The legacy stream and the blocking streams wait for each other.
        """
        if stream.capturing:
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
        return stream.free_at

    def would_join_capture(self, stream):
        """Whether this is the legacy stream, while a blocking one is being captured."""
        legacy, *others = stream.context.streams
        return stream is legacy and any(s.capturing and s.blocking for s in others)

    def check_capture(self):
        """Fail a call that is forbidden during a capture, unless the thread's mode is relaxed."""
        if self.thread.capture_mode != _CAPTURE_MODE_RELAXED and any(
            s.capturing for s in self.streams.values()
        ):
            self.misuse.append(f"{self.calls[-1]} broke a capture")
            raise Refused(CAPTURE_UNSUPPORTED)
