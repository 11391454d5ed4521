"""Encoding a trace file's header, chunks and records as bytes.

The Python writer uses this, and so does the code that stores copies of Dask workers' files.
"""

import zlib

from kprof.tracefile import layout as fmt


def round_up_to_block(size: int) -> int:
    """Round a size in bytes up to a multiple of the block size."""
    return (size + fmt.BLOCK - 1) // fmt.BLOCK * fmt.BLOCK


def header_size(meta: bytes) -> int:
    """Return the size in bytes of a header whose JSON metadata is `meta`."""
    return round_up_to_block(fmt.META_OFFSET + len(meta) + fmt.PAUSE_FLAG_SIZE + fmt.USAGE_SIZE)


def pack_header(meta: bytes, state: bytes, *identity: int) -> bytes:
    """Return a whole header, from its JSON metadata and the result of `pack_state`.

    `identity` is the pid, the parent's pid, the flags, and the start time in nanoseconds on the
    monotonic clock and on the wall clock.
    """
    size = header_size(meta)
    fixed = fmt.IDENTITY.pack(size, len(meta), *identity)
    version = fmt.FOLDED_VERSION if identity[2] & fmt.FILE_TOTALS_ONLY else fmt.VERSION
    fixed = fmt.PREAMBLE.pack(fmt.MAGIC, version, zlib.crc32(fixed + meta)) + fixed
    return ((fixed + state).ljust(fmt.META_OFFSET, b"\0") + meta).ljust(size, b"\0")


def pack_state(
    size: int, dropped: int, loss_ns: int, causes: int, ending: int, end_ns: int
) -> bytes:
    """Return the part of the header that is updated in place. See `Header` for the fields."""
    return fmt.STATE.pack(size, dropped, loss_ns, causes, ending, end_ns, -loss_ns, -end_ns)


def pack_chunk(size: int, number: int, stream: int, first_ns: int, *clocks: int) -> bytes:
    """Return a chunk's header, up to its commit word."""
    high, low = divmod(number, 1 << 32)
    body = fmt.CHUNK.pack(size, low, stream, high, first_ns, *clocks)
    return fmt.CHUNK_PREAMBLE.pack(fmt.CHUNK_MAGIC, zlib.crc32(body)) + body


def encode_text(text: str, limit: int) -> bytes:
    """Return `text` as UTF-8, truncated to at most `limit` bytes at a character boundary."""
    data = text.encode("utf-8", "surrogatepass")
    if len(data) <= limit:
        return data
    while data[limit] & 0xC0 == 0x80:  # a continuation byte, in the middle of a character
        limit -= 1
    return data[:limit]


def pack_slot(kind: int, flags: int, length: int, ref: int, value: int) -> bytes:
    """Return one slot. `length` is the number of slots in the record that it starts."""
    head = kind | flags << fmt.FLAGS_SHIFT | length << fmt.LENGTH_SHIFT | ref << fmt.REF_SHIFT
    return fmt.SLOT.pack(head, value)


def pack_texts(kind: int, flags: int, ref: int, value: int, first: bytes, second: bytes) -> bytes:
    """Return a record that holds two strings, which follow its first slot in TEXT slots."""
    text = fmt.TEXT_SIZES.pack(len(first), len(second)) + first + second
    width = fmt.TEXT_PER_SLOT
    text_slots = [
        bytes([fmt.TEXT]) + text[start : start + width].ljust(width, b"\0")
        for start in range(0, len(text), width)
    ]
    return pack_slot(kind, flags, 1 + len(text_slots), ref, value) + b"".join(text_slots)


def hash_slots(data: bytes, hashed: int = fmt.HASH_FACTOR) -> int:
    """Return the 64-bit rolling hash of slots. `hashed` is the hash of the slots before them."""
    for head, value in fmt.SLOT.iter_unpack(data):
        hashed = ((hashed + head) * fmt.HASH_FACTOR + value) * fmt.HASH_FACTOR & 0xFFFFFFFFFFFFFFFF
    return hashed


def commit_word(hashed: int, slots: int) -> bytes:
    """Return the word that publishes a chunk's first `slots` slots, whose hash is `hashed`."""
    return (hashed & ~fmt.COUNT_MASK | slots).to_bytes(8, "little")
