"""Formatting text for display: escaping what a terminal would act on, and shortening paths."""

import os
import unicodedata
from collections.abc import Sequence

_JOINERS = "\u200c\u200d"  # zero-width joiners, which emoji and several scripts need


def visible(text: str) -> str:
    """Return `text` with its control characters and lone surrogates written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if _is_safe(c) else c.encode("unicode_escape").decode() for c in text)


def quoted(text: str) -> str:
    """Return `text` in double quotes, with backslashes, quotes and control characters escaped."""
    return '"' + visible(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def installed_path(file: str) -> str:
    """Return the part of a path after site-packages or dist-packages, or "" if it has neither."""
    start = max(file.rfind(f"/{kind}-packages/") for kind in ("site", "dist"))
    return file[start + len("/site-packages/") :] if start >= 0 else ""


def short_path(file: str) -> str:
    """Return a short form of a source file's path that still identifies the file."""
    if path := installed_path(file):  # keep the package, since every library has a core.py
        return path
    folder, name = os.path.split(file)
    if name in ("__init__.py", "__main__.py"):
        return os.path.join(os.path.basename(folder), name)
    return name


def location_text(file: str | None, line: int | None) -> str:
    """Return a source location as "file.py:12", without the parts that are unknown."""
    path = short_path(file or "")
    return f"{path}:{line}" if line else path


def join_with_and(items: Sequence[str], comma: bool = False) -> str:
    """Join items as in "a, b and c". With `comma`, which suits clauses, it is "a, b, and c"."""
    last_separator = ", and " if comma else " and "
    return last_separator.join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _is_safe(char: str) -> bool:
    """Whether a character is safe to print. Category Zs is the spaces, such as no-break space."""
    return char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"
