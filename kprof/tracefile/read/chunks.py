"""Finding a file's chunks, and reading the slots that each has published."""

import functools
import os
import zlib
from typing import NamedTuple

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.header import MAX_TIME_NS, Header
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.batch import Column


class Chunk(NamedTuple):
    offset: int
    size: int
    stream: int
    first_ns: int


class Slots(NamedTuple):
    words: Column  # a pair for each slot
    whole: bool  # whether all that the chunk has published are there
    hashed: int  # of all the chunk's slots up to the last of these


class ChunkList:
    """Finds a file's chunks, in file order. It can be asked again as the file grows."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._offset = self._count = 0
        self._latest: dict[int, int] = {}

    def more(self, header: Header) -> tuple[list[Chunk], str | None]:
        """Return the chunks not yet listed, and what is wrong with the file, if anything is."""
        chunks: list[Chunk] = []
        offset = self._offset or header.header_size
        with open(self.path, "rb", buffering=0) as file:
            length = os.fstat(file.fileno()).st_size
            while offset < length:
                file.seek(offset)
                fields = _parse(file.read(fmt.CHUNK_HEADER_SIZE), self._count + len(chunks))
                if fields is None:
                    break
                size, _, stream, first_ns = fields[:4]
                self._latest[stream] = max(first_ns, self._latest.get(stream, header.start_ns))
                chunks.append(Chunk(offset, size, stream, self._latest[stream]))
                offset += size
            length = os.fstat(file.fileno()).st_size  # it may be growing
        self._offset, self._count = offset, self._count + len(chunks)
        if length < max(header.size, offset):
            return chunks, f"is cut at byte {length:,} of {max(header.size, offset):,}"
        return chunks, f"is damaged at byte {offset:,}" if offset < header.size else None


def _parse(data: bytes, number: int) -> tuple[int, ...] | None:
    if len(data) < fmt.CHUNK_HEADER_SIZE:
        return None
    body = data[fmt.CHUNK_PREAMBLE.size : fmt.COMMIT_OFFSET]
    fields = fmt.CHUNK.unpack(body)
    sound = (
        fmt.CHUNK_PREAMBLE.unpack_from(data) == (fmt.CHUNK_MAGIC, zlib.crc32(body))
        and fields[0] >= fmt.CHUNK_HEADER_SIZE
        and fields[1] == number
        and fields[3] < MAX_TIME_NS
    )
    return fields if sound else None


def read_slots(path: str, chunk: Chunk, skip: int, hashed: int) -> Slots:
    """Return a chunk's published slots, after the first `skip`, whose hash is given.

    A chunk that is cut gives the slots before the cut. One that is damaged gives none.
    """
    # Opened afresh each time, so that merging a thousand files holds no descriptors.
    with open(path, "rb", buffering=0) as file:
        for _ in range(3):  # a live writer's commit word can be read half old and half new
            file.seek(chunk.offset + fmt.COMMIT_OFFSET)
            commit = int.from_bytes(file.read(8), "little")
            count = commit & fmt.COUNT_MASK
            if not skip <= count <= (chunk.size - fmt.CHUNK_HEADER_SIZE) // fmt.SLOT.size:
                continue
            size = (count - skip) * fmt.SLOT.size
            file.seek(chunk.offset + fmt.CHUNK_HEADER_SIZE + skip * fmt.SLOT.size)
            data = file.read(size)
            words = np.frombuffer(data, "<i8", len(data) // fmt.SLOT.size * 2)
            after = scan.hash(words, hashed) if scan else _hash(words, hashed)
            if len(data) < size or (after ^ commit) <= fmt.COUNT_MASK:
                return Slots(words.reshape(-1, 2), len(data) == size, after)
    return Slots(np.zeros((0, 2), np.int64), False, hashed)


def first_records(words: Column, count: int, hashed: int) -> Slots | None:
    """Return the records that start in the first `count` slots, if others follow them."""
    starts = np.flatnonzero(words[count:, 0].astype(np.uint8) < fmt.FIRST_CONTINUATION)
    if not len(starts):
        return None
    first = words[: count + starts[0]].copy()
    return Slots(first, True, _hash(first.ravel(), hashed))


def _hash(words: Column, so_far: int) -> int:
    """Return what `packing.hash_slots` does, as a dot product with powers of the factor."""
    count = len(words)
    if not count:
        return so_far
    powers = _falling_powers(1 << count.bit_length())[-count:]
    return (so_far * int(powers[0]) + int(words.view("<u8").dot(powers))) & 0xFFFFFFFFFFFFFFFF


@functools.cache
def _falling_powers(count: int) -> Column:
    return np.full(count, fmt.HASH_FACTOR, np.uint64).cumprod()[::-1].copy()
