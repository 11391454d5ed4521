"""Choosing the one name that a user would recognise for a sample's native stack.

A raw stack such as `dgemm_kernel_HASWELL < inner_thread < scipy_cblas_dgemm64_ < DOUBLE_matmul`
becomes `dgemm` in `OpenBLAS`. The innermost library that does work of its own gets the time, and
its rules in known_libraries.py choose the name. Nothing here reads a file of the trace.
"""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from kprof.analysis.symbols.demangle import FunctionName, function_name
from kprof.analysis.symbols.known_libraries import (
    GLUE,
    KOKKOS_RULES,
    LIBRARIES,
    Library,
    Role,
    Rule,
    Where,
)

#: A frame's raw symbol (None if it has none) and the path of its library. The path is "" for code
#: outside any library, such as that which numba compiled.
NativeFrame: TypeAlias = tuple[str | None, str]

_MAX_PATH_LENGTH = 1024  # only this many characters at the end of a path are searched
_MAX_SYMBOL_LENGTH = 400  # and only this many at the start of a mangled symbol
_UNKNOWN_CODE = "unknown code"
_NO_LIBRARY = Library("", "", Role.INNERMOST)
_NUMBA = next(each for each in LIBRARIES if each.name == "numba" and each.role is not Role.POOL)
# These work on behalf of a caller, so they may lie between two frames of one library.
_HELPING_ROLES = (Role.RUNTIME, Role.POOL, Role.INTERPRETER)

_compiled = functools.cache(re.compile)  # most patterns are not needed in a given run
_MEMORY_FUNCTION = (
    r"_*(mem[a-z]+|w?str[a-z]+|(int_)?(m|c|re)alloc|(int_)?c?free|s?brk|m(un|re)?map"
    r"|tls_get_addr)(_.*)?"
)
_PYTHON_CALL = r".*(_call|Call|[vV]ectorcall).*"


class NativeName(NamedTuple):
    """Where native time went, in a user's words."""

    name: str  # such as "dgemm"
    library: str  # such as "OpenBLAS"


class _Frame(NamedTuple):
    function: FunctionName | None
    library: Library
    module: str  # the name of the library's file, without its version or suffixes
    symbol: str  # as it is in the file; "" if there is none


def name_stack(frames: Sequence[NativeFrame], called: str | None = None) -> NativeName | None:
    """Return what to call a native stack, or None if it is just Python or compiled code running.

    `frames` are innermost first. Those from the first frame of compiled code outwards are ignored.
    `called` is the symbol that this compiled code called, if its relocations say. It names a
    function that is stripped, as libm's are, or that has left the stack by a tail call.
    """
    stack = list(itertools.takewhile(_is_in_library, itertools.starmap(_frame, frames)))
    if not stack:
        return NativeName(_UNKNOWN_CODE, "") if frames and frames[0][0] is None else None
    if called:
        stack.append(_frame(called, frames[len(stack) - 1][1]))

    for index, frame in enumerate(stack):
        role = frame.library.role
        if role in (Role.ENTRY_POINT, Role.INNERMOST):
            if frame.library.name == "kprof" and _is_called_through(stack[:index]):
                break
            return _name_in_library(stack[index:], inside=stack[:index])
        is_first_of_library = index == 0 or stack[index - 1].library is not frame.library
        if is_first_of_library and (name := _apply(frame.library.rules, _run(stack[index:]))):
            return NativeName(name, frame.library.name)
    return _name_without_caller(stack, is_from_compiled_code=bool(called))


def is_idle_pool(frames: Sequence[NativeFrame]) -> bool:
    """Whether this is the stack of a pool's worker that is only spinning or waiting for work.

    `frames` is the whole stack, innermost first, with any frames of compiled code. The thread that
    launched a loop is never idle in this sense, even while it waits for the workers.
    """
    # The sampler puts the launcher's compiled frames, which have no path, outside a worker's own.
    outermost_first = itertools.dropwhile(lambda frame: not frame[1], reversed(frames))
    stack = list(itertools.starmap(_frame, outermost_first))[::-1]
    # A worker's stack starts in libc, where a Python thread's starts in the interpreter.
    if not stack or stack[-1].library.role is not Role.RUNTIME:
        return False
    if _matches(r"_*mem(cpy|move|set).*", stack[0]):  # a loop's body may end in a tail call to one
        return False
    own = [frame for frame in stack if frame.library.role is not Role.RUNTIME]
    return bool(own) and all(
        frame.library.role is Role.POOL or _matches(frame.library.idle, frame) for frame in own
    )


@functools.lru_cache(maxsize=1 << 14)
def _frame(symbol: str | None, path: str) -> _Frame:
    library, module = _library(path[-_MAX_PATH_LENGTH:])
    if symbol and symbol.startswith("NRT_"):  # part of numba's runtime is itself compiled code
        library = _NUMBA
    return _Frame(function_name(symbol) if symbol else None, library, module, symbol or "")


