"""The Python writer's streams of chunks, and the space in the file that they share.

An exception from a signal handler can interrupt any of this. Python runs those handlers only at
calls and loops, so the lines that must take effect together have neither.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kprof.common import clock as system_clock
from kprof.tracefile import layout as fmt
from kprof.tracefile.packing import commit_word, hash_slots, pack_chunk, round_up_to_block

_MIN_CHUNKS_IN_LIMIT = 32  # chunks are smaller under a small limit, so that some can be reused


class NoRoomError(Exception):
    """The file has reached its size limit, and no chunk can be reused."""


class Chunk(NamedTuple):
    """Where a chunk is in the file, and its place among the others."""

    offset: int  # in bytes
    size: int  # in bytes, including its header
    number: int  # among all of the file's chunks
    position: int  # among its stream's chunks


def map_part(descriptor: int, offset: int, size: int) -> memoryview:
    """Map `size` bytes at `offset` of an open file."""
    # It is imported late because it loads ctypes, which a process that only reads does not need.
    from kprof.tracefile.mapping import map_file

    return map_file(descriptor, offset, size)


class Stream:
    """A series of chunks, of which the last is mapped and is appended to."""

    def __init__(self, number: int) -> None:
        self.number = number
        #: Its chunks that have not been freed for reuse, oldest first.
        self.chunks: deque[Chunk] = deque()
        self.chunk_count = self.chunk_bytes = self.slot_count = 0  # these include freed chunks
        self.view: memoryview | None = None  # of the last chunk
        self.next = self.end = 0  # the offsets in `view` of its free space
        self.hash = 0  # of the slots before `next`
        #: The latest `source` that was given to `put`.
        self.last_source: object = None

    def has_room(self, size: int) -> bool:
        return self.next + size <= self.end

    def put(self, data: bytes, source: object = None) -> None:
        """Copy slots into the free space and publish them. `source` is what they encode."""
        view, start = self.view, self.next
        assert view is not None
        end = start + len(data)
        hashed = hash_slots(data, self.hash)
        word = commit_word(hashed, (end - fmt.CHUNK_HEADER_SIZE) // fmt.SLOT.size)
        last_source = self.last_source if source is None else source
        # These lines take effect together.
        view[start:end] = data
        view[fmt.COMMIT_OFFSET : fmt.COMMIT_OFFSET + 8] = word
        self.next, self.hash, self.last_source = end, hashed, last_source
        self.slot_count += (end - start) // fmt.SLOT.size

    def close(self) -> None:
        """Release the mapping, and leave no room."""
        self.end, self.view = self.next, None


class FileSpace:
    """Gives out the chunks of the file at `path`, which has `size` bytes and may have `max_size`.

    `clock` returns nanoseconds.
    """

    def __init__(self, path: bytes, size: int, max_size: int, clock: Callable[[], int]) -> None:
        self._path, self._clock = path, clock
        self.size, self.max_size = size, max_size
        self.max_chunk = min(round_up_to_block(max_size // _MIN_CHUNKS_IN_LIMIT), fmt.MAX_CHUNK)
        self._chunk_count = 0
        self._free: deque[Chunk] = deque()  # those that may be reused, in the order of freeing
        self.free_bytes = 0
        #: While the file can grow, no chunk is reused unless the free ones have this many bytes.
        self.min_free_bytes = 0

    def extend(self, stream: Stream, needed: int, first_ns: int) -> None:
        """Start a chunk of `stream` with `needed` free bytes, or raise NoRoomError or OSError.

        `first_ns` is the time of its first record.
        """
        needed = round_up_to_block(fmt.CHUNK_HEADER_SIZE + needed)
        fitting = next((i for i, chunk in enumerate(self._free) if chunk.size >= needed), None)
        space_left = (self.max_size - self.size) // fmt.BLOCK * fmt.BLOCK
        if fitting is not None and (self.free_bytes >= self.min_free_bytes or needed > space_left):
            offset, size, *_ = self._free[fitting]
            self._start_chunk(stream, offset, size, first_ns, fitting)
            return
        if needed > space_left:
            raise NoRoomError
        size = min(round_up_to_block(stream.chunk_bytes // 4), self.max_chunk, space_left)
        self._start_chunk(stream, self.size, max(size, needed), first_ns, None)

    def free_oldest(self, stream: Stream) -> None:
        """Allow the oldest chunk of `stream` to be reused."""
        chunk = stream.chunks[0]
        # These lines take effect together.
        del stream.chunks[0]
        self._free += [chunk]
        self.free_bytes += chunk.size

    def map(self, chunk: Chunk) -> memoryview:
        """Map a chunk that is in the file."""
        with open(self._path, "r+b") as file:
            return map_part(file.fileno(), chunk.offset, chunk.size)

    def _start_chunk(
        self, stream: Stream, offset: int, size: int, first_ns: int, free_index: int | None
    ) -> None:
        """Give `stream` a new chunk at the file's end, or else the free chunk at `free_index`."""
        chunk = Chunk(offset, size, self._chunk_count, stream.chunk_count)
        with open(self._path, "r+b") as file:
            if free_index is None:
                file.seek(offset)
                # Write real zeros, so that a full disk is an error now, and not a SIGBUS later.
                file.write(bytes(size))
                file.flush()
            view = map_part(file.fileno(), offset, size)
        clocks = self._clock(), system_clock.unix_ns()
        header = pack_chunk(size, chunk.number, stream.number, first_ns, *clocks)
        header = (header + commit_word(fmt.HASH_FACTOR, 0)).ljust(fmt.CHUNK_HEADER_SIZE, b"\0")
        magic_size = len(fmt.CHUNK_MAGIC)

        # These lines take effect together. The magic comes last, in case the process is killed.
        if free_index is None:
            self.size += size
        else:
            view[:magic_size] = fmt.FREE_MAGIC
            del self._free[free_index]
            self.free_bytes -= size
        view[magic_size : fmt.CHUNK_HEADER_SIZE] = header[magic_size:]
        view[:magic_size] = fmt.CHUNK_MAGIC
        self._chunk_count += 1
        stream.chunks += [chunk]
        stream.chunk_count += 1
        stream.chunk_bytes += size
        stream.view, stream.next, stream.end = view, fmt.CHUNK_HEADER_SIZE, size
        stream.hash = fmt.HASH_FACTOR
