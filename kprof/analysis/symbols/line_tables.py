"""Finds the source lines of an address, with its inlined callers, in an object's DWARF 4 tables.

A compilation unit is parsed only when an address in it is asked for. Any function here may raise
any exception if the object is damaged. `compiled.py` catches them.
"""

import bisect
import io
import posixpath
import struct
from typing import Any, NamedTuple

from kprof.analysis.symbols.object_file import ObjectFile

_MAX_DWARF_VERSION = 4  # what numba writes
_RANGE = struct.Struct("<QQ")
_BASE_ADDRESS_MARKER = 2**64 - 1
_NEARBY_ROWS = (0, -1, 1, -2, 2, -3, 3)
_SCOPE_TAGS = ("DW_TAG_subprogram", "DW_TAG_inlined_subroutine")

Ranges = list[tuple[int, int]]


class SourceFrame(NamedTuple):
    """A function, and the line that it is running. Unknown values are "" and 0."""

    name: str
    linkage_name: str
    file: str
    first_line: int
    line: int


class _Scope(NamedTuple):
    """A function's DWARF entry, or an inlined call's, and the calls that are inlined into it."""

    entry: Any
    children: list["_Scope"]


class LineTables:
    """The debug information of one object."""

    def __init__(self, object_file: ObjectFile) -> None:
        self._line_section = object_file.relocated_section(".debug_line")
        self._range_section = object_file.relocated_section(".debug_ranges")
        self._dwarf = _open_dwarf(object_file, self._line_section)
        # Entries do not share ranges, so a valid object needs no more than the section holds.
        self._ranges_left = len(self._range_section) // _RANGE.size
        # These are keyed by offsets in .debug_info.
        self._ranges: dict[int, Ranges] = {}
        self._scopes: dict[int, list[_Scope]] = {}
        self._rows: dict[int, list[tuple[int, int, int]]] = {}
        self._programs: dict[int, Any] = {}
        self._units: list[Any] = []
        self._unread_units = self._dwarf.iter_CUs()

    def frames_at(self, address: int) -> list[SourceFrame]:
        """Return the frames at an offset in the code, innermost first. There may be none."""
        unit = self._unit_at(address)
        if unit is None:
            return []
        entries = []
        scopes = self._scopes_of(unit)
        while scope := next((each for each in scopes if self._covers(each.entry, address)), None):
            entries.append(scope.entry)
            scopes = scope.children
        file_number, line = self._row_at(unit, address)
        frames = []
        for entry in reversed(entries):
            function = entry
            if "DW_AT_abstract_origin" in entry.attributes:
                function = entry.get_DIE_from_attribute("DW_AT_abstract_origin")
            if line:
                file = self._file(unit, file_number)
            else:  # LLVM merged code from several lines, and the row's file means nothing
                file = self._file(function.cu, _number(function, "DW_AT_decl_file"))
            name, linkage_name = (
                _text(function, "DW_AT_name"),
                _text(function, "DW_AT_linkage_name"),
            )
            first_line = _number(function, "DW_AT_decl_line")
            frames.append(SourceFrame(name, linkage_name, file, first_line, line))
            file_number, line = _number(entry, "DW_AT_call_file"), _number(entry, "DW_AT_call_line")
        return frames

    def lines_around(self, address: int) -> list[int]:
        """Return the lines of the nearest rows to an address that `frames_at` has resolved.

        The address's own row comes first, then the previous, the next, and so on outwards.
        """
        rows = self._rows[self._unit_at(address).cu_offset]
        index = bisect.bisect_left(rows, (address + 1,)) - 1
        return [rows[index + step][2] for step in _NEARBY_ROWS if 0 <= index + step < len(rows)]

    def _unit_at(self, address: int) -> Any:
        """Return the compilation unit that has the code at `address`, or None."""
        for unit in self._units:
            if self._covers(unit.get_top_DIE(), address):
                return unit
        for unit in self._unread_units:
            if unit["version"] <= _MAX_DWARF_VERSION:
                covers = self._covers(unit.get_top_DIE(), address)
                self._units.append(unit)
                if covers:
                    return unit
        return None

    def _covers(self, entry: Any, address: int) -> bool:
        if entry.offset not in self._ranges:
            self._ranges[entry.offset] = self._read_ranges(entry)
        return any(start <= address < end for start, end in self._ranges[entry.offset])

    def _read_ranges(self, entry: Any) -> Ranges:
        if "DW_AT_ranges" not in entry.attributes:
            start = _number(entry, "DW_AT_low_pc")
            return [(start, start + _number(entry, "DW_AT_high_pc"))]  # LLVM writes it as a size
        ranges = []
        base = _number(entry.cu.get_top_DIE(), "DW_AT_low_pc")
        offset = _number(entry, "DW_AT_ranges")
        while self._ranges_left > 0:
            start, end = _RANGE.unpack_from(self._range_section, offset)
            if start == end == 0:
                break
            self._ranges_left -= 1
            offset += _RANGE.size
            if start == _BASE_ADDRESS_MARKER:
                base = end
            else:
                ranges.append((base + start, base + end))
        return ranges

    def _scopes_of(self, unit: Any) -> list[_Scope]:
        """Return a unit's functions.

        This reads the entries in order. pyelftools's own walk follows links between siblings,
        which in a damaged object can form a cycle.
        """
        if unit.cu_offset not in self._scopes:
            functions: list[_Scope] = []
            self._scopes[unit.cu_offset] = functions
            parents = [functions]
            offset, end = unit.cu_die_offset, unit.cu_offset + unit.size
            while offset < end and parents:
                entry = unit.get_DIE_from_refaddr(offset)
                offset += max(entry.size, 1)
                if entry.is_null():
                    parents.pop()
                    continue
                children = parents[-1]
                if entry.tag in _SCOPE_TAGS:
                    children = []
                    parents[-1].append(_Scope(entry, children))
                if entry.has_children:
                    parents.append(children)
        return self._scopes[unit.cu_offset]

    def _program(self, unit: Any) -> Any:
        """Return a unit's line number program. Its header lists the unit's files."""
        if unit.cu_offset not in self._programs:
            offset = _number(unit.get_top_DIE(), "DW_AT_stmt_list")
            length, version = struct.unpack_from("<IH", self._line_section, offset)
            if version > _MAX_DWARF_VERSION or length > len(self._line_section):
                raise ValueError("not a DWARF 4 line table")
            self._programs[unit.cu_offset] = self._dwarf.line_program_for_CU(unit)
        return self._programs[unit.cu_offset]

    def _row_at(self, unit: Any, address: int) -> tuple[int, int]:
        """Return the file number and the line of an address, or zeros."""
        if unit.cu_offset not in self._rows:
            self._rows[unit.cu_offset] = []  # a damaged program is not run again
            by_address: dict[int, tuple[int, int, int]] = {}
            for entry in self._program(unit).get_entries():
                if (row := entry.state) is None:
                    continue
                if row.end_sequence:
                    by_address.setdefault(row.address, (row.address, 0, 0))
                else:
                    by_address[row.address] = (row.address, row.file, _checked(row.line))
            self._rows[unit.cu_offset] = sorted(by_address.values())
        rows = self._rows[unit.cu_offset]
        index = bisect.bisect_left(rows, (address + 1,))
        return rows[index - 1][1:] if index else (0, 0)

    def _file(self, unit: Any, number: int) -> str:
        """Return the path of a unit's file. They are numbered from 1."""
        header = self._program(unit).header
        if not 0 < number <= len(header.file_entry):
            return ""
        file = header.file_entry[number - 1]
        if file.dir_index:
            directory = _decode(header.include_directory[file.dir_index - 1])
        else:
            directory = _text(unit.get_top_DIE(), "DW_AT_comp_dir")
        return posixpath.join(directory, _decode(file.name))


