"""From a tool that has been found to a listener."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from functools import reduce
from types import ModuleType
from typing import TextIO

from kprof.common.files import PACKAGE_DIRECTORY
from kprof.core.eventset import callbacks_of, has_slots
from kprof.listeners._output import reporting_to
from kprof.listeners.plugins.find import Tool, ToolError


def fetch(tool: Tool, output: TextIO | None, afresh: bool = False) -> object:
    """Return what a tool's name refers to. `afresh` runs its module again, for new state."""
    with _blamed_on(tool), _on_path(tool.folder), reporting_to(output):
        if tool.libraries:
            return _connector(tool.libraries)
        module = sys.modules.get(tool.module)
        if module is None and tool.file:
            module = _run_file(tool.module, tool.file, keep=True)
        elif module is None:
            module = importlib.import_module(tool.module)
        elif afresh and module.__file__:
            module = _run_file(tool.module, module.__file__, keep=False)
        return reduce(getattr, filter(None, tool.attribute.split(".")), module)


def build(tool: Tool, source: object, output: TextIO | None) -> object:
    """Return the listener that `source` is or makes, once it is known to be a valid one."""
    with _blamed_on(tool), _on_path(tool.folder), reporting_to(output):
        listener = source() if is_factory(source) else source  # type: ignore[operator]
        if listener is None and source is not None:
            raise TypeError(
                "it returned None. A factory must return a listener, and a callback needs "
                "a parameter for the event"
            )
        callbacks_of(listener)
        return listener


def is_factory(source: object) -> bool:
    """Whether it is a class, or a callable that needs no event."""
    if isinstance(source, type):
        return True
    if not callable(source) or has_slots(source):
        return False
    try:
        signature = inspect.signature(source)
        signature.bind()
    except (TypeError, ValueError):
        return False
    return all(part.kind is not part.VAR_POSITIONAL for part in signature.parameters.values())


def _connector(libraries: str) -> object:
    from kprof.listeners.kokkos import KokkosTool, _library

    _library.reserve(libraries.partition(";")[0])
    return lambda: KokkosTool(libraries)


def _run_file(name: str, path: str, keep: bool) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a module")
    module = importlib.util.module_from_spec(spec)
    if keep:
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _on_path(folder: str) -> Iterator[None]:
    if folder:
        sys.path.insert(0, folder)
    try:
        yield
    finally:
        if folder and folder in sys.path:
            sys.path.remove(folder)


@contextlib.contextmanager
def _blamed_on(tool: Tool) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        ours = PACKAGE_DIRECTORY + os.sep
        theirs = [
            f" ({frame.filename}, line {frame.lineno})"
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith((ours, "<", os.path.dirname(importlib.__file__)))
            and frame.filename != contextlib.__file__
        ]
        text = " ".join(str(error).split()).replace(f"module '{tool.module}'", "its module")
        raise ToolError(
            f"the tool {tool.name} cannot be loaded: {type(error).__name__}: {text}"
            + "".join(theirs[-1:])
        ) from error
