"""What a span or a function is called in a report, and where the function is defined."""

import functools
from typing import Any

_SCRIPT_MODULES = ("__main__", "__mp_main__")  # the second is the script in a spawned worker


def checked_name(word: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"kprof.{word} needs a str for a name, not {name!r}; use str()")
    return name


def default_name(function: Any) -> str:
    """Return `module.qualname`, leaving out the module if it is the script."""
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__name__") else type(function)
    name = str(getattr(named, "__qualname__", named.__name__))
    return qualified(getattr(named, "__module__", None), name)


def qualified(module: str | None, name: str) -> str:
    return f"{module}.{name}" if module and module not in _SCRIPT_MODULES else name


def source_of(function: Any) -> tuple[str, int]:
    """Return the file and first line of a function, seen through its decorators, or ("", 0)."""
    place = ("", 0)
    for _ in range(100):  # an object can answer every attribute with another like it
        code = getattr(function, "__code__", None)
        if isinstance(getattr(code, "co_filename", None), str) and code is not None:
            place = (code.co_filename, code.co_firstlineno)
        inner = "func" if isinstance(function, functools.partial) else "__wrapped__"
        if (function := getattr(function, inner, None)) is None:
            break
    return place
