"""The Python engine's writer of one process's trace file.

It writes a single stream for all threads, and is not thread-safe: its caller holds a lock.
"""

import contextlib
import errno
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from kprof.common import clock as system_clock
from kprof.common.console import notify
from kprof.common.files import open_private
from kprof.tracefile import layout as fmt
from kprof.tracefile import pauses
from kprof.tracefile.header import describe_full_file
from kprof.tracefile.layout import Label
from kprof.tracefile.packing import (
    encode_text,
    header_size,
    pack_header,
    pack_slot,
    pack_state,
    pack_texts,
)
from kprof.tracefile.streams import FileSpace, NoRoomError, Stream, map_part
from kprof.tracefile.usage import Usage, pack_usage

if TYPE_CHECKING:
    from kprof.tracefile.fold.folding import Folding

# Folding starts while there is still room for the totals: an eighth of the size limit, within these
# bounds, and at most half of it.
_MIN_ROOM_FOR_TOTALS = 256 << 10
_MAX_ROOM_FOR_TOTALS = 16 << 20
# A fold waits up to this many slots for the end of a span, so as not to lengthen a short one.
_MAX_FOLD_DELAY = 32


class Record(NamedTuple):
    """A timed record to be written."""

    kind: int
    flags: int
    label_id: int
    label: Label | None
    time_ns: int
    context: int  # thread << 32 | track
    event_id: int = 0  # for a numbered begin
    # The tag and the value of each field. An end's counters are fields: see `layout.counter_tag`.
    fields: tuple[tuple[int, int], ...] = ()
    mentioned: tuple[tuple[int, Label | None], ...] = ()  # the labels in its fields, with their ids


