"""Running code when the program imports a module, without importing it ourselves."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kprof.core.notices import notify

_waiting: dict[str, Callable[[ModuleType], None]] = {}


def when_imported(name: str, action: Callable[[ModuleType], None] | None) -> None:
    """Call `action` with the module now, or once it has been imported. None cancels the wait."""
    _waiting.pop(name, None)
    if action is not None and (module := sys.modules.get(name)) is not None:
        _run(action, module)
    elif action is not None:
        _waiting[name] = action
    if bool(_waiting) != (_finder in sys.meta_path):
        # A new list, since another thread's import may be walking the old one.
        others = [finder for finder in sys.meta_path if finder is not _finder]
        sys.meta_path = [_finder, *others] if _waiting else others


def _run(action: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        action(module)
    except Exception as error:
        notify(f"cannot follow {module.__name__}, and goes on without: {error!r}")


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()  # another tool's finder may ask all finders too

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until it runs, so the module ends up with its own."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        if action := _waiting.get(self._spec.name):
            when_imported(self._spec.name, None)
            _run(action, module)


_finder = _Finder()
