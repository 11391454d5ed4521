"""The stub's driver functions that capture a stream into a graph, and launch the graph."""

import contextlib
import threading
from ctypes import addressof, c_int, c_uint64

from support.cuda_stub.machine import (
    CAPTURE_IMPLICIT,
    CAPTURE_INVALIDATED,
    CAPTURE_UNSUPPORTED,
    CAPTURE_WRONG_THREAD,
    GLOBAL,
    ILLEGAL_STATE,
    LEGACY,
    RELAXED,
    Capture,
    Machine,
    low_32_bits,
    put,
)

_NONE, _ACTIVE, _INVALIDATED = range(3)  # CUstreamCaptureStatus


class Graphs(Machine):
    @contextlib.contextmanager
    def capturing(self, stream, mode=GLOBAL):
        """Capture a numba stream during the block, and yield the Capture."""
        graph = c_uint64()
        assert self.call("cuStreamBeginCapture", [int(stream), mode]) == 0
        try:
            yield self.stream(int(stream)).capture
        finally:
            self.call("cuStreamEndCapture", [int(stream), addressof(graph)])

    def cuStreamBeginCapture(self, handle, mode):
        stream = self.stream(handle)
        if stream.handle == LEGACY:
            return CAPTURE_UNSUPPORTED
        if stream.capture:
            return ILLEGAL_STATE
        stream.capture = Capture(low_32_bits(mode), threading.get_ident())
        return 0

    def cuStreamEndCapture(self, handle, out):
        stream = self.stream(handle)
        if not (capture := stream.capture):
            return ILLEGAL_STATE
        if capture.mode != RELAXED and capture.thread != threading.get_ident():
            return CAPTURE_WRONG_THREAD
        for each in stream.context.streams:  # other streams join it by waiting for its events
            if each.capture is capture:
                each.capture = None
        capture.ended = True
        if capture.invalidated:
            put(out, 0)
            return CAPTURE_INVALIDATED
        graph = self.new_handle(self.graphs, 0x50000000)
        self.graphs[graph] = capture.nodes
        return put(out, graph)

    def cuStreamIsCapturing(self, handle, out):
        stream = self.stream(handle)
        if self.captures_joined_by(stream):
            return CAPTURE_IMPLICIT  # this call alone leaves those captures valid
        if not stream.capture:
            return put(out, _NONE, c_int)
        return put(out, _INVALIDATED if stream.capture.invalidated else _ACTIVE, c_int)

    def cuStreamGetCaptureInfo(self, handle, status, capture_id, graph):
        """cuda.core asks for the graph before the capture ends, and here it has no handle yet."""
        put(capture_id, id(self.stream(handle).capture))
        put(graph, 0)
        return self.cuStreamIsCapturing(handle, status)

    def cuThreadExchangeStreamCaptureMode(self, address):
        mode = c_int.from_address(address)
        mode.value, self.thread.capture_mode = self.thread.capture_mode, mode.value

    def cuGraphInstantiateWithFlags(self, out, graph):
        executable = self.new_handle(self.graphs, 0x50000000)
        self.graphs[executable] = self.find(self.graphs, graph)
        put(out, executable)

    def cuGraphLaunch(self, graph, stream):
        for node in self.find(self.graphs, graph):
            self.enqueue(self.stream(stream), *node)
        self.advance(self.launch_ns)

    def cuGraphDestroy(self, graph):
        self.graphs.pop(graph, None)

    cuGraphExecDestroy = cuGraphDestroy
