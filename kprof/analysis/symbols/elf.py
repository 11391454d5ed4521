"""Finding the function that contains an address, in the symbol tables of a library's ELF file.

The library's path comes from a trace, so neither the path nor the file's bytes are trusted. The
file is read and never mapped, since a mapped file that shrinks kills its reader. Only 64-bit
little-endian files are read, as the sampler runs on no other machines.
"""

import contextlib
import functools
import os
import re
import stat
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: Where distributions install the separate debug files of stripped libraries.
DEBUG_FOLDER = "/usr/lib/debug/.build-id"
#: A longer symbol, in characters, is treated as missing.
MAX_SYMBOL_LENGTH = 8192

_MAGIC = b"\x7fELF\x02\x01"  # followed by the class (64-bit) and the byte order (little-endian)
_BUILD_ID = re.compile(r"([0-9a-f]{2}){2,32}")
_BUILD_ID_DIGITS = 64  # the sampler records no more than these
_MAX_HEADERS = 4096  # of sections or of segments; a linked file has a few dozen
_MAX_NOTE_BYTES = 1 << 12
_MAX_NOTE_SEGMENTS = 16
_MAX_TABLE_BYTES = 1 << 28  # eleven million symbols
_MAX_ALIASES = 32

# Elf64_Sym. pyelftools parses one symbol at a time, which takes seconds for a large library.
_SYMBOL = np.dtype(
    [
        ("name", "<u4"),  # an offset in the string table
        ("info", "u1"),  # the binding in the high four bits, and the type in the low four
        ("other", "u1"),
        ("section", "<u2"),  # 0 if another library defines the symbol
        ("address", "<u8"),
        ("size", "<u8"),
    ]
)
_TYPE_FUNCTION = 2
_BINDING_LOCAL = 0

# OpenBLAS has some 300 static functions of this one name, and often nothing else on a worker's
# stack says which routine it is running. The public function of the same source file follows each.
_BLAS_WORKER = "inner_thread"
_BLAS_DRIVER = re.compile(r"[sdcz][a-z0-9]+_thread_[A-Za-z]{2}")


def find_symbols(
    path: str, build_id: str, addresses: Collection[int], unchanged_since_ns: int | None = None
) -> dict[int, str | None] | None:
    """Return the symbol of the function that contains each address, or None where there is none.

    Returns None itself if the library is not on this machine: the file at `path` is missing, is
    damaged or is another build, and there is no debug file for `build_id` (in hexadecimal).

    If `build_id` is empty, the file must have none either. If `unchanged_since_ns` is given, the
    file must not have been changed or replaced since that Unix time.
    """
    paths = [path]
    if _BUILD_ID.fullmatch(build_id):
        paths.append(os.path.join(DEBUG_FOLDER, build_id[:2], f"{build_id[2:]}.debug"))
    found: dict[int, str] = {}
    was_read = False
    for candidate in paths:
        with contextlib.suppress(OSError, ValueError), _open_elf(candidate) as file:
            is_unchanged = unchanged_since_ns is None or file.changed_ns <= unchanged_since_ns
            if is_unchanged and file.build_id() == build_id:
                found |= file.symbols_at([address for address in addresses if address not in found])
                was_read = True
        if was_read and all(address in found for address in addresses):
            break
    return {address: found.get(address) for address in addresses} if was_read else None


def is_valid_symbol(symbol: str) -> bool:
    """Whether `symbol` is safe to show: of a sane length, and without control characters."""
    return 0 < len(symbol) <= MAX_SYMBOL_LENGTH and symbol.isprintable()


