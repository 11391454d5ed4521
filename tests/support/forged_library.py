"""Writing small ELF files that have only a build id and symbol tables."""

import struct
from typing import NamedTuple

BUILD_ID = "ab" * 20
LOCAL_FUNCTION, GLOBAL_FUNCTION, GLOBAL_DATA = 0x02, 0x12, 0x11


class Symbol(NamedTuple):
    name: str
    address: int
    size: int
    info: int = GLOBAL_FUNCTION
    section: int = 1  # 0 means that it is undefined


def library_bytes(symtab=(), dynsym=(), build_id=BUILD_ID):
    """Return an ELF file with the given `Symbol`s in each table."""
    note = struct.pack("<3I4s", 4, len(build_id) // 2, 3, b"GNU") + bytes.fromhex(build_id)
    note = note if build_id else b""
    start = 64 + 56  # after the file's header and its one segment header
    body, sections = note, [bytes(64)]
    for section_type, symbols in ((2, symtab), (11, dynsym)):
        names, table = b"\0", bytes(24)
        for name, address, size, info, section in symbols:
            table += struct.pack("<IBBHQQ", len(names), info, 0, section, address, size)
            names += name.encode() + b"\0"
        for kind, data, link in ((section_type, table, len(sections) + 1), (3, names, 0)):
            fields = (0, kind, 0, 0, start + len(body), len(data), link, 0, 1, 0)
            sections.append(struct.pack("<IIQQQQIIQQ", *fields))
            body += data
    fields = (3, 62, 1, 0, 64, start + len(body), 0, 64, 56, 1, 64, len(sections), 0)
    header = struct.pack("<16sHHIQQQIHHHHHH", b"\x7fELF\x02\x01\x01", *fields)
    segment = struct.pack("<IIQQQQQQ", 4, 4, start, 0, 0, len(note), len(note), 4)
    return header + segment + body + b"".join(sections)


def write_library(path, symtab=(), dynsym=(), build_id=BUILD_ID):
    """Write `library_bytes` to `path`, and return the path as a string."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(library_bytes(symtab, dynsym, build_id))
    return str(path)
