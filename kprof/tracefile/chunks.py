"""Finding a file's chunks, and the slots in each that are whole and undamaged."""

import os
import zlib
from dataclasses import dataclass

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.batch import Column
from kprof.tracefile.header import MAX_TIME_NS, Header

_LARGEST_CHUNK = 1 << 26  # far above what a writer makes, and it bounds the reader's memory


@dataclass
class Chunk:
    offset: int
    size: int
    stream: int
    first_ns: int
    slots: int | None = None  # known once the stream has moved on to another chunk


def list_chunks(path: str, header: Header) -> tuple[list[Chunk], str | None]:
    """Return the chunks in file order, and what is wrong with the file, if anything is."""
    chunks: list[Chunk] = []
    latest: dict[int, Chunk] = {}
    offset = header.header_size
    with open(path, "rb", buffering=0) as file:
        length = os.fstat(file.fileno()).st_size
        while offset < length:
            file.seek(offset)
            fields = _parse(file.read(fmt.CHUNK_HEADER_SIZE), len(chunks))
            if fields is None:
                break
            size, _, stream, previous_slots, first_ns = fields[:5]
            if previous := latest.get(stream):
                previous.slots = previous_slots
            first_ns = max(first_ns, previous.first_ns if previous else header.start_ns)
            latest[stream] = Chunk(offset, size, stream, first_ns)
            chunks.append(latest[stream])
            offset += size
    if length < max(header.size, offset):
        return chunks, f"is cut at byte {length:,} of {max(header.size, offset):,}"
    return chunks, f"is damaged at byte {offset:,}" if offset < header.size else None


def _parse(data: bytes, number: int) -> tuple[int, ...] | None:
    if len(data) < fmt.CHUNK_HEADER_SIZE:
        return None
    body = data[fmt.CHUNK_PREAMBLE.size :]
    fields = fmt.CHUNK.unpack(body)
    sound = (
        fmt.CHUNK_PREAMBLE.unpack_from(data) == (fmt.CHUNK_MAGIC, zlib.crc32(body))
        and fmt.CHUNK_HEADER_SIZE <= fields[0] <= _LARGEST_CHUNK
        and fields[1] == number
        and fields[4] < MAX_TIME_NS
    )
    return fields if sound else None


def read_slots(path: str, chunk: Chunk, growing: bool) -> tuple[Column, bool]:
    """Return a chunk's good slots as pairs of words, and whether those are all that it held."""
    slots = _read(path, chunk)
    count = first_true(slots[:, 0] == 0)
    after = slots[count:, 0].astype(np.uint8)
    gap = bool(((after > 0) & (after < fmt.FIRST_CONTINUATION)).any())
    if growing and chunk.slots is None:
        # The first reading gave the prefix. Only a later one is sure to hold all of its bytes.
        slots = _read(path, chunk)
        gap = gap and not slots[count : count + 1, 0].any()
    slots = slots[:count]

    check: Column = slots[:, 0] ^ slots[:, 1]
    for shift in (32, 16, 8):
        check ^= check >> shift
    good = first_true(check.astype(np.uint8) != 0)
    return slots[:good], good == count and not gap and chunk.slots in (None, count)


def first_true(mask: Column) -> int:
    """Return the index of the first true value, or the length if there is none."""
    index = int(mask.argmax()) if len(mask) else 0
    return index if len(mask) and mask[index] else len(mask)


def _read(path: str, chunk: Chunk) -> Column:
    # Opened afresh each time, so that merging a thousand files holds no descriptors.
    with open(path, "rb") as file:
        file.seek(chunk.offset + fmt.CHUNK_HEADER_SIZE)
        data = file.read(chunk.size - fmt.CHUNK_HEADER_SIZE)
    return np.frombuffer(data, "<i8", len(data) // fmt.SLOT.size * 2).reshape(-1, 2)
