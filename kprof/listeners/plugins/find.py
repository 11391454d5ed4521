"""Finding a tool by its name, without running it."""

import os
import re
import sys
import zlib
from collections.abc import Sequence
from importlib.machinery import PathFinder
from typing import NamedTuple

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