@contextlib.contextmanager
def _open_elf(path: str) -> Iterator["_ElfFile"]:
    """Open a regular file. Raises OSError or ValueError if it is anything else, or is not ELF."""
    # Check before opening, because merely opening a device can have effects. The files in /proc
    # count as regular, and reading some of them blocks, but their size is zero.
    before = os.stat(path)
    if not (os.path.isabs(path) and stat.S_ISREG(before.st_mode) and before.st_size):
        raise ValueError(f"{path} is not a regular file")
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(descriptor)
        if not os.path.samestat(before, status):
            raise ValueError(f"{path} was replaced")
        yield _ElfFile(descriptor, status)
    finally:
        os.close(descriptor)


@functools.cache
def _structures() -> Any:
    """Return pyelftools's parsers of ELF structures.

    Its `ELFFile` is not used: that imports the DWARF reader, and parses hash tables unasked.
    """
    from elftools.elf.structs import ELFStructs

    structures: Any = ELFStructs(little_endian=True, elfclass=64)
    structures.create_basic_structs()
    structures.create_advanced_structs()
    return structures


def _parse(structure: Any, data: bytes) -> Any:
    """Parse the start of `data` as one of `_structures()`. Raises ValueError if it is not one."""
    from elftools.construct import ConstructError

    try:
        return structure.parse(data)
    except ConstructError as error:
        raise ValueError(error) from None


