"""Resolves addresses in numba's compiled code to Python functions and source lines."""

import contextlib
import functools
import json
from typing import NamedTuple

from kprof.analysis.symbols.line_tables import LineTables, SourceFrame
from kprof.analysis.symbols.math_calls import corrected_frames
from kprof.analysis.symbols.object_file import ObjectFile, Symbol
from kprof.common.compiled_code import (
    ARRAY_EXPRESSION_NAME,
    BITCODE_MARKER,
    LOCATIONS_MARKER,
    NUMBA_PREFIX,
    ORIGIN_MARKER,
    OUTLINED_PREFIX,
    USER_PREFIX,
)
from kprof.common.numba_names import NUMBA, RUNTIME, USER, describe_symbol

__all__ = ["NUMBA", "RUNTIME", "USER", "Bitcode", "CompiledFrame", "CompiledObject", "MachineCode"]

_MAX_WRAPPERS = 4  # between a function and the body of its parallel loop


class CompiledFrame(NamedTuple):
    """A compiled function, and the line that it is running."""

    #: The Python qualified name, such as "Grid.step". For a parallel loop's body, an array
    #: expression or a wrapper, it is the function that this came from.
    function: str
    file: str  # "" if unknown
    first_line: int  # of the function, as in `co_firstlineno`; 0 if unknown
    line: int  # 0 if unknown
    role: str  # USER, NUMBA or RUNTIME


class MachineCode(NamedTuple):
    """The x86-64 code of one function."""

    symbol: str
    offset: int
    code: bytes


class Bitcode(NamedTuple):
    """The LLVM module that an object was made from, as it was before optimisation."""

    digest: str  # the SHA-256 of `data`
    cpu: str  # with `features`, the processor that it was compiled for
    features: str
    data: bytes


