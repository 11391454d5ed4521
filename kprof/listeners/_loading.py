"""From a tool's name to a listener."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
import zlib
from collections.abc import Iterator, Sequence
from functools import reduce
from importlib.machinery import PathFinder
from types import ModuleType
from typing import NamedTuple, TextIO

from kprof.core.eventset import callbacks_of, has_slots
from kprof.listeners._output import reporting_to

GROUP = "kprof.tools"
_FORMS = "module:attribute or file.py:attribute"
_LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib)$")


class ToolError(Exception):
    """A tool cannot be used. The message is one line, and names it."""


class Tool(NamedTuple):
    """Where a tool is. It is plain data, so that other processes need not search again."""

    name: str
    module: str
    attribute: str
    folder: str = ""  # on sys.path while the module runs
    file: str = ""  # set if the module cannot be imported by its name
    libraries: str = ""  # set for a Kokkos tool, in the form of KOKKOS_TOOLS_LIBS


def installed() -> dict[str, dict[str, str]]:
    """Return {entry point's name: {module:attribute: the package that declares it}}."""
    from importlib.metadata import entry_points

    found: dict[str, dict[str, str]] = {}
    for point in sorted(entry_points(group=GROUP), key=lambda point: point.name):
        target = "".join(point.value.partition("[")[0].split())
        found.setdefault(point.name, {})[target] = point.dist.name if point.dist else "?"
    return found


def locate(name: str, folders: Sequence[str]) -> Tool:
    """Find a tool without running it. `folders` are those that the program can import from."""
    if _is_library(name):
        try:
            return Tool(name, "", "", libraries=";".join(library_paths(name)))
        except (OSError, ValueError) as error:
            raise ToolError(str(error)) from None
    source, colon, attribute = name.rpartition(":")
    if not colon:
        return _entry_point(name)
    if not (source and all(part.isidentifier() for part in attribute.split("."))):
        raise ToolError(f"{name!r} is not a tool's name; write {_FORMS}")
    if source.endswith(".py") or os.sep in source:
        return _in_file(name, os.path.realpath(os.path.expanduser(source)), attribute, folders)
    top = source.partition(".")[0]
    for folder in folders:
        spec = PathFinder.find_spec(top, [folder]) if top else None
        if spec and (spec.origin or not _is_taken(top)):  # a bare folder hides no package
            return Tool(name, source, attribute, folder)
    return Tool(name, source, attribute)


def _is_library(name: str) -> bool:
    source, colon, attribute = name.rpartition(":")
    is_python = colon and attribute.replace(".", "_").isidentifier() and not _LIBRARY.search(source)
    return bool(_LIBRARY.search(name)) and (os.path.isfile(name) or not is_python)


def library_paths(names: str) -> list[str]:
    """Return the absolute path of each library of a chain, as in "filter.so;timer.so"."""
    paths = []
    for name in map(os.path.expanduser, names.split(";")):
        folders = [] if os.sep in name else os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
        places = (os.path.join(folder, name) for folder in ("", *folders))
        if (path := next(filter(os.path.isfile, places), None)) is None:
            fix = "separate libraries with ';'" if ":" in name else "give the library's path"
            raise FileNotFoundError(f"the Kokkos tool {name!r} is not a file; {fix}")
        if re.match(r"libkprof\b", os.path.basename(path)):
            raise ValueError(f"{name} is kprof itself, which `kprof run` loads; leave it out")
        paths.append(os.path.realpath(path))
    return paths


def _entry_point(name: str) -> Tool:
    points = installed()
    if len(targets := points.get(name, {})) == 1:
        module, _, attribute = next(iter(targets)).partition(":")
        return Tool(name, module, attribute)
    if targets:
        choices = " or ".join(f"{target} (from {source})" for target, source in targets.items())
        raise ToolError(f"several tools are named {name!r}; write {choices}")
    if name.endswith(".py"):
        raise ToolError(f"say which tool in {name} to use, as in {name}:MyTool")
    import difflib

    near = difflib.get_close_matches(name, points, 1)
    advice = f"did you mean {near[0]!r}? Use" if near else "use"
    raise ToolError(
        f"no tool is named {name!r}; {advice} {', '.join([*points, 'libtool.so', _FORMS])}"
    )


def _in_file(name: str, path: str, attribute: str, folders: Sequence[str]) -> Tool:
    if not (os.path.isfile(path) and path.endswith(".py")):
        raise ToolError(f"the tool {name} cannot be loaded: {path} is not a Python file")
    folder, stem = os.path.split(path.removesuffix(".py"))
    if stem.isidentifier() and not (folder in folders and _is_taken(stem)):
        # If the program can import this file, both must get one module, with one set of classes.
        specs = (PathFinder.find_spec(stem, [place]) for place in (*folders, *sys.path))
        if {os.path.realpath(spec.origin) for spec in specs if spec and spec.origin} == {path}:
            return Tool(name, stem, attribute, folder)
    return Tool(name, f"_kprof_tool_{zlib.crc32(os.fsencode(path)):08x}", attribute, folder, path)


def _is_taken(top: str) -> bool:
    return top in sys.stdlib_module_names or top in sys.modules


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
        ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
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
