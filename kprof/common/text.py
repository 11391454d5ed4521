"""Showing a user's text without letting it act on a terminal."""

import os
import unicodedata

_JOINERS = "\u200c\u200d"  # needed by emoji and by several scripts


def visible(text: str) -> str:
    """Return `text` with control characters and lone surrogates spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(c if _harmless(c) else c.encode("unicode_escape").decode() for c in text)


def quoted(text: str) -> str:
    """Return `text` in double quotes, in a form that cannot be mistaken for another text."""
    return '"' + visible(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def installed_path(file: str) -> str:
    """Return a file's path from its site-packages on, or "" if it is in none."""
    start = max(file.rfind(f"/{kind}-packages/") for kind in ("site", "dist"))
    return file[start + len("/site-packages/") :] if start >= 0 else ""


def short_path(file: str) -> str:
    """Return as little of a source file's path as tells it from others."""
    if path := installed_path(file):  # every library has a core.py
        return path
    folder, name = os.path.split(file)
    if name in ("__init__.py", "__main__.py"):
        return os.path.join(os.path.basename(folder), name)
    return name


def _harmless(char: str) -> bool:
    return char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"