class CompiledObject:
    """An ELF object that numba compiled. Offsets count from the start of its code.

    The bytes are untrusted, and no method raises: a damaged object gives no frames, or frames
    without lines. Nothing is parsed until it is needed.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._frames: dict[int, list[CompiledFrame]] = {}
        self._symbol_frames: dict[Symbol, CompiledFrame] = {}

    @functools.cached_property
    def _file(self) -> ObjectFile | None:
        with contextlib.suppress(Exception):
            return ObjectFile(self._data)
        return None

    @functools.cached_property
    def _tables(self) -> LineTables | None:
        if self._file and self.has_lines:
            with contextlib.suppress(Exception):
                return LineTables(self._file)
        return None

    @functools.cached_property
    def _locations(self) -> dict[str, tuple[str, int]]:
        """The file and first line of some functions without line tables, by their symbols."""
        with contextlib.suppress(Exception):
            _, marker, rest = self._data.rpartition(LOCATIONS_MARKER)
            entries = json.loads(rest.partition(b"\0")[0]) if marker else {}
            return {
                symbol: (file, line)
                for symbol, (file, line) in entries.items()
                if type(file) is str and type(line) is int and 0 <= line < 1 << 32
            }
        return {}

    @functools.cached_property
    def bitcode(self) -> Bitcode | None:
        """The bitcode that was saved with the object, if any."""
        import hashlib

        with contextlib.suppress(Exception):
            text, _, rest = self._data.partition(BITCODE_MARKER)[2].partition(b"\0")
            header = json.loads(text)
            if 0 < header["size"] <= len(rest):
                data = rest[: header["size"]]
                digest = hashlib.sha256(data).hexdigest()
                return Bitcode(digest, str(header["cpu"]), str(header["features"]), data)
        return None

    @property
    def has_lines(self) -> bool:
        """Whether the object has line tables. Some of its functions may still have none."""
        return self._file is not None and self._file.has_section(".debug_info")

    def frames_at(self, offset: int) -> list[CompiledFrame]:
        """Return the frames at `offset`, innermost first, each caller with the line of its call.

        Code without line tables has one frame, with no file or line. An offset that is in no
        function has none.
        """
        if offset not in self._frames:
            self._frames[offset] = self._frames_from_tables(offset) or self._frame_from_symbol(
                offset
            )
        return list(self._frames[offset])

    def definition_at(self, offset: int) -> tuple[str, int]:
        """Return the file and first line of the function at `offset`, or ("", 0) if unknown.

        This is for code without line tables.
        """
        with contextlib.suppress(Exception):
            if self._locations and self._file and (symbol := self._file.function_at(offset)):
                return self._locations[self._file.name_of(_origin_of(self._file, symbol))]
        return "", 0

    def machine_code_at(self, offset: int) -> MachineCode | None:
        """Return the function at `offset`. None means no function, or another kind of processor."""
        file = self._file
        if file and file.is_x86_64 and (symbol := file.function_at(offset)):
            code = file.code[symbol.value : symbol.value + symbol.size]
            return MachineCode(file.name_of(symbol), symbol.value, code)
        return None

    def callee_at(self, offset: int) -> str | None:
        """Return the external function that the call ending at `offset + 1` calls, or None.

        It is a function of a library, such as `pow`, or of numba's runtime, such as `NRT_decref`.
        """
        with contextlib.suppress(Exception):
            if self._file and (symbol := self._file.call_target(offset + 1)):
                name = self._file.name_of(symbol)
                is_external = symbol.section == 0 and not name.startswith(".")
                if name and (is_external or describe_symbol(name).role == RUNTIME):
                    return name
        return None

    def _frames_from_tables(self, offset: int) -> list[CompiledFrame]:
        try:
            sources = self._tables.frames_at(offset) if self._tables else []
        except Exception:
            return []
        if self._tables and sources and (callee := self.callee_at(offset)):
            with contextlib.suppress(Exception):
                sources = corrected_frames(sources, callee, self._tables.lines_around(offset))
        frames: list[CompiledFrame] = []
        outlined = None  # the previous frame, if numba moved it out of its caller
        for source in sources:
            if source.name.startswith(ARRAY_EXPRESSION_NAME):
                continue  # under `debug=True` it claims line 1, and its caller has the true line
            frame = self._compiled_frame(source, offset)
            if outlined and outlined[:3] == frame[:3]:  # one call of one function, not two
                frames[-1] = frame._replace(line=outlined.line or frame.line)
            else:
                frames.append(frame)
            outlined = frames[-1] if source.linkage_name.startswith(OUTLINED_PREFIX) else None
        return frames

    def _compiled_frame(self, source: SourceFrame, offset: int) -> CompiledFrame:
        name = source.name
        if source.linkage_name.startswith((USER_PREFIX, OUTLINED_PREFIX)):
            role = USER
        elif source.linkage_name.startswith(NUMBA_PREFIX):
            role = NUMBA
            if not source.first_line:  # a wrapper, which is named by its symbol
                return CompiledFrame(describe_symbol(name).function, "", 0, 0, role)
        else:  # numba's own debug information, from `debug=True`
            described = describe_symbol(source.linkage_name)
            role = described.role
            if described.is_outlined:
                name = next(iter(self._frame_from_symbol(offset)), described).function
        return CompiledFrame(name, source.file, source.first_line, source.line, role)

    def _frame_from_symbol(self, offset: int) -> list[CompiledFrame]:
        with contextlib.suppress(Exception):
            if self._file and (symbol := self._file.function_at(offset)):
                if symbol not in self._symbol_frames:
                    self._symbol_frames[symbol] = self._describe(self._file, symbol)
                return [self._symbol_frames[symbol]]
        return []

    def _describe(self, file: ObjectFile, symbol: Symbol) -> CompiledFrame:
        """Describe a function from its symbol. A generated one is named for the one using it."""
        origin = describe_symbol(file.name_of(_origin_of(file, symbol)))
        name = origin.function
        if origin.is_outlined and ORIGIN_MARKER in self._data:
            name = self._data.rpartition(ORIGIN_MARKER)[2][:1024].decode(errors="replace")
        return CompiledFrame(name, "", 0, 0, describe_symbol(file.name_of(symbol)).role)


def _origin_of(file: ObjectFile, symbol: Symbol) -> Symbol:
    """Return the function that numba generated `symbol` from, or else `symbol` itself."""
    for _ in range(_MAX_WRAPPERS):
        is_outlined = describe_symbol(file.name_of(symbol)).is_outlined
        if not is_outlined or (user := file.first_user_of(symbol)) is None:
            break
        symbol = user
    return symbol
