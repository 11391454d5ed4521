"""Finding the tool that a `--tool` name refers to, without running any of its code."""

import os
import re
import sys
import zlib
from collections.abc import Sequence
from importlib.machinery import PathFinder
from typing import NamedTuple

ENTRY_POINT_GROUP = "kprof.tools"
_NAME_FORMS = "module:attribute or file.py:attribute"
_LIBRARY_SUFFIX = re.compile(r"\.(so(\.\d+)*|dylib)$")


class ToolError(Exception):
    """A tool cannot be used. The message is one line, and names the tool."""


class Tool(NamedTuple):
    """Where to load a tool from.

    The launcher passes these fields to other processes as a JSON list, in `_KPROF_TOOLS`, so that
    they need not search again. Those may run an older kprof, so the fields must not change.
    """

    name: str  # as the user wrote it
    module: str
    attribute: str  # may be dotted
    folder: str = ""  # a folder to put on `sys.path` while the tool loads
    file: str = ""  # the module's path, if it cannot be imported by its name
    libraries: str = ""  # for a Kokkos tool: its paths, separated by ";" as in KOKKOS_TOOLS_LIBS


def installed_tools() -> dict[str, dict[str, str]]:
    """Return the installed tools, as {entry point name: {"module:attribute": package name}}.

    Several packages may declare the same entry point name.
    """
    from importlib.metadata import entry_points

    tools: dict[str, dict[str, str]] = {}
    for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
        reference = "".join(point.value.partition("[")[0].split())  # without extras or spaces
        tools.setdefault(point.name, {})[reference] = point.dist.name if point.dist else "?"
    return tools


def locate_tool(name: str, folders: Sequence[str]) -> Tool:
    """Find the tool that `name` refers to, or raise `ToolError`.

    `name` is an entry point's name, "module:attribute", "file.py:attribute", or the path of a
    Kokkos Tools library. `folders` are those that the program can import from.
    """
    if _is_library(name):
        try:
            return Tool(name, "", "", libraries=";".join(library_paths(name)))
        except (OSError, ValueError) as error:
            raise ToolError(str(error)) from None
    source, colon, attribute = name.rpartition(":")
    if not colon:
        return _locate_entry_point(name)
    if not (source and all(word.isidentifier() for word in attribute.split("."))):
        raise ToolError(f"{name!r} is not a tool's name; write {_NAME_FORMS}")
    if source.endswith(".py") or os.sep in source:
        path = os.path.realpath(os.path.expanduser(source))
        return _locate_in_file(name, path, attribute, folders)
    top_level = source.partition(".")[0]
    for folder in folders:
        spec = PathFinder.find_spec(top_level, [folder]) if top_level else None
        # A folder with no `__init__.py` has no origin, and must not shadow an existing module.
        if spec and (spec.origin or not _is_existing_module(top_level)):
            return Tool(name, source, attribute, folder)
    return Tool(name, source, attribute)


def _is_library(name: str) -> bool:
    """Return whether `name` means a shared library, and not an attribute such as "mod:tool.so"."""
    if not _LIBRARY_SUFFIX.search(name):
        return False
    source, colon, attribute = name.rpartition(":")
    looks_like_attribute = (
        colon and attribute.replace(".", "_").isidentifier() and not _LIBRARY_SUFFIX.search(source)
    )
    return os.path.isfile(name) or not looks_like_attribute


def library_paths(names: str) -> list[str]:
    """Return the absolute path of each library of a chain such as "filter.so;timer.so".

    A bare file name is looked for in the current folder, and then on LD_LIBRARY_PATH.
    """
    paths = []
    for name in map(os.path.expanduser, names.split(";")):
        folders = [] if os.sep in name else os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
        candidates = (os.path.join(folder, name) for folder in ("", *folders))
        path = next(filter(os.path.isfile, candidates), None)
        if path is None:
            fix = "separate libraries with ';'" if ":" in name else "give the library's path"
            raise FileNotFoundError(f"the Kokkos tool {name!r} is not a file; {fix}")
        if re.match(r"libkprof\b", os.path.basename(path)):
            raise ValueError(f"{name} is kprof itself, which `kprof run` loads; leave it out")
        paths.append(os.path.realpath(path))
    return paths


def _locate_entry_point(name: str) -> Tool:
    tools = installed_tools()
    packages = tools.get(name, {})  # by the "module:attribute" that each declares
    if len(packages) == 1:
        module, _, attribute = next(iter(packages)).partition(":")
        return Tool(name, module, attribute)
    if packages:
        choices = [f"{reference} (from {package})" for reference, package in packages.items()]
        raise ToolError(f"several tools are named {name!r}; write {' or '.join(choices)}")
    if name.endswith(".py"):
        raise ToolError(f"say which tool in {name} to use, as in {name}:MyTool")
    import difflib

    similar = difflib.get_close_matches(name, tools, 1)
    advice = f"did you mean {similar[0]!r}? Use" if similar else "use"
    raise ToolError(
        f"no tool is named {name!r}; {advice} {', '.join([*tools, 'libtool.so', _NAME_FORMS])}"
    )


def _locate_in_file(name: str, path: str, attribute: str, folders: Sequence[str]) -> Tool:
    """Return the tool `attribute` of the Python file `path`, and choose a name for its module.

    If the program could import the same file, the module gets its ordinary name, so that the tool
    and the program share one set of classes. Otherwise it gets a name that shadows no other module.
    """
    if not (os.path.isfile(path) and path.endswith(".py")):
        raise ToolError(f"the tool {name} cannot be loaded: {path} is not a Python file")
    folder, stem = os.path.split(path.removesuffix(".py"))
    if stem.isidentifier() and not (folder in folders and _is_existing_module(stem)):
        specs = (PathFinder.find_spec(stem, [entry]) for entry in (*folders, *sys.path))
        if {os.path.realpath(spec.origin) for spec in specs if spec and spec.origin} == {path}:
            return Tool(name, stem, attribute, folder)
    return Tool(name, f"_kprof_tool_{zlib.crc32(os.fsencode(path)):08x}", attribute, folder, path)


def _is_existing_module(top_level: str) -> bool:
    return top_level in sys.stdlib_module_names or top_level in sys.modules
