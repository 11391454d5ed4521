"""Turning a raw symbol into the name of a function, for C, C++, Cython and Fortran."""

import functools
import re
from typing import NamedTuple

from kprof.analysis.names import cpp
from kprof.analysis.symbols.cpp_demangler import demangle_cpp

_CPP_TOKEN = re.compile(
    r"operator(?:\(\)|\[\]| (?:new|delete)(?:\[\])?|<=>|<<?=?|>>?=?|->\*?|[-+*/%^&|~!=,]+)"
    r"|\w+|::|->|.",
)
_CPP_NOISE = re.compile(r"\(anonymous namespace\)::|\[abi:\w+\]| const\b| volatile\b|(?<=\)) &&?")
_CLOSERS = {"<": ">", "(": ")", "{": "}", "[": "]"}
_BUILTIN_TYPE = re.compile(r"(void|bool|char|short|int|long|unsigned|signed|float|double)\b")
_KOKKOS_DISPATCH = re.compile(r"Kokkos::(Impl::Parallel(For|Reduce|Scan)|parallel_)")
# Cython's prefixes: "pw" is the wrapper that Python calls, "pf" the body of a `def` function, "f" a
# `cdef` function and "gb" a generator. Each specialisation of a fused function adds "fuse_N".
_CYTHON = re.compile(r"(?:__pyx_fuse_[\d_]*?\d)?__pyx_(pw|pf|f|gb)_(\d.*)")
_FORTRAN_MODULE_PROCEDURE = re.compile(r"__(\w+?)_MOD_(\w+)")
_LENGTH = re.compile(r"[1-9]\d{0,3}")
_RUST_HASH = re.compile(r"h[0-9a-f]{16}")


class FunctionName(NamedTuple):
    """Two readable forms of a function's symbol."""

    qualified: str  # with namespaces, but no parameters or template arguments; Cython's is encoded
    short: str  # what a user is shown
    functor: str = ""  # for one of Kokkos's dispatch templates, the user's functor that it runs


@functools.lru_cache(maxsize=1 << 14)
def function_name(symbol: str) -> FunctionName:
    """Demangle `symbol`. One in no known scheme is only stripped of its compiler's suffixes."""
    # A compiler names the copies and parts of a function "f.isra.0", "f.cold" or "f._omp_fn.1".
    symbol = symbol.partition(".")[0] or symbol
    name = _cpp_name(symbol) if symbol.startswith("_Z") else FunctionName(symbol, symbol)
    if match := _CYTHON.fullmatch(name.qualified):
        return name._replace(short=_cython_name(match[1], match[2]))
    if match := _FORTRAN_MODULE_PROCEDURE.fullmatch(symbol):
        return name._replace(short=f"{match[1]}::{match[2]}")
    return name


def _cpp_name(symbol: str) -> FunctionName:
    text = _CPP_NOISE.sub("", demangle_cpp(symbol))
    scopes = _split(_split(text, " ")[-1], "::")  # the return type, if any, comes before a space
    names = [name for name in map(_scope_name, scopes) if not _RUST_HASH.fullmatch(name)]
    if not (names and all(names)):
        names = _leading_identifiers(symbol) or [symbol]
        return FunctionName("::".join(names), "::".join(names[-2:]))
    qualified = "::".join(names)
    if _KOKKOS_DISPATCH.match(qualified):
        return FunctionName(qualified, "::".join(names[-2:]), _kokkos_functor(scopes))
    if names[-1] == "operator()" and len(names) > 1:
        return FunctionName(qualified, _functor_name("::".join(scopes[:-1])))
    return FunctionName(qualified, "::".join(names[-2:]))


def _split(text: str, separator: str) -> list[str]:
    """Split C++ text at each `separator` that is outside all brackets."""
    parts: list[list[str]] = [[]]
    expected_closers: list[str] = []
    for token in _CPP_TOKEN.findall(text):
        if token == separator and not expected_closers:
            parts.append([])
            continue
        parts[-1].append(token)
        innermost = expected_closers[-1] if expected_closers else None
        if token == innermost:
            expected_closers.pop()
        elif token in _CLOSERS and not (token == "<" and innermost == ")"):  # may be "less than"
            expected_closers.append(_CLOSERS[token])
    return ["".join(part).strip() for part in parts]


def _scope_name(scope: str) -> str:
    """Return the identifier of one "::"-separated scope, or "" if it has none."""
    if scope.startswith("{lambda"):
        number = scope.rpartition("#")[2].rstrip("}")
        return "lambda" if number == "1" else f"lambda#{number}"
    if scope.startswith("operator"):
        return str(_CPP_TOKEN.findall(scope)[0])
    match = re.match(r"~?[\w$]+", scope)
    return match[0] if match else ""


def _template_arguments(scope: str) -> list[str]:
    """Return the template arguments of a scope such as "f<int, A<B>>(int)"."""
    _, bracket, rest = scope.partition("<")
    return _split(_split(rest, ">")[0], ",") if bracket else []


def _kokkos_functor(scopes: list[str]) -> str:
    """Return the name of the user's functor among the arguments of a dispatch template, or ""."""
    for argument in (argument for scope in scopes[:3] for argument in _template_arguments(scope)):
        if argument.startswith("Kokkos::Impl::CombinedFunctorReducer<"):
            argument = _template_arguments(argument)[0]
        if argument and not (
            argument.startswith(("Kokkos::", "std::")) or _BUILTIN_TYPE.match(argument)
        ):
            return _functor_name(argument)
    return ""


def _functor_name(type_name: str) -> str:
    """Name a functor's or a lambda's type, as kprof names an unlabelled kernel of that type."""
    parsed = cpp.parse(type_name)
    return parsed.short if parsed else _scope_name(_split(type_name, "::")[-1]) or type_name


def _leading_identifiers(symbol: str) -> list[str]:
    """Read the names at the start of a mangled symbol, for when the demangler cannot be used."""
    rest = symbol.lstrip("_ZNKL")
    names = []
    while match := _LENGTH.match(rest):
        end = match.end() + int(match[0])
        names.append(rest[match.end() : end])
        rest = rest[end:]
    is_nested = symbol.startswith("_ZN")  # if not, the later names are its parameters' types
    return list(filter(None, names if is_nested else names[:1]))


def _cython_name(kind: str, encoded: str) -> str:
    """Decode the end of a Cython symbol: "5scipy_7spatial_8_ckdtree_7cKDTree_7query".

    Each package, module and class has its length before it. The function's own name does not, but
    unless it is a `cdef` function it may start with a serial number.
    """
    scopes = []
    while match := _LENGTH.match(encoded):
        end = match.end() + int(match[0])
        rest = encoded[end + 1 :]
        if encoded[end : end + 1] != "_" or not rest:
            break
        # A serial number can look like a length, as in "3fit_transform". A wrapper's name always
        # has a serial number, so there the last number is not a length.
        if kind == "pw" and not rest[0].isdigit():
            break
        scopes.append(encoded[match.end() : end])
        encoded = rest
    function = re.sub(r"^\d*(__pyx_fuse_\d+(_\d+)*)?", "", encoded) or encoded
    # The symbol does not say which scopes are classes, but by convention only they have capitals.
    is_method = len(scopes) > 1 and not scopes[-1].islower()
    return f"{scopes[-1]}.{function}" if is_method else function
