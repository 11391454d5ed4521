"""Showing a user's text without letting it act on a terminal."""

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


def _harmless(char: str) -> bool:
    return char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"
