"""Replacing other libraries' methods, in a way that can be undone."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from kprof.common.console import notify

_ABSENT = object()  # the owner itself had no such attribute, though a base class may have one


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
