"""Parsing and shortening the C++ type names that Kokkos gives to unlabelled kernels.

Kokkos 3 and 4 give `typeid` names, which are mangled. Later versions give the compiler's own
spelling of the type. In both, a kernel with a work tag is named "FUNCTOR/TAG".
"""

import ctypes
import functools
import os
import re
from typing import Any, NamedTuple, TypeAlias

_MAX_LENGTH = 20_000  # characters
_MAX_DEPTH = 60  # of nested brackets
_MANGLED = re.compile(r"\*?(N(St)?\d\w+E|Z[NL\d][\w$.]+|\d+[A-Za-z_]\w*I\w+E)", re.ASCII)
# The mangled name of a class outside any namespace, such as "5Plain". With fewer than four letters
# it is more likely a user's label, such as "1D", "2nd" or "3dim".
_MANGLED_PLAIN_CLASS = re.compile(r"([4-9]|\d\d+)[A-Za-z_]\w*", re.ASCII)
_TOKEN = re.compile(
    r"\(lambda at [^()]*\)|'lambda\d*'|operator(?:\(\)|\[\]|[-+*/%^&|~!=,]+=?>?|<<?=?|>>?=?)"
    r"|[\w$]+|::|->|\S"
)
_CLOSERS = {"<": ">", "(": ")", "{": "}", "[": "]"}
_QUALIFIERS = ("const", "volatile", "mutable", "&", "*")


class _Group(NamedTuple):
    """A pair of brackets, and the tokens and groups between them."""

    bracket: str  # the opening one
    items: "list[_Items]"  # one list for each comma-separated item


_Items: TypeAlias = list[str | _Group]


class ParsedName(NamedTuple):
    """Two readable forms of a C++ name."""

    demangled: str  # in full
    short: str


@functools.lru_cache(maxsize=1 << 15)
def parse(name: str, is_native: bool = False) -> ParsedName | None:
    """Parse `name`, or return None unless it is a mangled type, a template instance or a lambda.

    `is_native` says that native code emitted the name. Only then is a name such as "5Plain" taken
    to be mangled.
    """
    parts = name.split("/")
    if len(name) > _MAX_LENGTH:
        return None
    if len(parts) <= 2 and (
        _MANGLED.fullmatch(parts[0]) or (is_native and _MANGLED_PLAIN_CLASS.fullmatch(parts[0]))
    ):
        name = "/".join(map(demangle_raw, parts))
    elif ("::" not in name and "(lambda at " not in name) or not re.search(r"<|lambda", name):
        return None
    try:
        functor, *tags = map(_short_name, _split(_parse(name), "/"))
    except ValueError:
        return None
    return ParsedName(name, "/".join([functor, *(tag.rpartition("::")[2] for tag in tags)]))


def _parse(text: str) -> _Items:
    """Split `text` into tokens, nested by brackets. Raises ValueError unless it is one item."""
    groups = [_Group("", [[]])]
    for token in _TOKEN.findall(text):
        if token in _CLOSERS and len(groups) < _MAX_DEPTH:
            groups[-1].items[-1].append(inner := _Group(token, [[]]))
            groups.append(inner)
        elif token == _CLOSERS.get(groups[-1].bracket):
            groups.pop()
        elif token in _CLOSERS or token in _CLOSERS.values():
            raise ValueError(text)
        elif token == ",":
            groups[-1].items.append([])
        else:
            groups[-1].items[-1].append(token)
    if len(groups) > 1 or len(groups[0].items) > 1:
        raise ValueError(text)
    return groups[0].items[0]


def _split(items: _Items, separator: str) -> list[_Items]:
    """Split `items` at each `separator` that is outside all brackets."""
    parts: list[_Items] = [[]]
    for item in items:
        if item == separator:
            parts.append([])
        else:
            parts[-1].append(item)
    return parts