class FileWriter:
    """Appends records to a memory-mapped file, which is created when it is first needed.

    `prefix` is the start of the file's path, `meta` the JSON of its header, and `flags` the
    header's flags. `max_size` is in bytes, and `clock` returns nanoseconds. Only `create` raises
    an error. Near its size limit the file is folded, so that its space can be reused. A record that
    still cannot be written is counted in the header as dropped.
    """

    def __init__(
        self, prefix: bytes, meta: bytes, max_size: int, flags: int, clock: Callable[[], int]
    ) -> None:
        self.prefix, self.meta, self.max_size = prefix, meta, max_size
        self.flags, self._clock = flags, clock
        self._start = (clock(), system_clock.unix_ns())
        self._path = b""
        self._header: memoryview | None = None
        self._space = FileSpace(b"", 0, max_size, clock)  # `create` replaces it
        self._stream = Stream(1)
        self._folding: Folding | None = None
        self._dropped = self._loss_ns = self._loss_causes = self._ending = self._end_ns = 0
        self._context = self._next_id = 0  # the values that a reader has at the stream's end
        self._defined_labels: set[int] = set()
        self._failed = False
        self.has_grown = False  # set at each new chunk, for the caller to clear
        #: The path of the marker that exists during a `kprof pause`, for the caller to set.
        self.pause_marker = b""
        #: The header's pause flag, once the file exists.
        self.pause_flag: memoryview | None = None

    def create(self) -> None:
        """Create the file. It gets its name once it has a header, so no reader finds it empty."""
        size = header_size(self.meta)
        identity = (os.getpid(), os.getppid(), self.flags)
        head = pack_header(self.meta, self._state(size), *identity, *self._start)
        path = self._new_path()
        temporary_path = path + b".new"
        try:
            with open(temporary_path, "x+b", opener=open_private) as file:
                file.write(head)
                file.flush()
                header = map_part(file.fileno(), 0, size)
            os.rename(temporary_path, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary_path)
            raise
        space = FileSpace(path, size, self.max_size, self._clock)
        self._header, self._path, self._space = header, path, space
        self.pause_flag = pauses.new_flag(header, self.pause_marker)

    def write(self, record: Record) -> None:
        """Write a record. If an exception from a signal handler interrupts this, call it again.

        A second call with the same object does nothing if the first one wrote it.
        """
        if record is self._stream.last_source:
            return
        if not (self._define_labels(record) and self._append(record)):
            self.drop(int(fmt.is_event(record.kind, record.flags)), 0)
        elif self._folding is not None:
            slots_overdue = self._stream.slot_count - self._folding.due_at_slot
            if slots_overdue >= (0 if record.kind == fmt.END else _MAX_FOLD_DELAY):
                self._attempt(self._fold_if_possible, record.time_ns)

    def write_meta(self, key: str, value: str, create_file: bool = False) -> None:
        """Write a META record, if the file exists or `create_file` is set."""
        if self._header is None and not create_file:
            return  # a worker with no events leaves no file
        texts = encode_text(key, fmt.MAX_FILE_BYTES), encode_text(value, fmt.MAX_NAME_BYTES)
        self._put_definition(pack_texts(fmt.META, 0, 0, 0, *texts), self._clock())

    def drop(self, count: int, cause: int) -> None:
        """Record in the header that `count` events were lost. `cause` is a LOSS_ bit, or 0."""
        self._dropped += count
        self._loss_causes |= cause
        self._store_state()

    @property
    def takes_usage(self) -> bool:
        """Whether the file exists, and its recording has not ended."""
        return self._header is not None and self._ending == fmt.RUNNING

    def write_usage(self, usage: Usage) -> None:
        """Store the process's resource usage in the header, if the file exists."""
        if self._header is not None:
            self._header[-fmt.USAGE_SIZE :] = pack_usage(usage)

    def set_ending(self, ending: int) -> None:
        """Record in the header that the recording has now STOPPED, or the process EXITED."""
        self._ending, self._end_ns = ending, self._clock()
        self._store_state()

    def close(self) -> None:
        """Release the mappings. Nothing more is written."""
        self._failed = True
        self._header = self._folding = self.pause_flag = None
        self._stream.close()

    def _new_path(self, tag: bytes = b"") -> bytes:
        """Return an unused path for a file of this process, with `tag` before its suffix."""
        nonce = system_clock.unix_ns()
        return b"%s-%d-%x%s%s" % (self.prefix, os.getpid(), nonce, tag, fmt.SUFFIX.encode())

    def _define_labels(self, record: Record) -> bool:
        """Write the record's labels that the file lacks. Return whether there was space."""
        for label_id, label in ((record.label_id, record.label), *record.mentioned):
            if label is None or label_id in self._defined_labels:
                continue
            texts = (
                encode_text(label.name, fmt.MAX_NAME_BYTES),
                encode_text(label.file, fmt.MAX_FILE_BYTES),
            )
            value = label.dev_id | label.line << 32
            data = pack_texts(fmt.LABEL, label.category, label_id, value, *texts)
            if not self._put_definition(data, record.time_ns):
                return False
            self._defined_labels.add(label_id)
        return True

    def _append(self, record: Record) -> bool:
        """Write a record, after any CONTEXT and NEXT_ID it needs. Return whether it fitted."""
        kind, flags, label_id, _, time_ns, context, event_id, fields, _ = record
        length = 1 + len(fields)
        if not self._reserve((length + 2) * fmt.SLOT.size, time_ns):
            return False
        if context != self._context:
            self._put(pack_slot(fmt.CONTEXT, 0, 1, 0, context))
            self._context = context
        if kind == fmt.BEGIN and flags & fmt.BEGIN_NUMBERED:
            if event_id != self._next_id:
                self._put(pack_slot(fmt.NEXT_ID, 0, 1, 0, event_id))
            self._next_id = event_id + 1
        data = pack_slot(kind, flags, length, label_id, time_ns)
        for tag, value in fields:
            data += pack_slot(fmt.FIELD, 0, 0, tag, value)
        self._put(data, record)
        return True

    def _put_definition(self, data: bytes, time_ns: int) -> bool:
        """Write the slots of a LABEL or META record. Return whether there was space."""
        if not self._reserve(len(data), time_ns):
            return False
        self._put(data)
        return True

    def _put(self, data: bytes, record: Record | None = None) -> None:
        """Copy slots into reserved space and publish them. `record` is the one that they encode."""
        self._stream.put(data, record)

    def _reserve(self, size: int, time_ns: int) -> bool:
        """Make sure that `size` bytes are free in the chunk. Return False if that is impossible."""
        if self._stream.has_room(size):
            return True
        return not self._failed and self._attempt(lambda: self._grow(size, time_ns), time_ns)

    def _attempt(self, action: Callable[[], None], time_ns: int) -> bool:
        """Call a function that needs space in the file. If it fails, stop and return False."""
        try:
            action()
            self._store_state()
            return True
        except NoRoomError:
            error_number = 0
        except MemoryError:
            error_number = errno.ENOMEM
        except OSError as error:
            if error.errno is None:  # a signal handler raised it, as with a TimeoutError
                raise
            error_number = error.errno
        self._fail(error_number, time_ns)
        return False

    def _fail(self, error_number: int, time_ns: int) -> None:
        """Stop writing, and say why. `error_number` is an errno, or 0 at the size limit."""
        # Stop for good. If a later, smaller record were written, the file would have a gap.
        self._failed, self._loss_ns, self._folding = True, time_ns, None
        self._stream.end = self._stream.next
        cause = fmt.LOSS_WRITE_FAILED if error_number else fmt.LOSS_SIZE_LIMIT
        self.drop(0, cause | error_number << fmt.LOSS_ERRNO_SHIFT)
        # Nobody reads a trace that has been deleted, or the file that measures kprof's overhead.
        if error_number == errno.ENOENT or self.meta == b"{}":
            return
        if self._header is None:
            # An empty file needs no disk space and no descriptor. Its name tells readers the rest.
            with contextlib.suppress(OSError, AttributeError):
                os.mknod(self._new_path(b".errno-%d" % error_number))
        reason = describe_full_file(self._loss_causes)
        notify(f"process {os.getpid()} is not recorded from here on: {reason}")

    def _grow(self, needed: int, time_ns: int) -> None:
        """Start a chunk with at least `needed` free bytes, or raise NoRoomError or OSError."""
        if self._header is None:
            self.create()
        if self._folding is None and self._should_fold():
            self._start_folding()
        self._context = self._next_id = 0  # a chunk must be readable without earlier ones
        while True:
            try:
                self._space.extend(self._stream, needed, time_ns)
                break
            except NoRoomError:
                if self._folding is None or not self._folding.fold():
                    raise
        self.has_grown = True

    def _should_fold(self) -> bool:
        if self.flags & fmt.FILE_TOTALS_ONLY:
            return True
        room = min(max(self.max_size // 8, _MIN_ROOM_FOR_TOTALS), _MAX_ROOM_FOR_TOTALS)
        room = min(room, self.max_size // 2)
        is_near_limit = self._space.size + self._space.max_chunk + room > self.max_size
        return is_near_limit and self.max_size >= fmt.MIN_FOLDED_SIZE

    def _start_folding(self) -> None:
        try:
            from kprof.tracefile.fold.folding import Folding
            from kprof.tracefile.fold.pause_times import PauseTimes
        except (ImportError, RecursionError):  # Python is shutting down, or its stack is full
            return
        assert self._header is not None
        # From now on, a reader of format 1 must refuse the file.
        self._header[len(fmt.MAGIC)] = fmt.FOLDED_VERSION
        pause_times = PauseTimes(self._header, self.pause_marker)
        self._folding = Folding(self._stream, self._space, self._start[0], self.flags, pause_times)

    def _fold_if_possible(self) -> None:
        """Fold, unless the program is so near its recursion limit that this must wait."""
        with contextlib.suppress(RecursionError):
            if self._folding is not None:
                self._folding.fold()

    def _store_state(self) -> None:
        if self._header is not None:
            state = self._state(self._space.size)
            self._header[fmt.STATE_OFFSET : fmt.STATE_OFFSET + fmt.STATE.size] = state

    def _state(self, size: int) -> bytes:
        """Return the part of the header that is updated in place, for a file of `size` bytes."""
        losses = self._dropped, self._loss_ns, self._loss_causes
        return pack_state(size, *losses, self._ending, self._end_ns)
