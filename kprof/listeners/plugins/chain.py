"""Editing the chain of tool libraries that Kokkos itself loads from KOKKOS_TOOLS_LIBS.

A library must get its events either from Kokkos or from kprof. If both called it, it would count
each of Kokkos's events twice.
"""

import os
from collections.abc import Collection

from kprof.core.kokkos import OLD_TOOLS_VARIABLE, TOOLS_VARIABLE, is_kprof, other_tools


def remove_from_chain(libraries: Collection[str]) -> None:
    """Stop Kokkos from loading libraries that kprof calls, in this process and its children.

    Each item of `libraries` is a chain of paths separated by ";". If Kokkos's chain has any of
    them, all its libraries except kprof's own are removed.
    """
    paths = {path for chain in libraries for path in chain.split(";")}
    file_names = {os.path.basename(path) for path in paths}
    if any(
        os.path.realpath(entry) in paths or entry in file_names for entry in other_tools(os.environ)
    ):
        _replace_chain("")


def add_to_chain(libraries: str) -> None:
    """Make Kokkos load the chain `libraries`, unless the user has already given it other tools."""
    if not other_tools(os.environ):
        os.environ.setdefault(TOOLS_VARIABLE, os.environ.get(OLD_TOOLS_VARIABLE, ""))
        _replace_chain(libraries)


def _replace_chain(libraries: str) -> None:
    """In each of Kokkos's two variables that is set, put `libraries` after kprof's own library."""
    for variable in (TOOLS_VARIABLE, OLD_TOOLS_VARIABLE):
        if variable not in os.environ:
            continue
        entries = [entry for entry in os.environ[variable].split(";") if is_kprof(entry)]
        if libraries:
            entries.append(libraries)
        if entries:
            os.environ[variable] = ";".join(entries)
        else:
            del os.environ[variable]
