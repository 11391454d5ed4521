"""Running code when the program imports a module, without causing that import."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kprof.common.console import notify
from kprof.common.forks import fork_safe_lock

Action = Callable[[ModuleType], None]

_pending_actions: dict[str, dict[object, Action]] = {}  # by the module's name, and then by owner
_lock = fork_safe_lock()  # for changes to the pending actions; never held while one runs


def when_imported(name: str, action: Action | None, owner: object = None) -> None:
    """Call `action` with the module `name`: now if it is loaded, or else once it is imported.

    Each `owner` has at most one pending action for a module, which this replaces. None only
    cancels it.
    """
    with _lock:
        module = sys.modules.get(name)
        actions = _pending_actions.get(name, {}).copy()
        actions.pop(owner, None)
        if action is not None and module is None:
            actions[owner] = action
        if actions:
            _pending_actions[name] = actions
        else:
            _pending_actions.pop(name, None)
        # The finder is installed only while some action is pending.
        if bool(_pending_actions) != (_finder in sys.meta_path):
            # A new list, since another thread's import may be iterating over the old one.
            others = [finder for finder in sys.meta_path if finder is not _finder]
            sys.meta_path = [_finder, *others] if _pending_actions else others
    if action is not None and module is not None:
        _run(action, module)


def _run(action: Action, module: ModuleType) -> None:
    try:
        action(module)
    except Exception as error:
        notify(f"cannot instrument {module.__name__}, so it is not recorded: {error!r}")


class _Finder:
    """A meta path finder that finds a module through the other finders, and wraps its loader."""

    def __init__(self) -> None:
        # Prevents recursion: this asks all finders, and another tool's finder may do the same.
        self._in_progress: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _pending_actions or name in self._in_progress:
            return None
        self._in_progress.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._in_progress.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Wraps a loader to run the action after the import. The module keeps the real loader."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for owner, action in list(_pending_actions.get(self._spec.name, {}).items()):
            when_imported(self._spec.name, None, owner)
            _run(action, module)


_finder = _Finder()
