"""Saves the source files of compiled functions in the trace, and tells which files are numba's."""

import linecache
import os

import numba

from kprof.common.files import PACKAGE_DIRECTORY
from kprof.core.backend import engine

_NUMBA_FOLDER = os.path.dirname(numba.__file__) + os.sep
_KPROF_FOLDER = PACKAGE_DIRECTORY + os.sep
_DEMO_FOLDER = _KPROF_FOLDER + "workloads" + os.sep  # the demos are programs like any other

# The text of each file as it was when its code was last compiled, which later edits do not change.
_texts: dict[str, bytes] = {}


def is_internal_file(path: str) -> bool:
    """Whether a file is part of numba or kprof, or is source that kprof generated."""
    internal_prefixes = (_NUMBA_FOLDER, _KPROF_FOLDER, "<kprof ")
    return path.startswith(internal_prefixes) and not path.startswith(_DEMO_FOLDER)


def save(path: str) -> None:
    """Save a file in the running recordings, unless it is internal or they have this text."""
    if not is_internal_file(path) and (text := _read(path)) and _texts.get(path) != text:
        _texts[path] = text
        engine.save_source(os.fsencode(path), text)


def save_all() -> None:
    """Save each file that `save` has seen, for a new recording."""
    for path, text in list(_texts.items()):
        engine.save_source(os.fsencode(path), text)


def _read(path: str) -> bytes:
    """Return a file's text as UTF-8, or b"" if there is none. linecache has a notebook's cells."""
    return "".join(linecache.getlines(path)).encode(errors="replace")
