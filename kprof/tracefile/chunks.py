"""Finding a file's chunks, and reading the slots that each has published."""

import functools
import os
import zlib
from typing import NamedTuple

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.batch import Column
from kprof.tracefile.header import MAX_TIME_NS, Header


class Chunk(NamedTuple):
    offset: int
    size: int
    stream: int
    first_ns: int


def list_chunks(path: str, header: Header) -> tuple[list[Chunk], str | None]:
    """Return the chunks in file order, and what is wrong with the file, if anything is."""
    chunks: list[Chunk] = []
    latest: dict[int, int] = {}
    offset = header.header_size
    with open(path, "rb", buffering=0) as file:
        length = os.fstat(file.fileno()).st_size
        while offset < length:
            file.seek(offset)
            fields = _parse(file.read(fmt.CHUNK_HEADER_SIZE), len(chunks))
            if fields is None:
                break
            size, _, stream, first_ns = fields[:4]
            latest[stream] = max(first_ns, latest.get(stream, header.start_ns))
            chunks.append(Chunk(offset, size, stream, latest[stream]))
            offset += size
        length = os.fstat(file.fileno()).st_size  # it may be growing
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


def read_slots(path: str, chunk: Chunk) -> tuple[Column, bool]:
    """Return a chunk's published slots as pairs of words, and whether they are all there.

    A chunk that is cut gives the slots before the cut. One that is damaged gives none.
    """
    # Opened afresh each time, so that merging a thousand files holds no descriptors.
    with open(path, "rb", buffering=0) as file:
        for _ in range(3):  # a live writer's commit word can be read half old and half new
            file.seek(chunk.offset + fmt.COMMIT_OFFSET)
            commit = int.from_bytes(file.read(8), "little")
            size = (commit & fmt.COUNT_MASK) * fmt.SLOT.size
            if size > chunk.size - fmt.CHUNK_HEADER_SIZE:
                continue
            file.seek(chunk.offset + fmt.CHUNK_HEADER_SIZE)
            data = file.read(size)
            words = np.frombuffer(data, "<i8", len(data) // fmt.SLOT.size * 2)
            if len(data) < size or (_hash(words) ^ commit) <= fmt.COUNT_MASK:
                return words.reshape(-1, 2), len(data) == size
    return np.zeros((0, 2), np.int64), False


def _hash(words: Column) -> int:
    """Return what `writer.hash_slots` does, as a dot product with powers of the factor."""
    count = len(words)
    powers = _falling_powers(1 << count.bit_length())[-count - 1 :]
    return (int(powers[0]) + int(words.view("<u8").dot(powers[1:]))) & 0xFFFFFFFFFFFFFFFF


@functools.cache
def _falling_powers(count: int) -> Column:
    return np.full(count, fmt.HASH_FACTOR, np.uint64).cumprod()[::-1].copy()
