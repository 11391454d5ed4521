"""Encoding the line sampler's samples for Perfetto.

A CPU sample becomes a `PerfSample`, of which Perfetto draws flame graphs. Those count samples and
have no weights, so a sample that stands for several sampling periods is repeated. Time off the CPU
becomes a slice on its thread's track, with the stack as an argument.
"""

from collections.abc import Callable, Iterator

import numpy as np

from kprof.analysis.timeline.batches import SampleFrame, TimelineBatch
from kprof.common.text import visible
from kprof.report.export.perfetto_proto import (
    Callstack,
    DebugAnnotation,
    Frame,
    InternedData,
    Mapping,
    PerfSample,
    PerfSampleDefaults,
    ThreadDescriptor,
    Timebase,
    Trace,
    TracePacket,
    TracePacketDefaults,
    TrackDescriptor,
    TrackEvent,
    encode_field,
)
from kprof.report.export.source import ExportSource, frame_name

_FIRST_SEQUENCE = 2  # spans are in sequence 1
_MAX_REPEATS = 2500  # ten seconds at the default rate; it bounds the output for a damaged weight
_BLOCK_BYTES = 1 << 16


class SampleEncoder:
    """Encodes the samples of a stream's batches. `new_uuid` returns an unused id for a track."""

    def __init__(self, source: ExportSource, new_uuid: Callable[[], int]) -> None:
        self._source = source
        self._new_uuid = new_uuid
        self._used_tids = set(source.pids)
        self._sequence: _Sequence | None = None  # of the process that is being read

    def packets(self, batch: TimelineBatch) -> Iterator[bytes]:
        """Yield the packets for a batch's samples, in blocks."""
        if not len(batch.samples.stack):
            return
        if self._sequence is None or self._sequence.process != batch.process:
            self._sequence = _Sequence(self._source, batch.process, self._new_thread)
        block = bytearray()
        for packet in self._sequence.packets(batch):
            block += packet
            if len(block) >= _BLOCK_BYTES:
                yield bytes(block)
                block.clear()
        yield bytes(block)

    def _new_thread(self, process: int, thread_id: int) -> "_Thread":
        """Perfetto identifies a thread by its id alone, so a repeated id is replaced."""
        if thread_id == self._source.stream.run.processes[process].header.pid:
            return _Thread(self._source.pids[process], self._new_uuid())
        while thread_id in self._used_tids or not 0 < thread_id < 1 << 31:
            thread_id = next(self._source.spare_pids)
        self._used_tids.add(thread_id)
        return _Thread(thread_id, self._new_uuid())


class _Thread:
    """A sampled thread: its id and its track's in the export, and its latest sample's time."""

    def __init__(self, tid: int, track_uuid: int) -> None:
        self.tid = tid
        self.track_uuid = track_uuid
        self.latest_ns = 0


