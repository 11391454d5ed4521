"""The frames of a sampled stack, and which library and library function they belong to."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

# In order: an installed package, kprof run from a checkout, and the standard library.
_LIBRARY_PATTERNS = (
    r".*/(?:site|dist)-packages/([^/.]+)",
    r".*/(kprof)/",
    r".*/python3[^/]*/([^/.]+)",
    r"<frozen ([^.>]+)",
)
# Plain names for the private functions through which a library is called: by package, a pattern
# for the whole qualified name, and the name to show, which may refer to its groups.
_PLAIN_NAMES = {
    "pandas": (
        (r"_\w+Indexer\.__getitem__", "reading .loc or .iloc"),
        (r"_\w+Indexer\.__setitem__", "writing .loc or .iloc"),
        (r"(?:DataFrame|Series)\.__getitem__|NDFrame\.__getattr__", "indexing"),
        (r"OpsMixin\.__(?:eq|ne|[lg][te])__", "comparison"),
        (
            r"OpsMixin\.__\w+__|NDFrame\.__(?:neg|abs|invert|i(?:add|sub|mul|truediv))__",
            "arithmetic",
        ),
        (r"(?:NDFrame|IndexOpsMixin)\.([a-z]\w*)", r"\1"),
    ),
    "torch": ((r"Module\._wrapped_call_impl", "Module.__call__"),),
}


class Frame(NamedTuple):
    """One call in a sampled stack: of a Python, compiled or native function."""

    function: str  # its qualified name
    file: str  # "" for a native function, and for some compiled code without line tables
    first_line: int  # of the function; 0 if unknown
    line: int  # the line that was running; 0 if unknown
    compiled: bool  # numba compiled it
    own: bool  # it is in one of the program's own files
    library: str  # such as "sklearn" or "OpenBLAS"; "" for the program's own code, or if unknown
    lacks_line_tables: bool = False  # it is compiled, and its lines are unknown

    @property
    def is_program(self) -> bool:
        """Whether its lines are reported: it is the program's own code, or compiled code."""
        return self.own or self.compiled


def placeholder(name: str) -> Frame:
    """Return a frame that stands for something other than a call, such as "(importing)"."""
    return Frame(name, "", 0, 0, False, False, "")


@functools.lru_cache(maxsize=1 << 12)
def library_of(path: str) -> str:
    """Return the package or standard module that a library's Python file is in, or else ""."""
    matches = (re.match(pattern, path) for pattern in _LIBRARY_PATTERNS)
    return next((match[1] for match in matches if match), "")


def entry_point(calls: Sequence[Frame]) -> Frame:
    """Return the function that the program asked for, given library frames, outermost first.

    That is the first one that is not a decorator's wrapper. A wrapper is a local function,
    generated code, or one of kprof's.
    """
    for frame in calls:
        if "<locals>" not in frame.function and frame.library not in ("", "kprof"):
            return frame
    return calls[0]


@functools.lru_cache(maxsize=1 << 12)
def plain_name(function: str, library: str) -> str:
    """Return what to call the work of a library's function, beside the line that called it."""
    for pattern, name in _PLAIN_NAMES.get(library, ()):
        if match := re.fullmatch(pattern, function):
            return match.expand(name)
    return function
