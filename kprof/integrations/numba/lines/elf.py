"""Reads what the sampler needs from the x86-64 ELF objects that LLVM has just made.

This runs in the profiled process, which does not load pyelftools. The bytes come from LLVM or from
numba's cache, which numba itself trusts.
"""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

_SECTION_TABLE = struct.Struct("<40xQ12xHH")  # from the file header: offset, count, index of names
_SECTION = struct.Struct("<IIQ8xQQII16x")
_SYMBOL = struct.Struct("<IBxHQ8x")
_RELOCATION = struct.Struct("<QIIq")
_FRAME_HEADER = struct.Struct("<II")  # an entry's length, and its link to its common entry
_LINE_HEADER = struct.Struct("<IH9xB")  # length, version, and one more than the number of opcodes
_UNWIND_ENTRY = struct.Struct("<IIII")  # kp_unwind_entry in sampler.h

_SHT_RELA = 4
_SHF_EXECINSTR = 4
_STT_FUNC = 2
_STB_LOCAL = 0
_64_BIT_RELOCATIONS = (1, 24)  # R_X86_64_64 and R_X86_64_PC64
_LONGEST_RELOCATION = 8  # bytes


class _Section(NamedTuple):
    name_offset: int
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int


class _Symbol(NamedTuple):
    name_offset: int
    info: int
    section: int
    value: int


class LoadedObject:
    """An object file. `code` is its largest code section, from whose start offsets count.

    numba's objects have all their code in one section. LLVM would make another only for functions
    that it knows to be cold.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        offset, count, names_index = _SECTION_TABLE.unpack_from(data)
        table = data[offset : offset + count * _SECTION.size]
        self._sections = list(map(_Section._make, _SECTION.iter_unpack(table)))
        self._indexes = {
            self._string(names_index, section.name_offset): index
            for index, section in enumerate(self._sections)
        }
        code_sizes = [each.size if each.flags & _SHF_EXECINSTR else 0 for each in self._sections]
        self._code_index = code_sizes.index(max(code_sizes))
        self.code = self._contents(self._code_index) if max(code_sizes) else b""
        self.has_line_tables = ".debug_line" in self._indexes
        symbols = self._contents(self._indexes[".symtab"]) if self.code else b""
        self._symbols = list(map(_Symbol._make, _SYMBOL.iter_unpack(symbols)))

    def _contents(self, index: int) -> bytes:
        section = self._sections[index]
        return self._data[section.offset : section.offset + section.size]

    def _string(self, table_index: int, offset: int) -> str:
        start = self._sections[table_index].offset + offset
        return self._data[start : self._data.index(0, start)].decode()

    def _relocations(self, index: int) -> Iterator[tuple[int, int, int, int]]:
        """Yield the offset, type, symbol number and addend of each of a section's relocations."""
        for table, section in enumerate(self._sections):
            if section.type == _SHT_RELA and section.info == index:
                yield from _RELOCATION.iter_unpack(self._contents(table))

    def exported_functions(self) -> Iterator[tuple[str, int]]:
        """Yield the name and offset of each function that can be looked up, the weak ones last."""
        for symbol in sorted(self._symbols, key=lambda symbol: symbol.info):
            binding, kind = divmod(symbol.info, 16)
            if symbol.section == self._code_index and kind == _STT_FUNC and binding != _STB_LOCAL:
                names = self._sections[self._indexes[".symtab"]].link
                yield self._string(names, symbol.name_offset), symbol.value

    def matches(self, memory: bytes) -> bool:
        """Whether `memory` is this object's code, apart from its relocations."""
        unrelocated = bytearray(memory)
        for offset, *_ in self._relocations(self._code_index):
            place = slice(offset, offset + _LONGEST_RELOCATION)
            unrelocated[place] = self.code[place]
        return unrelocated == self.code

    def unwind_entries(self) -> bytes:
        """Return a packed `kp_unwind_entry` for each function with unwind tables, in order.

        If no function can throw, the tables are in .debug_frame, which comes with line tables.
        """
        entries = {}
        for name in (".debug_frame", ".eh_frame"):
            if name in self._indexes:
                entries.update({entry[0]: entry for entry in self._frame_entries(name)})
        return b"".join(_UNWIND_ENTRY.pack(*entry) for entry in sorted(entries.values()))

    def _frame_entries(self, name: str) -> Iterator[tuple[int, int, int, int]]:
        """Yield each function's offset and size, and where its FDE and CIE are in the file."""
        index = self._indexes[name]
        frames, file_offset = self._contents(index), self._sections[index].offset
        relocations = {offset: rest for offset, *rest in self._relocations(index)}
        offset = 0
        while offset + _FRAME_HEADER.size <= len(frames):
            length, link = _FRAME_HEADER.unpack_from(frames, offset)
            link_field, start_field = offset + 4, offset + _FRAME_HEADER.size
            if start_field in relocations:  # otherwise it is a common entry
                kind, number, addend = relocations[start_field]
                width = 8 if kind in _64_BIT_RELOCATIONS else 4
                size_field = start_field + width
                size = int.from_bytes(frames[size_field : size_field + width], "little")
                # In .eh_frame the link is a distance back. In .debug_frame it is relocated.
                common = link_field - link if name == ".eh_frame" else relocations[link_field][2]
                symbol = self._symbols[number]
                if symbol.section == self._code_index:
                    yield symbol.value + addend, size, file_offset + offset, file_offset + common
            offset = link_field + length

    def source_files(self) -> set[str]:
        """Return the paths in the headers of the object's DWARF 4 line tables."""
        if not self.has_line_tables:
            return set()
        tables = self._contents(self._indexes[".debug_line"])
        paths: set[str] = set()
        offset = 0
        while offset < len(tables):
            length, version, opcode_base = _LINE_HEADER.unpack_from(tables, offset)
            if version == 4:
                paths.update(_listed_files(tables, offset + _LINE_HEADER.size + opcode_base - 1))
            offset += 4 + length
        return paths


def _listed_files(tables: bytes, offset: int) -> Iterator[str]:
    """Yield the paths in a line table's lists of directories and files, which start at `offset`."""

    def read_string() -> bytes:
        nonlocal offset
        start, offset = offset, tables.index(0, offset) + 1
        return tables[start : offset - 1]

    def read_leb128() -> int:
        nonlocal offset
        byte, offset = tables[offset], offset + 1
        return byte if byte < 0x80 else (byte & 0x7F) | read_leb128() << 7

    directories = [b"", *iter(read_string, b"")]
    for name in iter(read_string, b""):
        directory, _modified, _size = read_leb128(), read_leb128(), read_leb128()
        yield os.fsdecode(os.path.join(directories[directory], name))