class _Sequence:
    """The packets of one process. A sequence has its own interned stacks and its own counter."""

    def __init__(
        self, source: ExportSource, process: int, new_thread: Callable[[int, int], _Thread]
    ) -> None:
        assert source.stream.sampled is not None
        self.process = process
        self._source = source
        self._sampled = source.stream.sampled
        self._new_thread = new_thread
        self._id_field = encode_field(TracePacket.SEQUENCE_ID, _FIRST_SEQUENCE + process)
        self._threads: dict[int, _Thread] = {}
        self._iids: dict[int, dict[bytes, int]] = {}  # by table, and then by encoded entry
        self._definitions = bytearray()  # of the entries that are interned but not yet sent
        self._frame_iids: dict[int, int] = {}  # by frame index
        self._stack_iids: dict[int, int] = {}  # by stack index
        self._has_started = False
        self._period_ns = 0  # the usual weight of a CPU sample; 0 until there has been one
        self._cpu_ns = 0

    def packets(self, batch: TimelineBatch) -> Iterator[bytes]:
        """Yield the packets for a batch's samples, each after the definitions that it needs."""
        samples = batch.samples
        if not self._period_ns and not samples.waiting.all():
            self._period_ns = max(int(np.median(samples.weight_ns[~samples.waiting])), 1)
        if not self._has_started:
            self._has_started = True
            yield self._first_packet()
        samples = samples._replace(time_ns=(samples.time_ns - self._source.stream.start_ns).clip(0))
        for thread_id, end_ns, weight_ns, is_waiting, stack in zip(
            *(column.tolist() for column in samples), strict=True
        ):
            if thread_id not in self._threads:
                yield self._add_thread(thread_id)
            if not is_waiting and stack not in self._stack_iids:
                yield self._add_stack(stack)
            thread = self._threads[thread_id]
            # Waiting is an estimate, so it can appear to begin before the previous sample.
            start_ns = min(max(end_ns - weight_ns, thread.latest_ns), end_ns)
            thread.latest_ns = end_ns
            if is_waiting:
                yield from self._waiting_slice(thread, stack, start_ns, end_ns)
            else:
                yield from self._perf_samples(thread, stack, start_ns, end_ns, weight_ns)

    def _first_packet(self) -> bytes:
        timebase = encode_field(Timebase.NAME, "sampled CPU time (ns)")
        if self._period_ns:
            timebase += encode_field(Timebase.PERIOD, self._period_ns)
        perf_defaults = encode_field(PerfSampleDefaults.TIMEBASE, timebase)
        defaults = encode_field(TracePacketDefaults.PERF_SAMPLE_DEFAULTS, perf_defaults)
        return self._packet(encode_field(TracePacket.DEFAULTS, defaults), TracePacket.STATE_CLEARED)

    def _perf_samples(
        self, thread: _Thread, stack: int, start_ns: int, end_ns: int, weight_ns: int
    ) -> Iterator[bytes]:
        """Yield one sample for each period of `weight_ns`, spread evenly up to `end_ns`."""
        fields = encode_field(PerfSample.PID, self._source.pids[self.process])
        fields += encode_field(PerfSample.TID, thread.tid)
        fields += encode_field(PerfSample.CALLSTACK_IID, self._stack_iids[stack])
        fields += encode_field(PerfSample.CPU_MODE, PerfSample.MODE_USER)
        count = min(max(round(weight_ns / self._period_ns), 1), _MAX_REPEATS)
        for number in range(1, count + 1):
            cpu_ns = min(self._cpu_ns + weight_ns * number // count, (1 << 63) - 1)
            sample = fields + encode_field(PerfSample.TIMEBASE_COUNT, cpu_ns)
            time_ns = start_ns + (end_ns - start_ns) * number // count
            yield self._packet(
                encode_field(TracePacket.TIMESTAMP, time_ns)
                + encode_field(TracePacket.PERF_SAMPLE, sample)
            )
        self._cpu_ns += weight_ns

    def _waiting_slice(
        self, thread: _Thread, stack: int, start_ns: int, end_ns: int
    ) -> Iterator[bytes]:
        # An event can refer to an interned stack, but older viewers report that as an error.
        names = [frame_name(self._sampled.frames[frame]) for frame in self._sampled.stacks[stack]]
        annotation = encode_field(DebugAnnotation.NAME, "stack")
        annotation += encode_field(DebugAnnotation.STRING_VALUE, " > ".join(names))
        begin = encode_field(TrackEvent.TYPE, TrackEvent.SLICE_BEGIN)
        begin += encode_field(TrackEvent.NAME, f"waiting in {names[-1]}")
        begin += encode_field(TrackEvent.DEBUG_ANNOTATION, annotation)
        end = encode_field(TrackEvent.TYPE, TrackEvent.SLICE_END)
        track = encode_field(TrackEvent.TRACK_UUID, thread.track_uuid)
        for time_ns, event in ((start_ns, begin), (end_ns, end)):
            yield self._packet(
                encode_field(TracePacket.TIMESTAMP, time_ns)
                + encode_field(TracePacket.TRACK_EVENT, event + track)
            )

    def _add_thread(self, thread_id: int) -> bytes:
        """Return the packet that describes a new thread."""
        self._threads[thread_id] = thread = self._new_thread(self.process, thread_id)
        name = f"samples of {self._source.thread_name(self.process, thread_id)}"
        fields = encode_field(ThreadDescriptor.PID, self._source.pids[self.process])
        fields += encode_field(ThreadDescriptor.TID, thread.tid)
        fields += encode_field(ThreadDescriptor.THREAD_NAME, name)
        descriptor = encode_field(TrackDescriptor.UUID, thread.track_uuid)
        descriptor += encode_field(TrackDescriptor.THREAD, fields)
        return self._packet(encode_field(TracePacket.TRACK_DESCRIPTOR, descriptor))

    def _add_stack(self, stack: int) -> bytes:
        """Return the packet that defines a new stack, and those of its frames that are new."""
        frame_ids = b""
        for frame in self._sampled.stacks[stack]:
            if frame not in self._frame_iids:
                self._frame_iids[frame] = self._intern_frame(self._sampled.frames[frame], frame)
            frame_ids += encode_field(Callstack.FRAME_ID, self._frame_iids[frame])
        self._stack_iids[stack] = self._intern(InternedData.CALLSTACKS, frame_ids)
        definitions = bytes(self._definitions)
        self._definitions.clear()
        return self._packet(encode_field(TracePacket.INTERNED_DATA, definitions))

    def _intern_frame(self, frame: SampleFrame, index: int) -> int:
        # Perfetto requires a "mapping", which is the binary that a frame's code is in.
        module = frame.library or ("compiled" if frame.compiled else "Python")
        path_iid = self._intern_text(InternedData.MAPPING_PATHS, visible(module))
        mapping = encode_field(Mapping.PATH_STRING_ID, path_iid)
        name_iid = self._intern_text(InternedData.FUNCTION_NAMES, frame_name(frame))
        fields = encode_field(Frame.FUNCTION_NAME_ID, name_iid)
        fields += encode_field(Frame.MAPPING_ID, self._intern(InternedData.MAPPINGS, mapping))
        # It merges frames with one name and address, even if their files differ.
        fields += encode_field(Frame.REL_PC, index)
        if frame.file:
            file_iid = self._intern_text(InternedData.SOURCE_PATHS, visible(frame.file))
            fields += encode_field(Frame.SOURCE_PATH_IID, file_iid)
        if frame.line:
            fields += encode_field(Frame.LINE_NUMBER, frame.line & 0xFFFFFFFF)
        return self._intern(InternedData.FRAMES, fields)

    def _intern_text(self, table: int, text: str) -> int:
        return self._intern(table, encode_field(InternedData.NAME, text))

    def _intern(self, table: int, entry: bytes) -> int:
        """Return the id of an encoded entry in one of the tables of `InternedData`."""
        iids = self._iids.setdefault(table, {})
        if entry not in iids:
            iids[entry] = iid = len(iids) + 1
            self._definitions += encode_field(table, encode_field(InternedData.IID, iid) + entry)
        return iids[entry]

    def _packet(self, fields: bytes, flags: int = TracePacket.NEEDS_STATE) -> bytes:
        flags_field = encode_field(TracePacket.SEQUENCE_FLAGS, flags)
        return encode_field(Trace.PACKET, self._id_field + flags_field + fields)
