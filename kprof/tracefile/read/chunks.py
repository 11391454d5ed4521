"""Finding a trace file's chunks, and reading the slots that the writer has published in each.

A writer publishes slots by updating the chunk's commit word, which holds their count and their
hash.
"""

import functools
import os
import zlib
from typing import NamedTuple

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import OvertakenError
from kprof.tracefile.header import MAX_TIME_NS, Header
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.batch import IntArray

_READ_ATTEMPTS = 3


class Chunk(NamedTuple):
    """The location of a chunk, and which stream it continues."""

    offset: int  # in the file, in bytes
    size: int  # in bytes, including its header
    stream: int
    first_ns: int  # none of its records is earlier than this
    number: int  # chunks are numbered in the order in which they were started
    folded_slots: int = 0  # this many of its first slots are in the totals, and are skipped


class Slots(NamedTuple):
    """Consecutive slots from one chunk."""

    words: IntArray  # one row of two 64-bit words for each slot
    is_complete: bool  # False if a cut or damage has lost some of the published slots
    hashed: int  # the hash of the chunk's slots, from its first up to the last of these


class ChunkList:
    """Finds a file's chunks, in file order. It can be asked again as the file grows."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._offset = 0  # of the next chunk, once any have been listed
        self._count = 0
        self._first_ns_by_stream: dict[int, int] = {}

    def new_chunks(self, header: Header) -> tuple[list[Chunk], str | None]:
        """Return the chunks that earlier calls have not, and a description of any damage.

        Raises `OvertakenError` if the file has begun to fold since `header` was read.
        """
        chunks: list[Chunk] = []
        offset = self._offset or header.header_size
        with open(self.path, "rb", buffering=0) as file:
            length = os.fstat(file.fileno()).st_size
            while offset < length:
                chunk = _parse_chunk(os.pread(file.fileno(), fmt.CHUNK_HEADER_SIZE, offset), offset)
                if chunk is None or chunk.number != self._count + len(chunks):
                    break
                chunks.append(self._in_time_order(chunk, header))
                offset += chunk.size
            length = os.fstat(file.fileno()).st_size  # again, since the file may have grown
            if header.ending == fmt.RUNNING and _is_folded(file.fileno()):
                raise _overtaken(self.path)
        self._offset, self._count = offset, self._count + len(chunks)
        return chunks, _describe_early_end(header, length, offset)

    def read(self, chunk: Chunk, skip: int, hashed: int) -> Slots:
        """Return a chunk's slots, as `read_slots` does."""
        return read_slots(self.path, chunk, skip, hashed)

    def _in_time_order(self, chunk: Chunk, header: Header) -> Chunk:
        """Keep each stream's chunks in time order, even if the file's times are wrong."""
        earliest_ns = self._first_ns_by_stream.get(chunk.stream, header.start_ns)
        if chunk.first_ns < earliest_ns:
            chunk = chunk._replace(first_ns=earliest_ns)
        self._first_ns_by_stream[chunk.stream] = chunk.first_ns
        return chunk


def list_all_chunks(path: str, header: Header) -> tuple[list[Chunk], str | None]:
    """Return all the chunks of a file, folded or not, by number, and any damage, in words.

    While its process runs, a chunk that is started during the call may be missing.
    """
    chunks = []
    offset = header.header_size
    with open(path, "rb", buffering=0) as file:
        while True:
            for _ in range(_READ_ATTEMPTS):  # a header can be torn, if it is being rewritten
                data = os.pread(file.fileno(), fmt.CHUNK_HEADER_SIZE, offset)
                chunk = _parse_chunk(data, offset)
                if size := chunk.size if chunk else _size_if_free(data):
                    break
            else:
                break
            if chunk:
                chunks.append(chunk)
            offset += size
        length = os.fstat(file.fileno()).st_size
    chunks.sort(key=lambda chunk: chunk.number)
    return chunks, _describe_early_end(header, length, offset)


def _describe_early_end(header: Header, length: int, offset: int) -> str | None:
    """Describe the damage, if any, to a file of `length` bytes whose chunks end at `offset`."""
    if length < max(header.size, offset):
        return f"is cut at byte {length:,} of {max(header.size, offset):,}"
    return f"is damaged at byte {offset:,}" if offset < header.size else None


