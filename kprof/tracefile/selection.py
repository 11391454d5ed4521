"""The rules of `--only` and `--exclude`, which choose the names that a recording keeps.

`_native/lib/selection.c` has the same rules for the C engine.
"""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile.header import get_typed


def matches(pattern: str, category: int, name: str) -> bool:
    """Return whether a pattern matches the name of a label of this category.

    It is tried as a glob, and as an exact name, so that one like a[i] needs no escaping. A parallel
    loop, which is named "FUNCTION: loop at line N", also matches by its function's name.
    """
    names = [name]
    if category == fmt.LOOP and ": " in name:
        names.append(name.rpartition(": ")[0])
    return any(each == pattern or fnmatchcase(each, pattern) for each in names)


def can_be_excluded(category: int) -> bool:
    """Return whether the patterns apply to labels of this category.

    Compilations are always recorded, since their time is taken out of the spans around them. So are
    memory blocks and samples.
    """
    return category <= fmt.LOOP and category != fmt.COMPILE


class Selection(NamedTuple):
    """The patterns of one recording."""

    only: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def from_header(cls, meta: dict[str, Any]) -> "Selection":
        """Return the patterns in the JSON of a file's header."""
        return cls(*(tuple(get_typed(meta, key, list) or ()) for key in cls._fields))

    @property
    def patterns(self) -> tuple[str, ...]:
        return self.only + self.exclude

    def as_flags(self) -> str:
        """Return the flags that choose these patterns, as they are typed in a shell."""
        import shlex

        flags = [("--only", each) for each in self.only]
        flags += [("--exclude", each) for each in self.exclude]
        return " ".join(map(shlex.join, flags))

    def includes(self, category: int, name: str) -> bool:
        """Return whether a label is recorded."""
        if not can_be_excluded(category):
            return True
        if any(matches(pattern, category, name) for pattern in self.exclude):
            return False
        return not self.only or any(matches(pattern, category, name) for pattern in self.only)


def note_key(category: int, label_id: int) -> str:
    """Return the metadata key under which a process notes a name that it has decided on.

    It notes the first name that each pattern matches, and the first names that it leaves out. That
    is all that the trace knows of those.
    """
    return f"{fmt.SELECTION_KEY_PREFIX}{category}:{label_id}"


def noted_names(metadata: Mapping[str, str]) -> Iterable[tuple[int, str]]:
    """Yield the category and the name of each label that a process has noted."""
    for key, name in metadata.items():
        category = key.removeprefix(fmt.SELECTION_KEY_PREFIX).partition(":")[0]
        if key.startswith(fmt.SELECTION_KEY_PREFIX) and category.isdecimal() and len(category) == 1:
            yield int(category), name