@functools.lru_cache(maxsize=1 << 10)
def _library(path: str) -> tuple[Library, str]:
    """Return the library that the file at `path` belongs to, and the name of that module."""
    if not path:
        return _NO_LIBRARY, ""
    file_name = os.path.basename(path)
    # Drop ".cpython-311-x86_64-linux-gnu.so" or ".so.6", and the hash of a library in a wheel.
    module = re.sub(r"(-[0-9a-f]{8})*(\.(cpython-|abi3\.|so\b).*)?$", "", file_name) or file_name
    for library in LIBRARIES:
        if _compiled(library.path).search(path):
            return library, module
    packages = re.findall(r"/(?:site|dist)-packages/([^/.]+)[^/]*/", path)
    return Library(packages[-1] if packages else module, "", Role.INNERMOST), module


def _is_in_library(frame: _Frame) -> bool:
    return frame.library is not _NO_LIBRARY


def _matches(pattern: str, frame: _Frame) -> re.Match[str] | None:
    return _compiled(pattern).fullmatch(frame.function.qualified) if frame.function else None


def _run(stack: list[_Frame]) -> list[_Frame]:
    """Return the innermost frames of `stack`, up to the first in another library."""
    return list(itertools.takewhile(lambda frame: frame.library is stack[0].library, stack))


def _apply(rules: Iterable[Rule], frames: list[_Frame]) -> str | None:
    """Return the name that the first matching rule gives to `frames`, or None if none matches."""
    for rule in rules:
        for frame in _candidates(rule, frames):
            match: re.Match[str] | None
            if rule.where is Where.SYMBOL:
                match = _compiled(rule.function).fullmatch(frame.symbol[:_MAX_SYMBOL_LENGTH])
            else:
                match = _matches(rule.function, frame)
            if match:
                return match.expand(rule.name)
    return None


def _candidates(rule: Rule, frames: list[_Frame]) -> list[_Frame]:
    """Return the frames that a rule may match, in the order in which to try them."""
    if rule.under:
        callers = [index for index, frame in enumerate(frames) if _matches(rule.under, frame)]
        frames = frames[: max(callers, default=0)]
    if rule.where is Where.RUNNING:
        return [frame for frame in frames if not _matches(GLUE, frame)][:1]
    return frames[::-1] if rule.where is Where.OUTERMOST else frames


def _is_called_through(inside: list[_Frame]) -> bool:
    """Whether the frames `inside` one of kprof's are the program's work, which kprof only wraps."""
    return any(
        frame.library.role in (Role.POOL, Role.MATH)
        or (frame.library.role is Role.INTERPRETER and _matches(_PYTHON_CALL, frame))
        for frame in inside
    )


def _name_in_library(stack: list[_Frame], inside: list[_Frame]) -> NativeName:
    """Name a stack for the library of its first frame. `inside` has the frames that this called."""
    library = stack[0].library
    working = (frame for frame in stack if frame.library.role not in _HELPING_ROLES)
    frames = list(itertools.takewhile(lambda frame: frame.library == library, working))
    if name := _apply(library.rules, frames):
        return NativeName(name, library.name)
    if library.role is Role.INNERMOST:
        return _name_innermost(frames, inside)
    # The names of the standard library's modules say more than those of their C functions.
    if library.name != "Python":
        # Time in a stripped module is named for that module, even if its caller has symbols.
        is_stripped = not any(frame.function for frame in frames if frame.module == stack[0].module)
        for frame in [] if is_stripped else reversed(frames):
            if frame.function and not _matches(GLUE, frame):
                return NativeName(frame.function.short, library.name)
    return NativeName(stack[0].module.lstrip("_") or stack[0].module, library.name)


def _name_innermost(frames: list[_Frame], inside: list[_Frame]) -> NativeName:
    """Name the frames of a library that has no rules, such as the user's own C++ program."""
    library = frames[0].library.name
    glue = list(inside)
    name = None
    for frame in frames:
        if frame.function and (frame.function.functor or not _matches(GLUE, frame)):
            name = frame.function.functor or frame.function.short
            break
        glue.append(frame)
    if kokkos_work := _apply(KOKKOS_RULES, glue):
        return NativeName(kokkos_work, "Kokkos")
    return NativeName(name or frames[0].module, library)


def _name_without_caller(stack: list[_Frame], is_from_compiled_code: bool) -> NativeName | None:
    """Name a stack in which no library could take the time from its helpers."""
    if kokkos_work := _apply(KOKKOS_RULES, stack):
        return NativeName(kokkos_work, "Kokkos")
    for frame in stack:
        if frame.library.role is Role.MATH:
            return NativeName("math functions", frame.library.name)
        if frame.library.role is Role.POOL:
            return NativeName("thread pool", frame.library.name)
    if stack[0].library.role is not Role.RUNTIME:
        return None
    # The outermost function of the runtime is the one that was asked for: `read`, or `qsort`.
    for frame in reversed(_run(stack)):
        if frame.function and not _matches(GLUE, frame):
            if _matches(_MEMORY_FUNCTION, frame) and not is_from_compiled_code:
                return None  # the interpreter's own copying and allocation
            return NativeName(frame.function.short, frame.library.name)
    return None