def _short_name(items: _Items) -> str:
    """Return a type's name without namespaces, parameters or template arguments.

    Raises ValueError if `items` is not a type.
    """
    scopes = _split(items, "::")
    lambdas = [_lambda_name(scope) for scope in scopes]
    if any(lambdas):
        first_lambda = next(index for index, name in enumerate(lambdas) if name)
        names = [_scope_name(scope) for scope in scopes[:first_lambda]]
        # Name a lambda after its enclosing function or, if that is an operator, after its class.
        enclosing = [name for name in names if name and not name.startswith("operator")]
        return "::".join([*enclosing[-1:], *filter(None, lambdas)])
    *names, name = map(_scope_name, scopes)
    if not name:
        raise ValueError(items)
    arguments = _template_arguments(scopes[-1])
    if name == "CombinedFunctorReducer" and arguments:  # Kokkos's wrapper around a user's functor
        return _short_name(arguments[0])
    if name == "__nv_dl_tag" and len(arguments) > 2:  # nvcc's: <type, &function, lambda number>
        return _nvcc_lambda_name(arguments[1], arguments[-1])
    lambda_arguments = [
        short for short in map(_short_name_or_empty, arguments) if "lambda" in short
    ]
    if lambda_arguments and name.startswith("__nv_"):
        return lambda_arguments[0]
    # A class inside a template or a function says little alone, so keep the enclosing name.
    owners = [
        owner for owner, scope in zip(names, scopes, strict=False) if owner and len(scope) > 1
    ]
    wrapped = f"<{lambda_arguments[0].removesuffix('::lambda')}>" if lambda_arguments else ""
    return "::".join([*owners[-1:], name]) + wrapped


def _short_name_or_empty(items: _Items) -> str:
    try:
        return _short_name(items)
    except ValueError:
        return ""


def _scope_name(scope: _Items) -> str:
    """Return the identifier of one "::"-separated scope, or "" for an anonymous namespace.

    Raises ValueError if it cannot be a C++ scope, as with a user's label of several words.
    """
    if len(scope) == 1 and isinstance(scope[0], _Group) and "anonymous" in scope[0].items[0]:
        return ""
    if not (scope and isinstance(name := scope[0], str) and re.match(r"[^\W\d]", name)):
        raise ValueError(scope)
    for item in scope[1:]:
        is_label = isinstance(item, _Group) and item.bracket == "[" and "abi" not in item.items[0]
        if is_label or (isinstance(item, str) and item not in _QUALIFIERS):
            raise ValueError(scope)
    return name


def _template_arguments(scope: _Items) -> list[_Items]:
    return next(
        (item.items for item in scope if isinstance(item, _Group) and item.bracket == "<"), []
    )


def _lambda_name(scope: _Items) -> str:
    """Return a name for a lambda in any compiler's spelling, or "" for another scope."""
    first = scope[0] if scope else ""
    if isinstance(first, _Group):
        if first.items[0][:1] != ["lambda"] or first.bracket not in "<{":
            return ""
        number = first.items[0][-1] if "#" in first.items[0] else "1"
        return _numbered_lambda(number)
    if match := re.fullmatch(r"\(lambda at (.*):(\d+):\d+\)", first):
        return f"lambda@{os.path.basename(match[1])}:{match[2]}"
    if match := re.fullmatch(r"'lambda(\d{0,9})'", first):
        return f"lambda#{int(match[1]) + 2}" if match[1] else "lambda"
    return f"lambda{first}" if re.fullmatch(r"\$_\d+", first) else ""


def _numbered_lambda(number: object) -> str:
    return "lambda" if number == "1" else f"lambda#{number}"


def _nvcc_lambda_name(address: _Items, number: _Items) -> str:
    """Return "FUNCTION::lambda#N", from the function's address and the number in nvcc's tag."""
    if len(address) == 2 and address[0] == "&" and isinstance(address[1], _Group):
        address = address[1].items[0]  # it was written as &(function)
    words = [item for item in _split(address, "::")[-1] if isinstance(item, str)]
    words = [word for word in words if word not in _QUALIFIERS]
    if not (words and number and isinstance(number[0], str)):
        raise ValueError(address)
    count = number[0].rstrip("uU")
    return f"{words[-1]}::{_numbered_lambda(count)}"


def demangle_raw(name: str) -> str:
    """Return the C++ runtime's own text for a mangled type or symbol, or "" if that fails."""
    if (functions := _load_demangler()) is None or not name.isascii():
        return ""
    demangle, free = functions
    # GCC puts a star before the name of a type that is local to its file.
    if not (result := demangle(name.lstrip("*").encode(), None, None, None)):
        return ""
    text = ctypes.string_at(result).decode(errors="replace")
    free(result)
    return text


@functools.cache
def _load_demangler() -> tuple[Any, Any] | None:
    """Return the C++ runtime's `__cxa_demangle` and libc's `free`, or None if not installed."""
    for name in ("libstdc++.so.6", "libc++abi.so.1", "libc++abi.dylib"):
        try:
            demangle, free = ctypes.CDLL(name)["__cxa_demangle"], ctypes.CDLL(None)["free"]
        except (OSError, AttributeError):
            continue
        demangle.restype = ctypes.c_void_p
        free.restype = None
        free.argtypes = [ctypes.c_void_p]
        return demangle, free
    return None
