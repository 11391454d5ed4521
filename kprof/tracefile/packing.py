"""The parts of a file as bytes, for the Python writer and for the copies of workers' files."""

import zlib

from kprof.tracefile import layout as fmt


def whole_blocks(size: int) -> int:
    return -(-size // fmt.BLOCK) * fmt.BLOCK


def header_size(meta: bytes) -> int:
    return whole_blocks(fmt.META_OFFSET + len(meta))


def pack_header(meta: bytes, state: bytes, *identity: int) -> bytes:
    """`identity` is the pid, the parent's pid, the flags, and the start on both clocks."""
    size = header_size(meta)
    fixed = fmt.IDENTITY.pack(size, len(meta), *identity)
    fixed = fmt.PREAMBLE.pack(fmt.MAGIC, fmt.VERSION, zlib.crc32(fixed + meta)) + fixed
    return ((fixed + state).ljust(fmt.META_OFFSET, b"\0") + meta).ljust(size, b"\0")


def pack_state(
    size: int, dropped: int, loss_ns: int, causes: int, ending: int, end_ns: int
) -> bytes:
    return fmt.STATE.pack(size, dropped, loss_ns, causes, ending, end_ns, -loss_ns, -end_ns)


def pack_chunk(size: int, number: int, stream: int, first_ns: int, *clocks: int) -> bytes:
    """Return a chunk's header, up to its commit word."""
    body = fmt.CHUNK.pack(size, number, stream, first_ns, *clocks)
    return fmt.CHUNK_PREAMBLE.pack(fmt.CHUNK_MAGIC, zlib.crc32(body)) + body


def encode(text: str, limit: int) -> bytes:
    """Return a text's bytes as the format stores them, cut between characters if too long."""
    data = text.encode("utf-8", "surrogatepass")
    if len(data) <= limit:
        return data
    while data[limit] & 0xC0 == 0x80:
        limit -= 1
    return data[:limit]


def pack_slot(kind: int, flags: int, length: int, ref: int, value: int) -> bytes:
    head = kind | flags << fmt.FLAGS_SHIFT | length << fmt.LENGTH_SHIFT | ref << fmt.REF_SHIFT
    return fmt.SLOT.pack(head, value)


def pack_texts(kind: int, flags: int, ref: int, value: int, first: bytes, second: bytes) -> bytes:
    text = fmt.TEXT_SIZES.pack(len(first), len(second)) + first + second
    pieces = [text[at : at + fmt.TEXT_PER_SLOT] for at in range(0, len(text), fmt.TEXT_PER_SLOT)]
    rest = b"".join(bytes([fmt.TEXT]) + piece.ljust(fmt.TEXT_PER_SLOT, b"\0") for piece in pieces)
    return pack_slot(kind, flags, 1 + len(pieces), ref, value) + rest


def hash_slots(data: bytes, so_far: int = fmt.HASH_FACTOR) -> int:
    for head, value in fmt.SLOT.iter_unpack(data):
        so_far = ((so_far + head) * fmt.HASH_FACTOR + value) * fmt.HASH_FACTOR & 0xFFFFFFFFFFFFFFFF
    return so_far


def commit_word(hashed: int, slots: int) -> bytes:
    return (hashed & ~fmt.COUNT_MASK | slots).to_bytes(8, "little")
