"""Writes one process's file, for the Python engine. Callers take turns; it has one stream."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from kprof.common.files import private
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.packing import (
    commit_word,
    encode,
    hash_slots,
    header_size,
    pack_chunk,
    pack_header,
    pack_slot,
    pack_state,
    pack_texts,
    whole_blocks,
)


class Record(NamedTuple):
    kind: int
    flags: int
    label_id: int
    label: Label | None
    time_ns: int
    context: int
    event_id: int = 0
    fields: tuple[tuple[int, int], ...] = ()
    mentioned: tuple[tuple[int, Label | None], ...] = ()  # the labels that its fields hold


def _map(descriptor: int, offset: int, size: int) -> memoryview:
    from kprof.tracefile.mapping import map_file  # needs ctypes, which a reader does not

    return map_file(descriptor, offset, size)


class FileWriter:
    """Appends records to a memory-mapped file. Only `create` raises; a loss is counted."""

    def __init__(
        self, prefix: bytes, meta: bytes, max_size: int, flags: int, clock: Callable[[], int]
    ) -> None:
        self.prefix, self.meta, self.max_size = prefix, meta, max_size
        self._flags, self._clock = flags, clock
        self._start = (clock(), time.time_ns())
        self._path = b""
        self._header: memoryview | None = None
        self._chunk: memoryview | None = None
        self._next = self._end = 0  # offsets in `_chunk`
        self._hash = 0  # of the slots before `_next`
        self._size = self._written = self._chunks = 0
        self._dropped = self._loss_ns = self._loss_causes = self._ending = self._end_ns = 0
        self._context = self._next_id = 0  # what a reader believes at `_next`
        self._defined: set[int] = set()
        self._last: Record | None = None
        self._failed = False

    def create(self) -> None:
        """Make the file. It is renamed once it has a header, so no reader meets it empty."""
        size, identity = header_size(self.meta), (os.getpid(), os.getppid(), self._flags)
        head = pack_header(self.meta, self._state(size), *identity, *self._start)
        path = b"%s-%d-%x%s" % (self.prefix, os.getpid(), time.time_ns(), fmt.SUFFIX.encode())
        draft = path + b".new"
        try:
            with open(draft, "x+b", opener=private) as file:
                file.write(head)
                file.flush()
                header = _map(file.fileno(), 0, fmt.META_OFFSET)
            os.rename(draft, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise
        self._header, self._path, self._size = header, path, size

    def write(self, record: Record) -> None:
        """Write a record. If an interrupt cut this short, it is safe to call again."""
        if record is not self._last and not (self._define(record) and self._append(record)):
            self.drop(int(fmt.is_event(record.kind, record.flags)), 0)

    def write_meta(self, key: str, value: str) -> None:
        if self._header is None:
            return  # a worker with no events leaves no file
        texts = encode(key, fmt.MAX_FILE_BYTES), encode(value, fmt.MAX_NAME_BYTES)
        self._put_whole(pack_texts(fmt.META, 0, 0, 0, *texts), self._clock())

    def drop(self, count: int, cause: int) -> None:
        self._dropped += count
        self._loss_causes |= cause
        self._store_state()

    def set_ending(self, ending: int) -> None:
        self._ending, self._end_ns = ending, self._clock()
        self._store_state()

    def close(self) -> None:
        self._failed, self._end = True, self._next
        self._chunk = self._header = None

    def _define(self, record: Record) -> bool:
        for label_id, label in ((record.label_id, record.label), *record.mentioned):
            if label is None or label_id in self._defined:
                continue
            texts = encode(label.name, fmt.MAX_NAME_BYTES), encode(label.file, fmt.MAX_FILE_BYTES)
            place = label.dev_id | label.line << 32
            data = pack_texts(fmt.LABEL, label.category, label_id, place, *texts)
            if not self._put_whole(data, record.time_ns):
                return False
            self._defined.add(label_id)
        return True

    def _append(self, record: Record) -> bool:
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

    def _put_whole(self, data: bytes, time_ns: int) -> bool:
        if not self._reserve(len(data), time_ns):
            return False
        self._put(data)
        return True

    def _put(self, data: bytes, record: Record | None = None) -> None:
        chunk, start = self._chunk, self._next
        assert chunk is not None
        end = start + len(data)
        hashed = hash_slots(data, self._hash)
        word = commit_word(hashed, (end - fmt.CHUNK_HEADER_SIZE) // fmt.SLOT.size)
        # With no call among these lines, no signal handler can part them.
        chunk[start:end] = data
        chunk[fmt.COMMIT_OFFSET : fmt.COMMIT_OFFSET + 8] = word
        self._next, self._hash, self._last = end, hashed, record or self._last

    def _reserve(self, size: int, time_ns: int) -> bool:
        if self._next + size <= self._end:
            return True
        if self._failed:
            return False
        try:
            if self._header is None:
                self.create()
            if self._grow(size, time_ns):
                return True
            cause = fmt.LOSS_SIZE_LIMIT
        except OSError as error:
            if error.errno is None:  # a signal handler's own, such as a TimeoutError
                raise
            cause = fmt.LOSS_WRITE_FAILED
        # A smaller record must not slip in after a gap.
        self._failed, self._end, self._loss_ns = True, self._next, time_ns
        self.drop(0, cause)
        return False

    def _grow(self, needed: int, time_ns: int) -> bool:
        left = (self.max_size - self._size) // fmt.BLOCK * fmt.BLOCK
        size = min(whole_blocks(self._written // 4), fmt.MAX_CHUNK, left)
        size = max(size, whole_blocks(fmt.CHUNK_HEADER_SIZE + needed))
        if size > left:
            return False
        with open(self._path, "r+b") as file:
            file.seek(self._size)
            file.write(bytes(size))  # real zeros: a full disk must fail now, not as a SIGBUS
            file.flush()
            chunk = _map(file.fileno(), self._size, size)
        header = pack_chunk(size, self._chunks, 1, time_ns, self._clock(), time.time_ns())
        header = (header + commit_word(fmt.HASH_FACTOR, 0)).ljust(fmt.CHUNK_HEADER_SIZE, b"\0")

        chunk[: fmt.CHUNK_HEADER_SIZE] = header
        self._chunk, self._next, self._end = chunk, fmt.CHUNK_HEADER_SIZE, size
        self._hash = fmt.HASH_FACTOR
        self._context = self._next_id = 0
        self._chunks += 1
        self._size += size
        self._written += size
        self._store_state()
        return True

    def _store_state(self) -> None:
        if self._header is not None:
            self._header[fmt.STATE_OFFSET : fmt.STATE_OFFSET + fmt.STATE.size] = self._state(
                self._size
            )

    def _state(self, size: int) -> bytes:
        losses = self._dropped, self._loss_ns, self._loss_causes
        return pack_state(size, *losses, self._ending, self._end_ns)