class _ElfFile:
    """An open ELF file. Its constructor and methods raise ValueError if the file is damaged."""

    def __init__(self, descriptor: int, status: os.stat_result) -> None:
        self._descriptor = descriptor
        self._size = status.st_size
        self.changed_ns = status.st_ctime_ns  # an installer may set the mtime back, but not this
        if self._read(0, len(_MAGIC)) != _MAGIC:
            raise ValueError("not a 64-bit little-endian ELF file")
        structure = _structures().Elf_Ehdr
        self._header = _parse(structure, self._read(0, structure.sizeof()))

    def build_id(self) -> str:
        """Return the GNU build id in hexadecimal, or "". It is found as the sampler finds it."""
        structures = _structures()
        segments = self._headers(structures.Elf_Phdr, self._header.e_phoff, self._header.e_phnum)
        note_segments = [segment for segment in segments if segment.p_type == "PT_NOTE"]
        header_size = structures.Elf_Nhdr.sizeof()
        for segment in note_segments[:_MAX_NOTE_SEGMENTS]:
            notes = self._read(segment.p_offset, min(segment.p_filesz, _MAX_NOTE_BYTES))
            while len(notes) >= header_size:
                note = _parse(structures.Elf_Nhdr, notes)
                name = notes[header_size : header_size + note.n_namesz]
                notes = notes[header_size + _padded(note.n_namesz) :]
                if note.n_type == "NT_GNU_BUILD_ID" and name == b"GNU\0":
                    return notes[: note.n_descsz].hex()[:_BUILD_ID_DIGITS]
                notes = notes[_padded(note.n_descsz) :]
        return ""

    def symbols_at(self, addresses: list[int]) -> dict[int, str]:
        """Return the symbols of those of `addresses` that lie in a function with a symbol."""
        sections = self._headers(_structures().Elf_Shdr, self._header.e_shoff, self._header.e_shnum)
        found: dict[int, str] = {}
        # The exported names come first, since they are the ones that a user knows.
        for section_type in ("SHT_DYNSYM", "SHT_SYMTAB"):
            table = next((section for section in sections if section.sh_type == section_type), None)
            missing = [a for a in addresses if a not in found and 0 <= a < 1 << 63]
            if table is not None and missing and table.sh_link < len(sections):
                found |= self._search(table, sections[table.sh_link], missing)
        return found

    def _search(self, table: Any, strings: Any, addresses: list[int]) -> dict[int, str]:
        """Look up `addresses`, given the section headers of a symbol table and of its names."""
        symbols = np.frombuffer(self._read(table.sh_offset, table.sh_size), _SYMBOL)
        is_function = symbols["info"] & 0xF == _TYPE_FUNCTION
        functions = np.flatnonzero(is_function & (symbols["section"] != 0) & (symbols["size"] > 0))
        # Of the aliases at one address, the longest comes last.
        functions = functions[
            np.lexsort((symbols["size"][functions], symbols["address"][functions]))
        ]
        starts, sizes = symbols["address"][functions], symbols["size"][functions]
        containing = _containing(starts, starts + sizes, np.array(addresses, np.uint64)).tolist()
        names: dict[int, str | None] = {-1: None}
        for index in set(containing) - {-1}:
            nearby = slice(max(index + 1 - _MAX_ALIASES, 0), index + 1)
            is_alias = (starts[nearby] == starts[index]) & (sizes[nearby] == sizes[index])
            names[index] = self._public_name(symbols[functions[nearby][is_alias]], strings)
            if names[index] == _BLAS_WORKER:
                following = symbols[functions[index + 1 : index + 3]]
                names[index] = self._qualified_blas_worker(following, strings)
        pairs = zip(addresses, containing, strict=True)
        return {address: name for address, index in pairs if (name := names[index])}

    def _qualified_blas_worker(self, following: NDArray[np.void], strings: Any) -> str:
        """Return a name such as "dgemm_thread_nn::inner_thread", given the next two symbols."""
        for index in range(len(following)):
            name = self._public_name(following[index : index + 1], strings) or ""
            if _BLAS_DRIVER.fullmatch(name):
                return f"{name}::{_BLAS_WORKER}"
            if not name.startswith("gemm_driver"):  # the only function that may come between
                break
        return _BLAS_WORKER

    def _public_name(self, aliases: NDArray[np.void], strings: Any) -> str | None:
        """Choose among the symbols of one function: `malloc`, rather than `__libc_malloc`."""
        ranked = []
        for offset, info in zip(aliases["name"].tolist(), aliases["info"].tolist(), strict=True):
            size = min(strings.sh_size - offset, MAX_SYMBOL_LENGTH + 1)
            text, terminator, _ = self._read(strings.sh_offset + offset, size).partition(b"\0")
            # A version follows "@", as in "exp@@GLIBC_2.29".
            name = text.partition(b"@")[0].decode(errors="replace")
            if terminator and is_valid_symbol(name):
                underscores = len(name) - len(name.lstrip("_"))
                ranked.append((info >> 4 == _BINDING_LOCAL, underscores, len(name), name))
        return min(ranked)[-1] if ranked else None

    def _headers(self, structure: Any, offset: int, count: int) -> list[Any]:
        """Parse the table of `count` section headers or segment headers at `offset`."""
        if count > _MAX_HEADERS:
            raise ValueError("too many sections or segments")
        size = structure.sizeof()
        data = self._read(offset, count * size)
        return [_parse(structure, data[i : i + size]) for i in range(0, len(data), size)]

    def _read(self, offset: int, size: int) -> bytes:
        if not 0 <= size <= _MAX_TABLE_BYTES or offset + size > self._size:
            raise ValueError("a table lies outside the file")
        return os.pread(self._descriptor, size, offset)


def _containing(
    starts: NDArray[np.uint64], ends: NDArray[np.uint64], addresses: NDArray[np.uint64]
) -> NDArray[np.intp]:
    """Return the index of the range that contains each address, or -1. `starts` is sorted."""
    if not len(starts):
        return np.full(len(addresses), -1)
    nearest = np.searchsorted(starts, addresses, side="right") - 1
    # In assembly, one function may lie inside another. An address after the end of the inner one
    # belongs to the outer one, which is the earlier range that reaches furthest.
    reaches_furthest = ends == np.maximum.accumulate(ends)
    outer = np.maximum.accumulate(np.where(reaches_furthest, np.arange(len(ends)), 0))
    index = np.where(addresses < ends[nearest], nearest, outer[nearest])
    return np.where((nearest >= 0) & (addresses < ends[index]), index, -1)


def _padded(size: int) -> int:
    """Round up to a multiple of four bytes, as each part of an ELF note is."""
    return (size + 3) // 4 * 4
