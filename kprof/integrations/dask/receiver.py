"""Writing the client's copy of a worker's trace file, from the updates that uploader.py describes.

The copy is a valid trace file at every moment, so a viewer can follow it. Updates are not trusted:
a worker chooses neither the file's name nor an offset in it, and a bad value raises ValueError.
"""

import contextlib
import json
import os
import re
from typing import Any, BinaryIO

from kprof.common.files import open_private
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.packing import commit_word, header_size, pack_chunk, pack_header, pack_state
from kprof.tracefile.usage import unpack_usage

_MAX_METADATA_BYTES = 1 << 22
_MAX_HOST_LENGTH = 64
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
        self._max_size = max_size + self._size
        self._chunks: list[tuple[int, int]] = []  # the offset and size of each
        self._state = [0, self._start_ns, 0, fmt.RUNNING, self._start_ns]  # as in an update
        self._transfer_loss = fmt.LOSS_UNSENT  # loss causes to add to the worker's own

        host = str(metadata.get("host"))[:_MAX_HOST_LENGTH]
        host = re.sub(r"[^\w-]", "_", host, flags=re.ASCII) or "host"
        self.path = os.path.join(folder, f"{host}-{pid}-{os.urandom(8).hex()}{fmt.SUFFIX}")
        flags |= fmt.FILE_WORKER
        header = pack_header(
            text, self._packed_state(), pid, ppid, flags, self._start_ns, self._start_unix_ns
        )
        temporary = self.path + ".new"  # so that no reader finds half a header
        try:
            with open(temporary, "xb", opener=open_private) as file:
                file.write(header)
            os.rename(temporary, self.path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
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
        with open(self.path, "r+b") as file:
            for *numbers, data, running_hash in update["chunks"]:
                number, size, stream, first_ns, earlier_slots = _checked_numbers(numbers)
                if number == len(self._chunks):
                    self._append_chunk(file, size, stream, first_ns)
                if number >= len(self._chunks):
                    raise ValueError("a chunk is out of order")
                offset, size = self._chunks[number]
                start = fmt.CHUNK_HEADER_SIZE + earlier_slots * fmt.SLOT.size
                new_slots, remainder = divmod(len(data), fmt.SLOT.size)
                if remainder or start + len(data) > size or not 0 <= running_hash < _UINT64_END:
                    raise ValueError("records lie outside their chunk")
                _write_at(file, offset + start, data)
                commit = commit_word(running_hash, earlier_slots + new_slots)
                _write_at(file, offset + fmt.COMMIT_OFFSET, commit)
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

    def _append_chunk(self, file: BinaryIO, size: int, stream: int, first_ns: int) -> None:
        """Add an empty chunk of `size` bytes."""
        fits = fmt.CHUNK_HEADER_SIZE <= size <= min(fmt.MAX_CHUNK, self._max_size - self._size)
        if not fits or stream >= _UINT32_END:
            raise ValueError("a chunk is out of range")
        unix_ns = self._start_unix_ns + first_ns - self._start_ns
        header = pack_chunk(size, len(self._chunks), stream, first_ns, first_ns, unix_ns)
        file.truncate(self._size + size)  # first, or a live reader would find the chunk truncated
        _write_at(file, self._size + fmt.COMMIT_OFFSET, commit_word(fmt.HASH_FACTOR, 0))
        _write_at(file, self._size, header)
        self._chunks.append((self._size, size))
        self._size += size

    def _packed_state(self) -> bytes:
        dropped, loss_ns, causes, ending, end_ns = self._state
        causes |= self._transfer_loss
        return pack_state(self._size, dropped, loss_ns, causes, ending, end_ns)


def _write_at(file: BinaryIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    file.write(data)
    file.flush()


def _checked_numbers(values: list[Any]) -> list[int]:
    """Return `values` if all are integers that fit the format, and otherwise raise ValueError."""
    if not all(type(value) is int and 0 <= value < MAX_TIME_NS for value in values):
        raise ValueError("a number is out of range")
    return values