def _open_dwarf(object_file: ObjectFile, line_section: bytes) -> Any:
    """Give pyelftools the relocated sections. It is slow to relocate them, and rejects some."""
    import inspect

    from elftools.dwarf.dwarfinfo import DebugSectionDescriptor, DwarfConfig, DWARFInfo

    # Each version of pyelftools requires more sections, which may be None.
    parameters = inspect.signature(DWARFInfo).parameters
    sections: dict[str, Any] = {name: None for name in parameters if name.endswith("_sec")}
    for name in ("debug_info", "debug_abbrev", "debug_str", "debug_line"):
        data = line_section if name == "debug_line" else object_file.relocated_section(f".{name}")
        sections[f"{name}_sec"] = DebugSectionDescriptor(io.BytesIO(data), name, 0, len(data), 0)
    config = DwarfConfig(little_endian=True, machine_arch="x64", default_address_size=8)
    return DWARFInfo(config, **sections)


def _checked(line: int) -> int:
    return line if 0 <= line < 2**31 else 0


def _number(entry: Any, attribute: str) -> int:
    value = getattr(entry.attributes.get(attribute), "value", 0)
    if not isinstance(value, int):
        return 0
    return _checked(value) if attribute.endswith("_line") else value


def _text(entry: Any, attribute: str) -> str:
    return _decode(getattr(entry.attributes.get(attribute), "value", b""))


def _decode(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else ""
