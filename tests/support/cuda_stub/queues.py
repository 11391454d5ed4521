"""The stub's driver functions for streams, events and launches."""

import ctypes
import math
from ctypes import c_float, c_int, c_uint64
from dataclasses import dataclass

from support.cuda_stub.kernels import CannotRun
from support.cuda_stub.machine import (
    CAPTURE_ISOLATION,
    CAPTURE_MERGE,
    CAPTURED_EVENT,
    INVALID_HANDLE,
    INVALID_VALUE,
    NOT_READY,
    NOT_SUPPORTED,
    Capture,
    Context,
    Machine,
    Refused,
    Stream,
    low_32_bits,
    put,
)

_STREAM_IN_LAUNCH_CONFIG = 32  # the offset of hStream in CUlaunchConfig


@dataclass
class Event:
    context: Context
    timing: bool
    time_ns: int | None = None  # when the device reaches it, or None if it was never recorded
    capture: Capture | None = None  # the capture in which it was last recorded


class Queues(Machine):
    def cuStreamCreate(self, out, flags):
        handle = self.new_handle(self.streams, 0x20000)
        self.streams[handle] = Stream(self.context(), handle, blocking=not low_32_bits(flags) & 1)
        self.context().streams.append(self.streams[handle])
        put(out, handle)

    def cuCtxGetStreamPriorityRange(self, least, greatest):
        put(least, 0, c_int)
        put(greatest, 0, c_int)

    def cuStreamCreateWithPriority(self, out, flags):
        self.cuStreamCreate(out, flags)

    def cuStreamDestroy(self, handle):
        self.streams.pop(handle, None)  # numba may destroy one after its context

    def cuStreamGetId(self, handle, out):
        self.refuse([self.stream(handle).capture])
        put(out, self.stream(handle).id)

    def cuStreamGetCtx(self, handle, out):
        put(out, self.stream(handle).context.handle)

    def cuStreamQuery(self, handle):
        stream = self.stream(handle)
        self.refuse_if_captured(stream)
        self.refuse_if_unsafe_in_capture()
        return self._poll(stream.free_at)

    def cuStreamSynchronize(self, handle):
        stream = self.stream(handle)
        self.refuse_if_captured(stream)
        self.refuse_if_unsafe_in_capture()
        self.advance(self.enqueue(stream, 0) - self.now)

    def cuCtxSynchronize(self):
        streams = self.context().streams
        self.refuse(stream.capture for stream in streams)  # in every capture mode
        self.advance(max(stream.free_at for stream in streams) - self.now)

    def cuStreamWaitEvent(self, handle, event):
        stream, event = self.stream(handle), self.find(self.events, event)
        if event.capture and not event.capture.ended:
            if stream.capture not in (None, event.capture):
                self.refuse([stream.capture, event.capture], CAPTURE_MERGE)
            stream.capture = event.capture
        elif event.time_ns is not None:
            self.refuse([stream.capture], CAPTURE_ISOLATION)
            stream.free_at = max(self.enqueue(stream, 0), event.time_ns)

    def _poll(self, time_ns):
        """Return whether the device has reached `time_ns`, as an error code."""
        if time_ns > self.now:
            return NOT_READY
        return self.advance(0)  # work that took no time may not have been carried out yet

    def cuEventCreate(self, out, flags):
        handle = self.new_handle(self.events, 0x300000)
        self.events[handle] = Event(self.context(), timing=not low_32_bits(flags) & 2)
        put(out, handle)

    def cuEventDestroy(self, handle):
        self.events.pop(handle, None)

    def cuEventRecord(self, handle, stream):
        event, stream = self.find(self.events, handle), self.stream(stream)
        if event.context is not stream.context:
            return INVALID_HANDLE
        event.time_ns, event.capture = self.enqueue(stream, 0), stream.capture
        if stream.capture:
            stream.capture.events += 1
        return 0

    def _uncaptured_event(self, handle):
        """Return an event, or refuse it if it stands for a graph's node, and so has no time."""
        event = self.find(self.events, handle)
        if event.capture and event.capture.ended:
            raise Refused(INVALID_VALUE)
        self.refuse([event.capture], CAPTURED_EVENT)
        return event

    def cuEventQuery(self, handle):
        event = self._uncaptured_event(handle)
        self.refuse_if_unsafe_in_capture()
        return self._poll(event.time_ns or 0)

    def cuEventSynchronize(self, handle):
        event = self._uncaptured_event(handle)
        self.refuse_if_unsafe_in_capture()
        self.advance((event.time_ns or 0) - self.now)

    def cuEventElapsedTime(self, out, start, end):
        start, end = self._uncaptured_event(start), self._uncaptured_event(end)
        if None in (start.time_ns, end.time_ns) or not (start.timing and end.timing):
            return INVALID_HANDLE
        if start.context is not end.context:
            return INVALID_HANDLE
        if max(start.time_ns, end.time_ns) > self.now:
            return NOT_READY
        return put(out, (end.time_ns - start.time_ns) * (1 + self.drift) / 1e6, c_float)

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters):
        shape = [low_32_bits(size) for size in (gx, gy, gz, bx, by, bz)]
        if 0 in shape or math.prod(shape[3:]) > 1024:
            return INVALID_VALUE
        name, ns = self.names[function], self.kernel_ns
        action = self._kernel_action(function, shape, parameters) if self.runs_kernels else None
        ns = ns(name, parameters) if callable(ns) else ns
        self.enqueue(self.stream(stream), ns, "kernel", name, action)
        return self.advance(self.launch_ns)

    def _kernel_action(self, function, shape, parameters):
        """Return a function that runs a launch on the CPU."""
        kernel = self.loaded_kernels[function]
        try:
            run = kernel.bind(shape, parameters)
        except CannotRun as reason:
            self.misuse.append(f"the stub cannot run a kernel, as {reason}: {kernel.name}")
            raise Refused(NOT_SUPPORTED) from None

        def action():
            self.seed += 1
            if run(self.seed):
                self.misuse.append(f"only some threads of a block reached a barrier: {kernel.name}")

        return action

    def cuKernelGetFunction(self, out, kernel):
        put(out, kernel)

    def cuFuncLoad(self, function):
        if function not in self.context().loaded:
            self.context().loaded.add(function)
            self.advance(self.lazy_ns)

    def cuLaunchKernelEx(self, config, function, parameters):
        self.cuFuncLoad(function)
        stream = c_uint64.from_address(config + _STREAM_IN_LAUNCH_CONFIG).value
        return self.cuLaunchKernel(
            function, *(ctypes.c_uint * 7).from_address(config), stream, parameters
        )
