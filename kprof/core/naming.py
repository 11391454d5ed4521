"""The names that reports give to spans and functions, and the source locations of functions."""

import contextlib
import functools
import os
import types
from typing import Any

from kprof.common.forks import fork_safe_lock

_SCRIPT_MODULES = ("__main__", "__mp_main__")  # the second is the script in a spawned worker
# The search through decorators needs a limit: a mock object has an endless chain of `__wrapped__`.
_MAX_DECORATORS = 100
# Generated functions can be countless. Beyond this many with one name, the rest share a row.
_MAX_NAMESAKES = 100

# For each name, the number of each definition that has it. See `_number_of`.
_definitions: dict[tuple[str, object], dict[tuple[object, ...], int]] = {}
_numbering_lock = fork_safe_lock()  # or two threads could give two definitions one number


def checked_name(function_name: str, name: object) -> str:
    """Return `name` if it is a str, or raise a TypeError that names the public function."""
    if not isinstance(name, str):
        raise TypeError(f"kprof.{function_name} needs a str for a name, not {name!r}; use str()")
    return name


def default_name(function: Any) -> str:
    """Return `module.qualname`, leaving out the module if it is the script.

    If another function already has that name, as with two lambdas, add `#2`, `#3` and so on.
    """
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__name__") else type(function)
    module = getattr(named, "__module__", None)
    name = qualified_name(module, str(getattr(named, "__qualname__", named.__name__)))
    code = _innermost_code(function)
    number = 1 if code is None else _number_of(name, code, is_generated=not module)
    return name if number == 1 else f"{name}#{number}"


def _number_of(name: str, code: types.CodeType, is_generated: bool) -> int:
    """Number the different functions that have one name, in the order in which they are seen.

    A number, unlike a line, stays the same when the file is edited, so `kprof diff` can match rows.
    Closures of one `def` have the same number. Each file, and each version of it, counts from 1: a
    function in a notebook cell that is run again, or in a reloaded module, keeps its name.
    """
    source: object = None
    if not (is_generated or code.co_name == "<lambda>"):
        source = code.co_filename
    with contextlib.suppress(OSError, ValueError):  # a notebook's cell, say, has no file
        source = (code.co_filename, os.stat(code.co_filename).st_mtime_ns)
    numbers = _definitions.setdefault((name, source), {})
    # The line table has columns too, so it tells apart two lambdas on one line.
    definition = (code.co_filename, code.co_firstlineno, code.co_linetable)
    if definition not in numbers and len(numbers) >= _MAX_NAMESAKES:
        return _MAX_NAMESAKES + 1
    with _numbering_lock:
        return numbers.setdefault(definition, len(numbers) + 1)


def qualified_name(module: str | None, name: str) -> str:
    """Return `module.name`, or only `name` if the module is the script or is unknown."""
    return f"{module}.{name}" if module and module not in _SCRIPT_MODULES else name


def source_location(function: Any) -> tuple[str, int]:
    """Return the file and first line of the function under any decorators, or ("", 0)."""
    code = _innermost_code(function)
    return (code.co_filename, code.co_firstlineno) if code else ("", 0)


def _innermost_code(function: Any) -> types.CodeType | None:
    """Return the code of the function under any decorators."""
    innermost = None
    for _ in range(_MAX_DECORATORS):
        if isinstance(code := getattr(function, "__code__", None), types.CodeType):
            innermost = code
        attribute = "func" if isinstance(function, functools.partial) else "__wrapped__"
        function = getattr(function, attribute, None)
        if function is None:
            break
    return innermost
