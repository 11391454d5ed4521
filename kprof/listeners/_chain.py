"""The libraries that Kokkos itself is to load. A tool is fed by Kokkos or by kprof, never both."""

import os
from collections.abc import Collection

from kprof.core.kokkos import OLD_TOOLS, TOOLS


def others() -> list[str]:
    """Return the tools that the environment names, apart from kprof."""
    listed = (os.environ.get(TOOLS) or os.environ.get(OLD_TOOLS, "")).split(";")
    return [path for path in listed if path and not _is_kprof(path)]


def leave(libraries: Collection[str]) -> None:
    """Keep Kokkos, in this process and its children, from loading a chain that kprof feeds."""
    fed = {path for chain in libraries for path in chain.split(";")}
    names = {os.path.basename(path) for path in fed}
    if any(os.path.realpath(path) in fed or path in names for path in others()):
        _set("")


def join(libraries: str) -> bool:
    """Have Kokkos load these. It has room for one chain, so return whether that was free."""
    if free := not others():
        os.environ.setdefault(TOOLS, os.environ.get(OLD_TOOLS, ""))
        _set(libraries)
    return free


def _set(libraries: str) -> None:
    for variable in (name for name in (TOOLS, OLD_TOOLS) if name in os.environ):
        ours = filter(_is_kprof, os.environ[variable].split(";"))
        if value := ";".join(filter(None, [*ours, libraries])):
            os.environ[variable] = value
        else:
            del os.environ[variable]


def _is_kprof(path: str) -> bool:
    return os.path.basename(path) == "libkprof.so"
