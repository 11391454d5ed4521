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


class Slots(NamedTuple):
    """Consecutive slots from one chunk."""

    words: IntArray  # one row of two 64-bit words for each slot
    is_complete: (
        bool  # False if published slots are missing, because the chunk is truncated or damaged
    )
    hashed: int  # the hash of the chunk's slots, from its first up to the last of these


class ChunkList:
    """Finds a file's chunks, in file order. It can be asked again as the file grows."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._offset = 0  # of the next chunk, once any have been listed
        self._count = 0
        self._first_ns_by_stream: dict[int, int] = {}

    def new_chunks(self, header: Header) -> tuple[list[Chunk], str | None]:
        """Return the chunks that earlier calls have not, and a description of any damage."""
        chunks: list[Chunk] = []
        offset = self._offset or header.header_size
        with open(self.path, "rb", buffering=0) as file:
            length = os.fstat(file.fileno()).st_size
            while offset < length:
                file.seek(offset)
                fields = _parse_chunk_header(
                    file.read(fmt.CHUNK_HEADER_SIZE), self._count + len(chunks)
                )
                if fields is None:
                    break
                size, _, stream, first_ns = fields[:4]
                # Keep each stream's chunks in time order, even if the file's times are wrong.
                first_ns = max(first_ns, self._first_ns_by_stream.get(stream, header.start_ns))
                self._first_ns_by_stream[stream] = first_ns
                chunks.append(Chunk(offset, size, stream, first_ns))
                offset += size
            length = os.fstat(file.fileno()).st_size  # again, since the file may have grown
        self._offset, self._count = offset, self._count + len(chunks)
        if length < max(header.size, offset):
            return chunks, f"is cut at byte {length:,} of {max(header.size, offset):,}"
        if offset < header.size:
            return chunks, f"is damaged at byte {offset:,}"
        return chunks, None


def _parse_chunk_header(data: bytes, expected_number: int) -> tuple[int, ...] | None:
    """Return the fields of `layout.CHUNK`, or None if `data` is not the expected chunk's header."""
    if len(data) < fmt.CHUNK_HEADER_SIZE:
        return None
    body = data[fmt.CHUNK_PREAMBLE.size : fmt.COMMIT_OFFSET]
    fields = fmt.CHUNK.unpack(body)
    size, number, _, first_ns = fields[:4]
    is_valid = (
        fmt.CHUNK_PREAMBLE.unpack_from(data) == (fmt.CHUNK_MAGIC, zlib.crc32(body))
        and size >= fmt.CHUNK_HEADER_SIZE
        and number == expected_number
        and first_ns < MAX_TIME_NS
    )
    return fields if is_valid else None


def read_slots(path: str, chunk: Chunk, skip: int, hashed: int) -> Slots:
    """Return a chunk's published slots, except the first `skip`, whose hash is `hashed`.

    A truncated chunk gives the slots before the cut. A damaged chunk gives none.
    """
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
                return Slots(words.reshape(-1, 2), len(data) == size, new_hash)
    return Slots(np.zeros((0, 2), np.int64), False, hashed)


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
