"""The Python engine's writer of one process's trace file.

It writes a single stream for all threads, and is not thread-safe: its caller holds a lock.
"""

import contextlib
import errno
import os
from collections.abc import Callable
from typing import NamedTuple

from kprof.common import clock as system_clock
from kprof.common.console import notify
from kprof.common.files import open_private
from kprof.tracefile import layout as fmt
from kprof.tracefile import pauses
from kprof.tracefile.header import describe_full_file
from kprof.tracefile.layout import Label
from kprof.tracefile.packing import (
    commit_word,
    encode_text,
    hash_slots,
    header_size,
    pack_chunk,
    pack_header,
    pack_slot,
    pack_state,
    pack_texts,
    round_up_to_block,
)
from kprof.tracefile.usage import Usage, pack_usage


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


def _map(descriptor: int, offset: int, size: int) -> memoryview:
    # It is imported late because it loads ctypes, which a process that only reads does not need.
    from kprof.tracefile.mapping import map_file

    return map_file(descriptor, offset, size)


class FileWriter:
    """Appends records to a memory-mapped file, which is created when it is first needed.

    `prefix` is the start of the file's path, `meta` the JSON of its header, and `flags` the
    header's flags. `max_size` is in bytes, and `clock` returns nanoseconds. Only `create` raises
    an error. A record that cannot be written is counted in the header as dropped.
    """

    def __init__(
        self, prefix: bytes, meta: bytes, max_size: int, flags: int, clock: Callable[[], int]
    ) -> None:
        self.prefix, self.meta, self.max_size = prefix, meta, max_size
        self._flags, self._clock = flags, clock
        self._start = (clock(), system_clock.unix_ns())
        self._path = b""
        self._header: memoryview | None = None
        self._chunk: memoryview | None = None
        self._next = self._end = 0  # the offsets in `_chunk` of its free space
        self._hash = 0  # of the slots before `_next`
        self._size = self._chunk_bytes = self._chunk_count = 0
        self._dropped = self._loss_ns = self._loss_causes = self._ending = self._end_ns = 0
        self._context = self._next_id = 0  # the values that a reader has on reaching `_next`
        self._defined_labels: set[int] = set()
        self._last_record: Record | None = None
        self._failed = False
        self.has_grown = False  # set at each new chunk, for the caller to clear
        #: The path of the marker that exists during a `kprof pause`, for the caller to set.
        self.pause_marker = b""
        #: The header's pause flag, once the file exists.
        self.pause_flag: memoryview | None = None

    def create(self) -> None:
        """Create the file. It gets its name once it has a header, so no reader finds it empty."""
        size = header_size(self.meta)
        identity = (os.getpid(), os.getppid(), self._flags)
        head = pack_header(self.meta, self._state(size), *identity, *self._start)
        path = self._new_path()
        temporary_path = path + b".new"
        try:
            with open(temporary_path, "x+b", opener=open_private) as file:
                file.write(head)
                file.flush()
                header = _map(file.fileno(), 0, size)
            os.rename(temporary_path, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary_path)
            raise
        self._header, self._path, self._size = header, path, size
        self.pause_flag = pauses.new_flag(header, self.pause_marker)

    def write(self, record: Record) -> None:
        """Write a record. If an exception from a signal handler interrupts this, call it again.

        A second call with the same object does nothing if the first one wrote it.
        """
        if record is self._last_record:
            return
        if not (self._define_labels(record) and self._append(record)):
            self.drop(int(fmt.is_event(record.kind, record.flags)), 0)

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
        self._failed, self._end = True, self._next
        self._chunk = self._header = self.pause_flag = None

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
        chunk, start = self._chunk, self._next
        assert chunk is not None
        end = start + len(data)
        hashed = hash_slots(data, self._hash)
        word = commit_word(hashed, (end - fmt.CHUNK_HEADER_SIZE) // fmt.SLOT.size)
        last_record = self._last_record if record is None else record
        # Python runs signal handlers only at calls and loops, so none can interrupt these lines.
        chunk[start:end] = data
        chunk[fmt.COMMIT_OFFSET : fmt.COMMIT_OFFSET + 8] = word
        self._next, self._hash, self._last_record = end, hashed, last_record

    def _reserve(self, size: int, time_ns: int) -> bool:
        """Make sure that `size` bytes are free in the chunk. Return False if that is impossible."""
        if self._next + size <= self._end:
            return True
        if self._failed:
            return False
        try:
            if self._header is None:
                self.create()
            if self._grow(size, time_ns):
                return True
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
        self._failed, self._end, self._loss_ns = True, self._next, time_ns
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

    def _grow(self, needed: int, time_ns: int) -> bool:
        """Start a chunk with at least `needed` free bytes. Return False at the size limit."""
        space_left = (self.max_size - self._size) // fmt.BLOCK * fmt.BLOCK
        size = min(round_up_to_block(self._chunk_bytes // 4), fmt.MAX_CHUNK, space_left)
        size = max(size, round_up_to_block(fmt.CHUNK_HEADER_SIZE + needed))
        if size > space_left:
            return False
        with open(self._path, "r+b") as file:
            file.seek(self._size)
            # Write real zeros, so that a full disk is an error now, and not a SIGBUS later.
            file.write(bytes(size))
            file.flush()
            chunk = _map(file.fileno(), self._size, size)
        header = pack_chunk(
            size, self._chunk_count, 1, time_ns, self._clock(), system_clock.unix_ns()
        )
        header = (header + commit_word(fmt.HASH_FACTOR, 0)).ljust(fmt.CHUNK_HEADER_SIZE, b"\0")

        chunk[: fmt.CHUNK_HEADER_SIZE] = header
        self._chunk, self._next, self._end = chunk, fmt.CHUNK_HEADER_SIZE, size
        self._hash = fmt.HASH_FACTOR
        self._context = self._next_id = 0
        self._chunk_count += 1
        self.has_grown = True
        self._size += size
        self._chunk_bytes += size
        self._store_state()
        return True

    def _store_state(self) -> None:
        if self._header is not None:
            state = self._state(self._size)
            self._header[fmt.STATE_OFFSET : fmt.STATE_OFFSET + fmt.STATE.size] = state

    def _state(self, size: int) -> bytes:
        """Return the part of the header that is updated in place, for a file of `size` bytes."""
        losses = self._dropped, self._loss_ns, self._loss_causes
        return pack_state(size, *losses, self._ending, self._end_ns)
