"""What a worker's files hold that has not yet been sent."""

import json
import os
from typing import Any, NamedTuple

from kprof.tracefile import folder, liveness
from kprof.tracefile import layout as fmt
from kprof.tracefile.chunks import Chunk, ChunkList, read_slots
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import MAX_TIME_NS, read_header

PARCEL_BYTES = 1 << 20  # a parcel ends with the chunk that takes it past this


class _Cursor(NamedTuple):
    number: int
    chunk: Chunk
    sent: int = 0  # slots
    hashed: int = fmt.HASH_FACTOR


class _File:
    def __init__(self, path: str, number: int) -> None:
        self.path, self.number = path, number
        self.done = False
        self._chunks = ChunkList(path)
        self._listed = self._announced = 0
        self._cursors: list[_Cursor] = []  # of the chunks that may have more, in file order
        self._state: list[int] | None = None

    def piece(self, room: int, last: bool) -> tuple[dict[str, Any] | None, int]:
        """Return what is new, and the room that is left.

        A stream's chunk is full once the next is listed. Listing first, and sending in file order,
        means that a follower at home never sees a chunk before all of the one before it.
        """
        header = read_header(self.path)
        over = last or (header.pid != os.getpid() and not liveness.exists(header.pid, MAX_TIME_NS))
        if over:
            header = read_header(self.path)
        for chunk in self._chunks.more(header)[0]:
            self._cursors.append(_Cursor(self._listed, chunk))
            self._listed += 1
        newest = {cursor.chunk.stream: cursor.number for cursor in self._cursors}
        parts, kept, sound = [], [], True
        for cursor in self._cursors:
            if room <= 0 or not sound:
                kept.append(cursor)
                continue
            number, chunk, count, hashed = cursor
            words, sound, hashed = read_slots(self.path, chunk, count, hashed)
            if not sound:  # its commit word was changing, or it is damaged
                kept.append(cursor)
                continue
            if len(words) or number >= self._announced:
                parts.append([number, *chunk[1:], count, words.tobytes(), hashed])
                room -= words.nbytes + fmt.CHUNK_HEADER_SIZE
                self._announced = max(self._announced, number + 1)
            if newest[chunk.stream] == number:
                kept.append(_Cursor(number, chunk, count + len(words), hashed))
        self._cursors = kept
        self.done = over and sound and room > 0
        ending = [header.ending, header.end_ns] if self.done else [fmt.RUNNING, header.start_ns]
        state = [header.dropped, header.loss_ns, header.loss_causes, *ending]
        if not (parts or self.done or state != self._state):
            return None, room
        piece = {"file": self.number, "state": state, "chunks": parts, "whole": self.done}
        if self._state is None:
            piece["identity"] = list(header[1:6])
            piece["meta"] = json.dumps(header.meta)
        self._state = state
        return piece, room


class Outbox:
    """The folder has the worker's own file, and those of the processes that its tasks start."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._files: dict[str, _File] = {}
        #: Whether the last call left something behind for lack of room.
        self.behind = False
        #: Whether some file could not be read.
        self.faulty = False

    def pieces(self, last: bool) -> list[dict[str, Any]]:
        """Return each new part once. `last` says that the recording has stopped."""
        pieces, room = [], PARCEL_BYTES
        try:
            for path in folder.scan(self._path).files:
                self._files.setdefault(path, _File(path, len(self._files)))
        except TraceError:
            self.faulty = True
        for file in self._files.values():
            if file.done or room <= 0:
                continue
            try:
                piece, room = file.piece(room, last)
            except (OSError, TraceError):
                file.done = self.faulty = True  # its copy stays marked as lacking its end
                continue
            pieces += [piece] if piece else []
        self.behind = room <= 0
        return pieces
