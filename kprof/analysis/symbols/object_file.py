"""The code, symbols and relocations of an x86-64 ELF object that numba compiled.

Any function here may raise any exception if the object is damaged. `compiled.py` catches them.
"""

import bisect
import functools
import re
import struct
from typing import NamedTuple

# These are plain arrays, some with thousands of entries, which `struct` reads many times faster
# than pyelftools.
_FILE_HEADER = struct.Struct("<6s12xH20xQ12xHH")  # magic, machine, and the table of sections
_SECTION = struct.Struct("<IIQ8xQQII16x")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_EM_X86_64 = 62
_SHT_RELA = 4
_SHF_EXECINSTR = 4
_STT_FUNC = 2
_ABSOLUTE_RELOCATION_SIZES = {1: 8, 10: 4}  # R_X86_64_64 and R_X86_64_32
_OTHER_CODE = 1 << 40  # the address given to any other code section, which no offset reaches
_MAX_NAME_LENGTH = 4096

# rbx, rbp and r12 to r15 keep their values across calls.
_CALLEE_SAVED_REGISTERS = (3, 5, 12, 13, 14, 15)
_MAX_CALL_SETUP_BYTES = 128  # from the load of any other register to the call through it
_INDIRECT_CALL = re.compile(rb"\xff[\xd0-\xd7]")
_DIRECT_CALL = 0xE8


class _Section(NamedTuple):
    """A section's header, with the names that ELF gives its fields."""

    sh_name: int
    sh_type: int
    sh_flags: int
    sh_offset: int
    sh_size: int
    sh_link: int
    sh_info: int


class Symbol(NamedTuple):
    """An entry of the symbol table. `section` is 0 if another file defines it."""

    name_offset: int
    info: int
    visibility: int
    section: int
    value: int
    size: int


class Relocation(NamedTuple):
    """A place in a section that receives a symbol's address plus `addend`."""

    offset: int
    type: int
    symbol: int
    addend: int


class ObjectFile:
    """An object file. Offsets count from the start of its largest code section."""

    def __init__(self, data: bytes) -> None:
        magic, machine, start, count, names_index = _FILE_HEADER.unpack_from(data)
        if magic != _MAGIC:
            raise ValueError("not a 64-bit little-endian ELF file")
        self._data = data
        self.is_x86_64: bool = machine == _EM_X86_64
        headers = data[start : start + count * _SECTION.size]
        self._headers = list(map(_Section._make, _SECTION.iter_unpack(headers)))
        names = self._contents(names_index)
        self._indexes = {
            _string_at(names, header.sh_name): index for index, header in enumerate(self._headers)
        }
        self._code_sections = [
            index for index, header in enumerate(self._headers) if header.sh_flags & _SHF_EXECINSTR
        ]
        self._code_index = max(self._code_sections, key=lambda index: self._headers[index].sh_size)
        self.code = self._contents(self._code_index)

        table = self._indexes[".symtab"]
        self._names = self._contents(self._headers[table].sh_link)
        self._symbols = list(map(Symbol._make, _SYMBOL.iter_unpack(self._contents(table))))
        functions = (
            symbol
            for symbol in self._symbols
            if symbol.section == self._code_index and symbol.info & 0xF == _STT_FUNC
        )
        self._functions = sorted(functions, key=lambda symbol: symbol.value)

    def _contents(self, index: int) -> bytes:
        header = self._headers[index]
        return self._data[header.sh_offset : header.sh_offset + header.sh_size]

    def _relocations(self, index: int) -> bytes:
        """Return the packed relocations of a section."""
        for table, header in enumerate(self._headers):
            if header.sh_type == _SHT_RELA and header.sh_info == index:
                return self._contents(table)
        return b""

    @functools.cached_property
    def _code_relocations(self) -> list[Relocation]:
        packed = self._relocations(self._code_index)
        return sorted(map(Relocation._make, _RELOCATION.iter_unpack(packed)))

    def has_section(self, name: str) -> bool:
        return name in self._indexes

    def relocated_section(self, name: str) -> bytes:
        """Return a debug section as it is with the code at address 0, or b"" if there is none."""
        if name not in self._indexes:
            return b""
        index = self._indexes[name]
        contents = bytearray(self._contents(index))
        other_code = set(self._code_sections) - {self._code_index}
        for offset, kind, number, addend in _RELOCATION.iter_unpack(self._relocations(index)):
            size = _ABSOLUTE_RELOCATION_SIZES.get(kind, 0)
            if size and offset + size <= len(contents):
                symbol = self._symbols[number]
                value = symbol.value + addend + (_OTHER_CODE if symbol.section in other_code else 0)
                contents[offset : offset + size] = value.to_bytes(size, "little")
        return bytes(contents)

    def name_of(self, symbol: Symbol) -> str:
        return _string_at(self._names, symbol.name_offset)

    def function_at(self, offset: int) -> Symbol | None:
        """Return the function whose code includes `offset`, or None."""
        index = bisect.bisect_right(self._functions, offset, key=lambda symbol: symbol.value)
        if index and offset < (function := self._functions[index - 1]).value + function.size:
            return function
        return None

    def first_user_of(self, function: Symbol) -> Symbol | None:
        """Return the first other function that calls `function` or takes its address, or None."""
        for relocation in self._code_relocations:
            target = self._symbols[relocation.symbol]
            if target.section != function.section:
                continue
            if target.value + relocation.addend == function.value:
                user = self.function_at(relocation.offset)
                if user and user != function:
                    return user
        return None

    def call_target(self, end: int) -> Symbol | None:
        """Return the symbol that the call ending just before `end` calls, or None if unknown.

        numba's code loads a function's address into a register with `movabs`, often before the
        loop, and calls through the register. This finds the nearest such load before the call.
        """
        function = self.function_at(end - 1)
        if function is None or end < 5:
            return None
        is_indirect = _INDIRECT_CALL.fullmatch(self.code, end - 2, end)
        if not is_indirect and self.code[end - 5] != _DIRECT_CALL:
            return None
        earlier = self._code_relocations[: bisect.bisect_left(self._code_relocations, (end,))]
        if not is_indirect:
            is_relocated = earlier and earlier[-1].offset == end - 4
            return self._symbols[earlier[-1].symbol] if is_relocated else None
        is_high_register = self.code[end - 3] == 0x41  # the REX.B prefix selects r8 to r15
        register = (self.code[end - 1] & 7) + 8 * is_high_register
        movabs = bytes([0x48 + is_high_register, 0xB8 + register % 8])
        for relocation in reversed(earlier):
            if relocation.offset < function.value:
                break
            if self.code[relocation.offset - 2 : relocation.offset] != movabs:
                continue
            if register not in _CALLEE_SAVED_REGISTERS:
                between = self.code[relocation.offset + 8 : end - 2]
                if len(between) > _MAX_CALL_SETUP_BYTES or _INDIRECT_CALL.search(between):
                    break
            return self._symbols[relocation.symbol]
        return None


def _string_at(table: bytes, offset: int) -> str:
    return table[offset : offset + _MAX_NAME_LENGTH].partition(b"\0")[0].decode(errors="replace")
