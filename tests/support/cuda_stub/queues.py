"""The stub's driver functions for streams, events, launches and memory."""

import ctypes
from ctypes import c_float, c_int, c_uint64
from dataclasses import dataclass

from support.cuda_stub.machine import (
    CAPTURE_IMPLICIT,
    INVALID_HANDLE,
    INVALID_VALUE,
    NOT_READY,
    Context,
    Machine,
    Stream,
)

_STREAM_IN_LAUNCH_CONFIG = 32  # the offset of hStream in CUlaunchConfig


def put(address, value, kind=c_uint64):
    """Store a result through an output pointer, unless that is null."""
    if address:
        kind.from_address(address).value = value


def low_32_bits(word):
    """Return an int argument, whose register may hold anything in its upper half."""
    return word & 0xFFFFFFFF


@dataclass
class Event:
    context: Context
    timing: bool
    time_ns: int | None = None  # when the device reaches it, or None if it was never recorded


class Queues(Machine):
    def cuStreamCreate(self, out, flags):
        handle = self.new_handle(self.streams, 0x20000)
        self.streams[handle] = Stream(self.context(), handle, blocking=not low_32_bits(flags) & 1)
        self.context().streams.append(self.streams[handle])
        put(out, handle)

    def cuStreamCreateWithPriority(self, out, flags):
        self.cuStreamCreate(out, flags)

    def cuStreamDestroy(self, handle):
        self.streams.pop(handle, None)  # numba may destroy one after its context

    def cuStreamGetId(self, handle, out):
        put(out, self.stream(handle).id)

    def cuStreamGetCtx(self, handle, out):
        put(out, self.stream(handle).context.handle)

    def cuStreamIsCapturing(self, handle, out):
        stream = self.stream(handle)
        return (
            CAPTURE_IMPLICIT
            if self.would_join_capture(stream)
            else put(out, stream.capturing, c_int)
        )

    def cuThreadExchangeStreamCaptureMode(self, address):
        mode = c_int.from_address(address)
        mode.value, self.thread.capture_mode = self.thread.capture_mode, mode.value

    def cuStreamQuery(self, handle):
        return NOT_READY if self.stream(handle).free_at > self.now else 0

    def cuStreamSynchronize(self, handle):
        self.check_capture()
        self.advance(self.enqueue(self.stream(handle), 0) - self.now)

    def cuCtxSynchronize(self):
        self.check_capture()
        self.advance(max(stream.free_at for stream in self.context().streams) - self.now)

    def cuStreamWaitEvent(self, handle, event):
        stream = self.stream(handle)
        stream.free_at = max(stream.free_at, self.find(self.events, event).time_ns or 0)

    def cuEventCreate(self, out, flags):
        handle = self.new_handle(self.events, 0x300000)
        self.events[handle] = Event(self.context(), timing=not low_32_bits(flags) & 2)
        put(out, handle)

    def cuEventDestroy(self, handle):
        self.events.pop(handle, None)

    def cuEventRecord(self, handle, stream):
        event, stream = self.find(self.events, handle), self.stream(stream)
        if stream.capturing or self.would_join_capture(stream):
            self.misuse.append("an event was recorded into a capture")
        if event.context is not stream.context:
            return INVALID_HANDLE
        event.time_ns = self.enqueue(stream, 0)
        return 0

    def cuEventQuery(self, handle):
        self.check_capture()
        return NOT_READY if (self.find(self.events, handle).time_ns or 0) > self.now else 0

    def cuEventSynchronize(self, handle):
        self.check_capture()
        self.advance((self.find(self.events, handle).time_ns or 0) - self.now)

    def cuEventElapsedTime(self, out, start, end):
        start, end = self.find(self.events, start), self.find(self.events, end)
        if None in (start.time_ns, end.time_ns) or not (start.timing and end.timing):
            return INVALID_HANDLE
        if start.context is not end.context:
            return INVALID_HANDLE
        if max(start.time_ns, end.time_ns) > self.now:
            return NOT_READY
        return put(out, (end.time_ns - start.time_ns) * (1 + self.drift) / 1e6, c_float)

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters):
        if low_32_bits(bx) * low_32_bits(by) * low_32_bits(bz) > 1024:
            return INVALID_VALUE
        name, ns = self.names[function], self.kernel_ns
        self.enqueue(
            self.stream(stream), ns(name, parameters) if callable(ns) else ns, "kernel", name
        )
        return self.advance(self.launch_ns)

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

    def cuMemAlloc(self, out, size):
        block = ctypes.create_string_buffer(size)
        self.memory[ctypes.addressof(block)] = block
        put(out, ctypes.addressof(block))

    def cuMemFree(self, address):
        self.memory.pop(address, None)

    def cuMemHostGetDevicePointer(self, out, address):
        put(out, address)

    def cuMemHostRegister(self):
        pass

    def _copy(self, name, dst, src, size, stream, blocks):
        ctypes.memmove(dst, src, size)
        end = self.enqueue(self.stream(stream), size // self.bytes_per_ns, "copy", name)
        self.advance(end - self.now if blocks else self.launch_ns)

    def cuMemcpyHtoD(self, dst, src, size):
        self._copy("HtoD", dst, src, size, 0, True)

    def cuMemcpyDtoH(self, dst, src, size):
        self._copy("DtoH", dst, src, size, 0, True)

    def cuMemcpyDtoD(self, dst, src, size):
        self._copy("DtoD", dst, src, size, 0, False)

    def cuMemcpyHtoDAsync(self, dst, src, size, stream):
        self._copy("HtoD", dst, src, size, stream, False)

    def cuMemcpyDtoHAsync(self, dst, src, size, stream):
        self._copy("DtoH", dst, src, size, stream, False)

    def cuMemcpyDtoDAsync(self, dst, src, size, stream):
        self._copy("DtoD", dst, src, size, stream, False)

    def cuMemsetD8(self, dst, value, size):
        self.cuMemsetD8Async(dst, value, size, 0)

    def cuMemsetD8Async(self, dst, value, size, stream):
        ctypes.memset(dst, value & 0xFF, size)
        self.enqueue(self.stream(stream), size // self.bytes_per_ns, "fill", "memset")

    cuMemAllocManaged = cuMemHostAlloc = cuMemAllocFromPoolAsync = cuMemAllocAsync = cuMemAlloc
    cuMemFreeHost = cuMemFreeAsync = cuMemFree
    cuMemHostUnregister = cuMemHostRegister
