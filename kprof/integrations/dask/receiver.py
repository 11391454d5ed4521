"""Writing a worker's file at home, from its pieces, so that it is sound at every moment.

A worker chooses no name and no offset here, and a piece that does not fit is a `ValueError`.
"""

import contextlib
import json
import os
import re
from typing import Any

from kprof.common.files import private
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.packing import commit_word, header_size, pack_chunk, pack_header, pack_state

_MAX_META_BYTES = 1 << 22


class Copy:
    def __init__(self, folder: str, identity: list[int], meta: dict[str, Any], max_size: int):
        """`identity` is the pid, the parent's pid, the flags, and the start on both clocks."""
        pid, ppid, flags, self._start_ns, self._start_unix_ns = _numbers(identity)
        text = json.dumps(meta).encode()
        if len(text) > _MAX_META_BYTES or max(pid, ppid, flags) >= 1 << 32:
            raise ValueError("a header is out of range")
        self._size = header_size(text)
        self._limit = max_size + self._size
        self._chunks: list[tuple[int, int]] = []  # offset and size
        self._state = [0, self._start_ns, 0, fmt.RUNNING, self._start_ns]
        self._lack = fmt.LOSS_UNSENT

        host = re.sub(r"[^\w-]", "_", str(meta.get("host"))[:64], flags=re.ASCII) or "host"
        self.path = os.path.join(folder, f"{host}-{pid}-{os.urandom(8).hex()}{fmt.SUFFIX}")
        flags |= fmt.FILE_WORKER
        head = pack_header(text, self._packed_state(), pid, ppid, flags, *identity[3:])
        draft = self.path + ".new"
        try:
            with open(draft, "xb", opener=private) as file:
                file.write(head)
            os.rename(draft, self.path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    @property
    def whole(self) -> bool:
        return not self._lack

    def add(self, piece: dict[str, Any]) -> None:
        dropped, loss_ns, causes, ending, end_ns = _numbers(piece["state"])
        if ending > fmt.EXITED or causes >= fmt.LOSS_UNSENT:
            raise ValueError("a file's state is out of range")
        with open(self.path, "r+b") as file:
            for *numbers, data, hashed in piece["chunks"]:
                number, size, stream, first_ns, skip = _numbers(numbers)
                if number == len(self._chunks):
                    self._grow(file, size, stream, first_ns)
                if number >= len(self._chunks):
                    raise ValueError("a chunk is out of order")
                offset, size = self._chunks[number]
                start = fmt.CHUNK_HEADER_SIZE + skip * fmt.SLOT.size
                count, rest = divmod(len(data), fmt.SLOT.size)
                if rest or start + len(data) > size or not 0 <= hashed < 1 << 64:
                    raise ValueError("records lie outside their chunk")
                _write(file, offset + start, data)
                _write(file, offset + fmt.COMMIT_OFFSET, commit_word(hashed, skip + count))
            self._state = [dropped, loss_ns, causes, ending, end_ns]
            self._lack = 0 if piece["whole"] else fmt.LOSS_UNSENT
            _write(file, fmt.STATE_OFFSET, self._packed_state())

    def cut_off(self) -> None:
        """Tell followers that no more is expected."""
        if self._lack == fmt.LOSS_UNSENT:
            self._lack |= fmt.LOSS_CUT_OFF
            with contextlib.suppress(OSError), open(self.path, "r+b") as file:
                _write(file, fmt.STATE_OFFSET, self._packed_state())

    def _grow(self, file: Any, size: int, stream: int, first_ns: int) -> None:
        fits = fmt.CHUNK_HEADER_SIZE <= size <= min(fmt.MAX_CHUNK, self._limit - self._size)
        if not fits or stream >= 1 << 32:
            raise ValueError("a chunk is out of range")
        unix_ns = self._start_unix_ns + first_ns - self._start_ns
        head = pack_chunk(size, len(self._chunks), stream, first_ns, first_ns, unix_ns)
        file.truncate(self._size + size)  # first, or a follower would find the file cut
        _write(file, self._size + fmt.COMMIT_OFFSET, commit_word(fmt.HASH_FACTOR, 0))
        _write(file, self._size, head)
        self._chunks.append((self._size, size))
        self._size += size

    def _packed_state(self) -> bytes:
        dropped, loss_ns, causes, ending, end_ns = self._state
        return pack_state(self._size, dropped, loss_ns, causes | self._lack, ending, end_ns)


def _write(file: Any, offset: int, data: bytes) -> None:
    file.seek(offset)
    file.write(data)
    file.flush()


def _numbers(values: list[Any]) -> list[int]:
    if not all(type(value) is int and 0 <= value < MAX_TIME_NS for value in values):
        raise ValueError("a number is out of range")
    return values
