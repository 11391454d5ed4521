"""Reading the C++ type names that Kokkos gives to kernels with no label.

Kokkos 3 and 4 give `typeid` names, which are mangled; later ones give the compiler's own spelling.
Either way, a work tag follows a slash.
"""

import ctypes
import functools
import os
import re
from typing import Any, NamedTuple, TypeAlias

_LONGEST = 20_000
_DEEPEST = 60
_MANGLED = re.compile(r"\*?(N(St)?\d\w+E|Z[NL\d][\w$.]+|\d+[A-Za-z_]\w*I\w+E)", re.ASCII)
# A plain class. One of under four letters is more likely a label, such as "1D", "2nd" or "3dim".
_BARE = re.compile(r"([4-9]|\d\d+)[A-Za-z_]\w*", re.ASCII)
_TOKEN = re.compile(
    r"\(lambda at [^()]*\)|'lambda\d*'|operator(?:\(\)|\[\]|[-+*/%^&|~!=,]+=?>?|<<?=?|>>?=?)"
    r"|[\w$]+|::|->|\S"
)
_CLOSERS = {"<": ">", "(": ")", "{": "}", "[": "]"}
_QUALIFIERS = ("const", "volatile", "mutable", "&", "*")


class _Group(NamedTuple):
    bracket: str
    items: "list[_Items]"  # split at its commas


_Items: TypeAlias = list[str | _Group]


class Reading(NamedTuple):
    spelled: str  # in full, and not mangled
    short: str


@functools.lru_cache(maxsize=1 << 15)
def read(name: str, is_native: bool = False) -> Reading | None:
    """Return None unless all of `name` is a mangled type, a template's instance or a lambda."""
    parts = name.split("/")
    if len(name) > _LONGEST:
        return None
    if len(parts) <= 2 and (
        _MANGLED.fullmatch(parts[0]) or (is_native and _BARE.fullmatch(parts[0]))
    ):
        name = "/".join(map(_demangled, parts))
    elif ("::" not in name and "(lambda at " not in name) or not re.search(r"<|lambda", name):
        return None
    try:
        functor, *tags = map(_brief, _split(_parse(name), "/"))
    except ValueError:
        return None
    return Reading(name, "/".join([functor, *(tag.rpartition("::")[2] for tag in tags)]))


def _parse(text: str) -> _Items:
    groups = [_Group("", [[]])]
    for token in _TOKEN.findall(text):
        if token in _CLOSERS and len(groups) < _DEEPEST:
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
    parts: list[_Items] = [[]]
    for item in items:
        if item == separator:
            parts.append([])
        else:
            parts[-1].append(item)
    return parts


def _brief(items: _Items) -> str:
    """Return a type's own name, without namespaces, parameters or template arguments."""
    scopes = _split(items, "::")
    if lambdas := [(at, found) for at, one in enumerate(scopes) if (found := _lambda(one))]:
        names = [_own_name(scope) for scope in scopes[: lambdas[0][0]]]
        # A lambda is known by its function, and an operator by its class.
        outer = [name for name in names if name and not name.startswith("operator")]
        return "::".join([*outer[-1:], *(found for _, found in lambdas)])
    *names, name = map(_own_name, scopes)
    if not name:
        raise ValueError(items)
    arguments = _arguments(scopes[-1])
    if name == "CombinedFunctorReducer" and arguments:  # Kokkos's own wrapper
        return _brief(arguments[0])
    if name == "__nv_dl_tag" and len(arguments) > 2:  # nvcc's: a type, a function and a number
        return _in_function(arguments[1], arguments[-1])
    inside = [found for one in arguments if "lambda" in (found := _brief_or_nothing(one))]
    if inside and name.startswith("__nv_"):
        return inside[0]
    # A member of a template, or a local class, says little without its owner.
    owner = [own for own, scope in zip(names, scopes, strict=False) if own and len(scope) > 1]
    wrapped = f"<{inside[0].removesuffix('::lambda')}>" if inside else ""
    return "::".join([*owner[-1:], name]) + wrapped


def _brief_or_nothing(items: _Items) -> str:
    try:
        return _brief(items)
    except ValueError:
        return ""


def _own_name(scope: _Items) -> str:
    """Raise ValueError for what no scope looks like, such as a label of several words."""
    if len(scope) == 1 and isinstance(scope[0], _Group) and "anonymous" in scope[0].items[0]:
        return ""
    if not (scope and isinstance(name := scope[0], str) and re.match(r"[^\W\d]", name)):
        raise ValueError(scope)
    for item in scope[1:]:
        is_label = isinstance(item, _Group) and item.bracket == "[" and "abi" not in item.items[0]
        if is_label or (isinstance(item, str) and item not in _QUALIFIERS):
            raise ValueError(scope)
    return name


def _arguments(scope: _Items) -> list[_Items]:
    return next((g.items for g in scope if isinstance(g, _Group) and g.bracket == "<"), [])


def _lambda(scope: _Items) -> str:
    """Return a name for a lambda in any compiler's spelling, or "" for another scope."""
    first = scope[0] if scope else ""
    if isinstance(first, _Group):
        if first.items[0][:1] != ["lambda"] or first.bracket not in "<{":
            return ""
        number = first.items[0][-1] if "#" in first.items[0] else "1"
        return "lambda" + f"#{number}" * (number != "1")
    if found := re.fullmatch(r"\(lambda at (.*):(\d+):\d+\)", first):
        return f"lambda@{os.path.basename(found[1])}:{found[2]}"
    if found := re.fullmatch(r"'lambda(\d{0,9})'", first):
        return f"lambda#{int(found[1]) + 2}" if found[1] else "lambda"
    return f"lambda{first}" if re.fullmatch(r"\$_\d+", first) else ""


def _in_function(address: _Items, number: _Items) -> str:
    if isinstance(last := address[-1] if address else "", _Group) and address[:-1] == ["&"]:
        address = last.items[0]
    words = [item for item in _split(address, "::")[-1] if isinstance(item, str)]
    words = [word for word in words if word not in _QUALIFIERS]
    if not (words and number and isinstance(number[0], str)):
        raise ValueError(address)
    count = number[0].rstrip("uU")
    return f"{words[-1]}::lambda" + f"#{count}" * (count != "1")


def _demangled(name: str) -> str:
    """Return "", which is no type, if it cannot be done."""
    if (runtime := _runtime()) is None or not name.isascii():
        return ""
    demangle, free = runtime
    # GCC puts a star before the name of a type that is local to its file.
    if not (result := demangle(name.lstrip("*").encode(), None, None, None)):
        return ""
    text = ctypes.string_at(result).decode(errors="replace")
    free(result)
    return text


@functools.cache
def _runtime() -> tuple[Any, Any] | None:
    for name in ("libstdc++.so.6", "libc++abi.so.1", "libc++abi.dylib"):
        try:
            demangle, free = ctypes.CDLL(name)["__cxa_demangle"], ctypes.CDLL(None)["free"]
        except (OSError, AttributeError):
            continue
        demangle.restype, free.restype, free.argtypes = ctypes.c_void_p, None, [ctypes.c_void_p]
        return demangle, free
    return None
