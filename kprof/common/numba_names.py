"""Turns the mangled symbols of numba's compiled code back into Python names.

numba uses the C++ scheme: `_ZN8__main__4Grid4stepB2v1...` is `__main__.Grid.step`. It writes each
byte other than a letter, digit or underscore as `_` and two hexadecimal digits.
"""

import re
from typing import NamedTuple

from kprof.common.compiled_code import ARRAY_EXPRESSION_NAME, PARALLEL_LOOP_NAME, STENCIL_NAME

USER = "user"  # any compiled code other than numba's own
NUMBA = "numba"  # numba's implementations and wrappers, and the kernels that kprof generates
RUNTIME = "runtime"  # numba's allocator and reference counts

# What to call a generated function if the function that it came from is unknown.
_OUTLINED_NAMES = {
    PARALLEL_LOOP_NAME: "<parallel loop>",
    ARRAY_EXPRESSION_NAME: "<array expression>",
    STENCIL_NAME: "<stencil>",
}
_RUNTIME_PREFIXES = ("NRT_", "nrt_", "_Dtor.", ".dtor.")
_WRAPPER_PREFIX = re.compile(r"(?:__ufunc__\.|__gufunc__\.|cfunc\.|finalize_)+(?=_Z)")
_LENGTH = re.compile(r"[1-9][0-9]{0,3}")
_BRACKETED = re.compile(r"_3c(\w+)_3e")
_ARRAY_TYPE = re.compile(r"5ArrayI.{1,80}?Li([0-9]{1,2})E1([ACF])(?:7mutable|8readonly)")
_NON_ASCII = re.compile(r"_[cd][0-9a-f]_[89ab][0-9a-f]|_e[0-9a-f](?:_[89ab][0-9a-f]){2}")


class SymbolName(NamedTuple):
    """A symbol's function, and whose code it is."""

    function: str
    role: str
    is_outlined: bool = False  # numba generated it from a part of another function


def describe_symbol(symbol: str) -> SymbolName:
    """Return the Python function that a symbol stands for. Any other symbol keeps its name."""
    if symbol.startswith(_RUNTIME_PREFIXES):
        return SymbolName(symbol, RUNTIME)
    parts = _function_name_parts(symbol)
    is_python_wrapper = len(parts) > 2 and parts[0] == "cpython"
    if is_python_wrapper:
        del parts[0]
    if not parts:
        return SymbolName(symbol, NUMBA)
    # LLVM inlines a ufunc's kernel into the loop that wraps it, so that loop is the kernel's code.
    is_wrapper = is_python_wrapper or symbol.startswith(("cfunc.", "finalize_"))
    for prefix, name in _OUTLINED_NAMES.items():
        if parts[-1].startswith(prefix):
            is_users = not is_wrapper and prefix != ARRAY_EXPRESSION_NAME
            return SymbolName(name, USER if is_users else NUMBA, is_outlined=True)
    is_kprofs = parts[0] == "kprof" and parts[1:2] != ["workloads"]
    is_internal = is_wrapper or is_kprofs or parts[0] in ("numba", "<dynamic>")
    return SymbolName(_qualified_name(parts), NUMBA if is_internal else USER)


def dotted_name(symbol: str) -> str:
    """Return the `module.qualname` of the function that a symbol stands for or wraps, or ""."""
    return ".".join(_function_name_parts(symbol))


def array_layouts(symbol: str) -> tuple[tuple[int, str], ...]:
    """Return the dimensions and the layout ("C", "F" or "A") of a function's array arguments."""
    return tuple((int(dimensions), layout) for dimensions, layout in _ARRAY_TYPE.findall(symbol))


def _function_name_parts(symbol: str) -> list[str]:
    """Return the parts of the dotted name of the function that a symbol stands for or wraps."""
    wrapper = _WRAPPER_PREFIX.match(symbol)
    parts = _name_parts(symbol[wrapper.end() :] if wrapper else symbol)
    if parts[-1:] == ["next"] and "generator_28" in symbol:
        del parts[-1]  # a generator's body is a function of its own
    return parts


def _name_parts(symbol: str) -> list[str]:
    """Return the parts of a mangled symbol's dotted name, or nothing if it is not mangled."""
    if not symbol.startswith("_Z"):
        return []
    is_nested = symbol.startswith("_ZN")
    position = 3 if is_nested else 2
    parts: list[str] = []
    while (is_nested or not parts) and (length := _LENGTH.match(symbol, position)):
        position = length.end() + int(length[0])
        part = _BRACKETED.sub(r"<\1>", symbol[length.end() : position])
        parts.append(_NON_ASCII.sub(_unescape_letter, part))
    return parts


def _unescape_letter(escape: re.Match[str]) -> str:
    letter = bytes.fromhex(escape[0].replace("_", "")).decode(errors="replace")
    return letter if letter.isalpha() else escape[0]


def _qualified_name(parts: list[str]) -> str:
    """Drop the module from a dotted name.

    The symbol does not say where the module ends. So the name starts at the first class, which is
    known by its capital letter, or at the first function that has local functions.
    """
    for index in range(1, len(parts) - 1):
        if parts[index].lstrip("_")[:1].isupper() or parts[index + 1] == "<locals>":
            return ".".join(parts[index:])
    return parts[-1]
