"""Writing the client's copy of a worker's trace file, from the updates that uploader.py describes.

The copy is a valid trace file at every moment, so a viewer can follow it. Updates are not trusted:
a worker chooses neither the file's name nor an offset in it, and a bad value raises ValueError.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable
from typing import Any, BinaryIO

from kprof.common.files import open_private
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.packing import commit_word, header_size, pack_chunk, pack_header, pack_state
from kprof.tracefile.usage import unpack_usage

_MAX_METADATA_BYTES = 1 << 22
_MAX_HOST_LENGTH = 64
# A folded file's copy can exceed the size limit: new chunks arrive before the old ones are freed,
# and a free chunk may be too small to reuse.
_FOLDED_SIZE_FACTOR = 3
_UINT32_END = 1 << 32
_UINT64_END = 1 << 64


class FileCopy:
    """A copy, in `folder`, of one worker's trace file. Its chunks may take up to `max_size` bytes.

    `identity` is the pid, the parent's pid, the flags, and the start time in nanoseconds on the
    worker's clock and as a Unix time.
    """

    def __init__(self, folder: str, identity: list[int], metadata: dict[str, Any], max_size: int):
        pid, ppid, flags, self._start_ns, self._start_unix_ns = _checked_numbers(identity)
        text = json.dumps(metadata).encode()
        if len(text) > _MAX_METADATA_BYTES or max(pid, ppid, flags) >= _UINT32_END:
            raise ValueError("a header is out of range")
        self._size = self._header_size = header_size(text)
        self._max_size = max_size
        self._chunks: dict[int, tuple[int, int]] = {}  # the offset and size of each, by its number
        self._free_chunks: list[tuple[int, int]] = []
        self._is_folded = False
        self._has_draft = False  # if so, changes go to a second file, which will replace this one
        self._published_size = self._size  # of the file at `path`
        self._state = [0, self._start_ns, 0, fmt.RUNNING, self._start_ns]  # as in an update
        self._transfer_loss = fmt.LOSS_UNSENT  # loss causes to add to the worker's own

        host = str(metadata.get("host"))[:_MAX_HOST_LENGTH]
        host = re.sub(r"[^\w-]", "_", host, flags=re.ASCII) or "host"
        self.path = os.path.join(folder, f"{host}-{pid}-{os.urandom(8).hex()}{fmt.SUFFIX}")
        flags |= fmt.FILE_WORKER
        header = pack_header(
            text, self._packed_state(), pid, ppid, flags, self._start_ns, self._start_unix_ns
        )
        self._draft_path = self.path + ".new"
        try:  # so that no reader finds half a header
            with open(self._draft_path, "xb", opener=open_private) as file:
                file.write(header)
            os.rename(self._draft_path, self.path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(self._draft_path)
            raise

    @property
    def is_complete(self) -> bool:
        """Whether the worker has sent the file to its end."""
        return not self._transfer_loss

    def apply(self, update: dict[str, Any]) -> None:
        """Write an update's records, and then its state."""
        dropped, loss_ns, causes, ending, end_ns = _checked_numbers(update["state"])
        if ending > fmt.EXITED or causes >= fmt.LOSS_UNSENT:
            raise ValueError("a file's state is out of range")
        for arguments in update["chunks"]:
            self._write(*arguments)
        for name, *arguments in update.get("steps", ()):
            self._mark_folded()
            _STEPS[name](self, *arguments)
        if update["whole"] and self._has_draft:
            raise ValueError("a file ends in a draft")
        with open(self.path, "r+b") as file:
            if unpack_usage(usage := update.get("usage", b"")):
                _write_at(file, self._header_size - fmt.USAGE_SIZE, usage)
            self._state = [dropped, loss_ns, causes, ending, end_ns]
            self._transfer_loss = 0 if update["whole"] else fmt.LOSS_UNSENT
            _write_at(file, fmt.STATE_OFFSET, self._packed_state())

    def cut_off(self) -> None:
        """Mark an incomplete copy as final, so that live readers stop waiting for the rest."""
        if self._transfer_loss == fmt.LOSS_UNSENT:
            self._transfer_loss |= fmt.LOSS_CUT_OFF
            with contextlib.suppress(OSError), open(self.path, "r+b") as file:
                _write_at(file, fmt.STATE_OFFSET, self._packed_state())

    def close(self) -> None:
        """Cut the copy off if it is incomplete, and remove any draft. No update may follow."""
        self.cut_off()
        with contextlib.suppress(OSError):
            os.unlink(self._draft_path)

    def _open(self) -> BinaryIO:
        """Open the file that takes the changes."""
        return open(self._draft_path if self._has_draft else self.path, "r+b")

    def _mark_folded(self) -> None:
        if not self._is_folded:
            with self._open() as file:
                _write_at(file, len(fmt.MAGIC), fmt.FOLDED_VERSION.to_bytes(4, "little"))
            self._is_folded = True

    def _write(self, *arguments: Any) -> None:
        """Add slots to a chunk, which is started if it is new."""
        *numbers, data, running_hash = arguments
        number, size, stream, first_ns, earlier_slots = _checked_numbers(numbers)
        with self._open() as file:
            if number not in self._chunks:
                if earlier_slots or not (self._is_folded or number == len(self._chunks)):
                    raise ValueError("a chunk is out of order")
                self._start_chunk(file, number, size, stream, first_ns)
            offset, size = self._chunks[number]
            start = fmt.CHUNK_HEADER_SIZE + earlier_slots * fmt.SLOT.size
            new_slots, remainder = divmod(len(data), fmt.SLOT.size)
            if remainder or start + len(data) > size or not 0 <= running_hash < _UINT64_END:
                raise ValueError("records lie outside their chunk")
            _write_at(file, offset + start, data)
            commit = commit_word(running_hash, earlier_slots + new_slots)
            _write_at(file, offset + fmt.COMMIT_OFFSET, commit)
            if not earlier_slots:  # readers find the chunk only now, with its slots
                _write_at(file, offset, fmt.CHUNK_MAGIC)

    def _start_chunk(
        self, file: BinaryIO, number: int, size: int, stream: int, first_ns: int
    ) -> None:
        """Find a place for a chunk of at least `size` bytes, and write its header but the magic."""
        if not fmt.CHUNK_HEADER_SIZE <= size <= fmt.MAX_CHUNK or stream >= _UINT32_END:
            raise ValueError("a chunk is out of range")
        fitting = [free for free in self._free_chunks if free[1] >= size]
        if fitting:
            offset, size = min(fitting, key=lambda free: free[1])
            self._free_chunks.remove((offset, size))
        else:
            offset, factor = self._size, _FOLDED_SIZE_FACTOR if self._is_folded else 1
            if offset + size - self._header_size > self._max_size * factor:
                raise ValueError("a chunk is out of range")
            file.truncate(offset + size)  # first, or a live reader would find the chunk truncated
            self._size += size
            if not self._has_draft:
                self._published_size = self._size
        unix_ns = self._start_unix_ns + first_ns - self._start_ns
        header = pack_chunk(size, number, stream, first_ns, first_ns, unix_ns)
        _write_at(file, offset + len(fmt.CHUNK_MAGIC), header[len(fmt.CHUNK_MAGIC) :])
        self._chunks[number] = offset, size

    def _free(self, *numbers: int) -> None:
        with self._open() as file:
            for number in numbers:
                offset, size = self._chunks.pop(number)
                _write_at(file, offset, fmt.FREE_MAGIC)
                self._free_chunks.append((offset, size))

    def _start_draft(self) -> None:
        with open(self.path, "rb") as file, open(self._draft_path, "xb", opener=open_private) as to:
            shutil.copyfileobj(file, to)
        self._has_draft = True

    def _publish_draft(self) -> None:
        with self._open() as file:
            self._published_size = self._size
            _write_at(file, fmt.STATE_OFFSET, self._packed_state())
        os.rename(self._draft_path, self.path)
        self._has_draft = False

    def _packed_state(self) -> bytes:
        dropped, loss_ns, causes, ending, end_ns = self._state
        causes |= self._transfer_loss
        return pack_state(self._published_size, dropped, loss_ns, causes, ending, end_ns)


#: What each step of changes.py does.
_STEPS: dict[str, Callable[..., None]] = {
    "write": FileCopy._write,
    "free": FileCopy._free,
    "draft": FileCopy._start_draft,
    "publish": FileCopy._publish_draft,
}


def _write_at(file: BinaryIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    file.write(data)
    file.flush()


def _checked_numbers(values: list[Any]) -> list[int]:
    """Return `values` if all are integers that fit the format, and otherwise raise ValueError."""
    if not all(type(value) is int and 0 <= value < MAX_TIME_NS for value in values):
        raise ValueError("a number is out of range")
    return values