def _parse_chunk(data: bytes, offset: int) -> Chunk | None:
    """Return the chunk at `offset`, or None if `data` is not a valid chunk's header."""
    if len(data) < fmt.CHUNK_HEADER_SIZE:
        return None
    body = data[fmt.CHUNK_PREAMBLE.size : fmt.COMMIT_OFFSET]
    size, low, stream, high, first_ns, *_ = fmt.CHUNK.unpack(body)
    is_valid = (
        fmt.CHUNK_PREAMBLE.unpack_from(data) == (fmt.CHUNK_MAGIC, zlib.crc32(body))
        and size >= fmt.CHUNK_HEADER_SIZE
        and first_ns < MAX_TIME_NS
    )
    return Chunk(offset, size, stream, first_ns, high << 32 | low) if is_valid else None


def _size_if_free(data: bytes) -> int:
    """Return the size in the header of a chunk that is being prepared for reuse, and else 0."""
    if len(data) < fmt.CHUNK_HEADER_SIZE:
        return 0
    size: int = fmt.CHUNK.unpack_from(data, fmt.CHUNK_PREAMBLE.size)[0]
    return size if data.startswith(fmt.FREE_MAGIC) and size >= fmt.CHUNK_HEADER_SIZE else 0


def _is_folded(descriptor: int) -> bool:
    preamble = os.pread(descriptor, fmt.PREAMBLE.size, 0).ljust(fmt.PREAMBLE.size)
    return bool(fmt.PREAMBLE.unpack(preamble)[1] == fmt.FOLDED_VERSION)


def _was_reused(descriptor: int, chunk: Chunk) -> bool:
    data = os.pread(descriptor, fmt.COMMIT_OFFSET, chunk.offset)
    if len(data) < fmt.COMMIT_OFFSET:
        return False
    _, low, _, high, *_ = fmt.CHUNK.unpack_from(data, fmt.CHUNK_PREAMBLE.size)
    return bool(data.startswith(fmt.FREE_MAGIC) or high << 32 | low != chunk.number)


def _overtaken(path: str) -> OvertakenError:
    return OvertakenError(f"{path} was folded while it was being read; try again")


def read_slots(path: str, chunk: Chunk, skip: int, hashed: int) -> Slots:
    """Return a chunk's published slots, except the first `skip`, whose hash is `hashed`.

    A truncated chunk gives the slots before the cut. A damaged chunk gives none. Raises
    `OvertakenError` if the chunk has been reused since it was listed.
    """
    slots = Slots(np.zeros((0, 2), np.int64), False, hashed)
    # Open the file for each read, so that merging thousands of files keeps no descriptors open.
    with open(path, "rb", buffering=0) as file:
        # While the writer runs, a read of the commit word can be torn: half old and half new.
        for _ in range(_READ_ATTEMPTS):
            file.seek(chunk.offset + fmt.COMMIT_OFFSET)
            commit = int.from_bytes(file.read(8), "little")
            count = commit & fmt.COUNT_MASK
            if not skip <= count <= (chunk.size - fmt.CHUNK_HEADER_SIZE) // fmt.SLOT.size:
                continue
            size = (count - skip) * fmt.SLOT.size
            file.seek(chunk.offset + fmt.CHUNK_HEADER_SIZE + skip * fmt.SLOT.size)
            data = file.read(size)
            words = np.frombuffer(data, "<i8", len(data) // fmt.SLOT.size * 2)
            new_hash = scan.hash(words, hashed) if scan else _hash(words, hashed)
            hash_matches = (new_hash ^ commit) <= fmt.COUNT_MASK  # the low bits hold the count
            if len(data) < size or hash_matches:
                slots = Slots(words.reshape(-1, 2), len(data) == size, new_hash)
                break
        if _was_reused(file.fileno(), chunk):
            raise _overtaken(path)
    return slots


def first_records(words: IntArray, count: int, hashed: int) -> Slots | None:
    """Return the whole records that start in the first `count` slots of `words`.

    Returns None if no record follows them. `hashed` is the hash of the slots before `words`.
    """
    starts = np.flatnonzero(fmt.starts_record(words[count:, 0].astype(np.uint8)))
    if not len(starts):
        return None
    first = words[: count + starts[0]].copy()
    return Slots(first, True, _hash(first.ravel(), hashed))


def _hash(words: IntArray, hashed: int) -> int:
    """Compute the same as `packing.hash_slots`, as a dot product with powers of the hash factor."""
    count = len(words)
    if not count:
        return hashed
    powers = _falling_powers(1 << count.bit_length())[-count:]
    return (hashed * int(powers[0]) + int(words.view("<u8").dot(powers))) & 0xFFFFFFFFFFFFFFFF


@functools.cache
def _falling_powers(count: int) -> IntArray:
    """Return the hash factor to the powers `count` down to 1, modulo 2**64."""
    return np.full(count, fmt.HASH_FACTOR, np.uint64).cumprod()[::-1].copy()
