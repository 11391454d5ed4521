"""Replacing other libraries' methods, in a way that can be undone."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from kprof.core.notices import notify

_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    def wrap(self, owner: type | ModuleType, name: str, make: Callable[[Any], Any]) -> None:
        """Replace a method with `make(method)`. If there is no such method, say so and go on."""
        bases = getattr(owner, "__mro__", [owner])
        method = next((vars(base)[name] for base in bases if name in vars(base)), None)
        if not callable(method):
            notify(f"{owner.__name__} has no {name}, so it is not recorded")
            return
        self.put(owner, name, make(method))

    def put(self, owner: type | ModuleType, name: str, replacement: Any) -> None:
        """Set an attribute, whether or not there was one."""
        before = vars(owner).get(name, _INHERITED)

        def restore() -> None:
            if vars(owner).get(name) is not replacement:
                return  # somebody has wrapped ours, and would be lost with it
            if before is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        setattr(owner, name, replacement)
        self._undo.append(restore)

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
