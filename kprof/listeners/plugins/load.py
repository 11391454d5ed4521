"""Importing a tool that has been found, and making a listener from it."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import TextIO

from kprof.common.files import PACKAGE_DIRECTORY
from kprof.core.eventset import callbacks_of, has_slots
from kprof.listeners._output import default_output
from kprof.listeners.plugins.find import Tool, ToolError


def import_tool(tool: Tool, output: TextIO | None, reload: bool = False) -> object:
    """Import a tool and return the object that its name refers to: a listener, or a factory.

    Built-in listeners that the module creates will print to `output`. With `reload`, a module that
    is already imported is run again as a private copy, so that its objects are new. Any failure
    raises `ToolError`.
    """
    with _as_tool_error(tool), _on_sys_path(tool.folder), default_output(output):
        if tool.libraries:
            return _kokkos_tool_factory(tool.libraries)
        module = sys.modules.get(tool.module)
        if module is None and tool.file:
            module = _import_file(tool.module, tool.file, register=True)
        elif module is None:
            module = importlib.import_module(tool.module)
        elif reload and module.__file__:
            module = _import_file(tool.module, module.__file__, register=False)
        value: object = module
        for name in tool.attribute.split("."):
            if name:  # an entry point may name only a module
                value = getattr(value, name)
        return value


def build_listener(tool: Tool, listener_or_factory: object, output: TextIO | None) -> object:
    """Return a valid listener, given the result of `import_tool`. Any failure raises `ToolError`.

    Built-in listeners that a factory creates will print to `output`.
    """
    with _as_tool_error(tool), _on_sys_path(tool.folder), default_output(output):
        listener = listener_or_factory
        if is_factory(listener_or_factory):
            listener = listener_or_factory()  # type: ignore[operator]
            if listener is None:
                raise TypeError(
                    "it returned None. A factory must return a listener, and a callback needs "
                    "a parameter for the event"
                )
        callbacks_of(listener)  # raises if it is not a listener
        return listener


def is_factory(value: object) -> bool:
    """Return whether `value` makes a listener: it is a class, or a callable that needs no event."""
    if isinstance(value, type):
        return True
    if not callable(value) or has_slots(value):
        return False
    try:
        signature = inspect.signature(value)
        signature.bind()
    except (TypeError, ValueError):
        return False
    # A function of `*args` needs no argument either, but it is taken to be a callback.
    parameters = signature.parameters.values()
    return all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters)


def _kokkos_tool_factory(libraries: str) -> object:
    from kprof.listeners.kokkos import KokkosTool, _library

    _library.preload(libraries.partition(";")[0])
    return lambda: KokkosTool(libraries)


def _import_file(name: str, path: str, register: bool) -> ModuleType:
    """Run a file as a new module called `name`. With `register`, add that to `sys.modules`."""
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a module")
    module = importlib.util.module_from_spec(spec)
    if register:
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _on_sys_path(folder: str) -> Iterator[None]:
    if folder:
        sys.path.insert(0, folder)
    try:
        yield
    finally:
        if folder and folder in sys.path:
            sys.path.remove(folder)


@contextlib.contextmanager
def _as_tool_error(tool: Tool) -> Iterator[None]:
    """Turn an exception into a one-line `ToolError`, with the last line of the tool that ran."""
    try:
        yield
    except (Exception, SystemExit) as error:
        internal = (PACKAGE_DIRECTORY + os.sep, "<", os.path.dirname(importlib.__file__))
        location = ""
        for frame in traceback.extract_tb(error.__traceback__):
            if not frame.filename.startswith(internal) and frame.filename != contextlib.__file__:
                location = f" ({frame.filename}, line {frame.lineno})"
        # The module's name may be a generated one, which would mean nothing to the user.
        text = " ".join(str(error).split()).replace(f"module '{tool.module}'", "its module")
        raise ToolError(
            f"the tool {tool.name} cannot be loaded: {type(error).__name__}: {text}{location}"
        ) from error
