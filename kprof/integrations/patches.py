"""Replacing other libraries' methods, in a way that can be undone."""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from kprof.common.console import notify

_ABSENT = object()  # the owner itself had no such attribute, though a base class may have one


class BuiltinWrapper:
    """Replaces the built-in function `original` of a module, and calls `function` in its place.

    Like the original, and unlike a Python function, it does not become a method when it is stored
    in a class. It pickles by name, even after the patch has been undone.
    """

    def __init__(self, module_name: str, function: Callable[..., Any], original: Any) -> None:
        functools.update_wrapper(self, original)
        self._function = function
        self._full_name = f"{module_name}:{original.__name__}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (self._full_name,)


class Patches:
    """A group of patches that are undone together. It is true while it has any."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    def wrap(self, owner: type | ModuleType, name: str, make: Callable[[Any], Any]) -> None:
        """Replace `owner`'s function `name` with `make(function)`, or say that it is missing."""
        bases = getattr(owner, "__mro__", [owner])
        method = next((vars(base)[name] for base in bases if name in vars(base)), None)
        if not callable(method):
            notify(f"{owner.__name__} has no {name}, so it is not recorded")
            return
        self.put(owner, name, make(method))

    def wrap_builtin(self, module: ModuleType, name: str, make: Callable[[Any], Any]) -> None:
        """Like `wrap`, for a built-in function. If the program has replaced it, it is left so."""
        original = vars(module).get(name)
        if isinstance(original, BuiltinFunctionType):
            self.put(module, name, BuiltinWrapper(module.__name__, make(original), original))

    def put(self, owner: type | ModuleType, name: str, replacement: Any) -> None:
        """Set `owner`'s attribute `name`, whether or not it exists already."""
        original = vars(owner).get(name, _ABSENT)

        def restore() -> None:
            if vars(owner).get(name) is not replacement:
                return  # other code has patched it since, and restoring would remove that patch
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        setattr(owner, name, replacement)
        self._undo.append(restore)

    def on_undo(self, action: Callable[[], None]) -> None:
        """Have `undo` call `action` too."""
        self._undo.append(action)

    def undo(self) -> None:
        """Undo the patches, the newest first."""
        while self._undo:
            self._undo.pop()()
