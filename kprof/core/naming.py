"""The names that reports give to spans and functions, and the source locations of functions."""

import functools
from typing import Any

_SCRIPT_MODULES = ("__main__", "__mp_main__")  # the second is the script in a spawned worker
# The search through decorators needs a limit: a mock object has an endless chain of `__wrapped__`.
_MAX_DECORATORS = 100


def checked_name(function_name: str, name: object) -> str:
    """Return `name` if it is a str, or raise a TypeError that names the public function."""
    if not isinstance(name, str):
        raise TypeError(f"kprof.{function_name} needs a str for a name, not {name!r}; use str()")
    return name


def default_name(function: Any) -> str:
    """Return `module.qualname`, leaving out the module if it is the script."""
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__name__") else type(function)
    name = str(getattr(named, "__qualname__", named.__name__))
    return qualified_name(getattr(named, "__module__", None), name)


def qualified_name(module: str | None, name: str) -> str:
    """Return `module.name`, or only `name` if the module is the script or is unknown."""
    return f"{module}.{name}" if module and module not in _SCRIPT_MODULES else name


def source_location(function: Any) -> tuple[str, int]:
    """Return the file and first line of the function under any decorators, or ("", 0)."""
    location = ("", 0)
    for _ in range(_MAX_DECORATORS):
        code = getattr(function, "__code__", None)
        if isinstance(getattr(code, "co_filename", None), str) and code is not None:
            location = (code.co_filename, code.co_firstlineno)
        attribute = "func" if isinstance(function, functools.partial) else "__wrapped__"
        function = getattr(function, attribute, None)
        if function is None:
            break
    return location
