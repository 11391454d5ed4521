"""The libraries that Kokkos itself is to load. A tool is fed by Kokkos or by kprof, never both."""

import os
from collections.abc import Collection

from kprof.core.kokkos import OLD_TOOLS, TOOLS, is_kprof, other_tools


def leave(libraries: Collection[str]) -> None:
    """Keep Kokkos, in this process and its children, from loading a chain that kprof feeds."""
    fed = {path for chain in libraries for path in chain.split(";")}
    names = {os.path.basename(path) for path in fed}
    if any(os.path.realpath(path) in fed or path in names for path in other_tools(os.environ)):
        _set("")


def join(libraries: str) -> None:
    """Have Kokkos load these, unless its one chain is taken."""
    if not other_tools(os.environ):
        os.environ.setdefault(TOOLS, os.environ.get(OLD_TOOLS, ""))
        _set(libraries)


def _set(libraries: str) -> None:
    for variable in (name for name in (TOOLS, OLD_TOOLS) if name in os.environ):
        ours = filter(is_kprof, os.environ[variable].split(";"))
        if value := ";".join(filter(None, [*ours, libraries])):
            os.environ[variable] = value
        else:
            del os.environ[variable]
