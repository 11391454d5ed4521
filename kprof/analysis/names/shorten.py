"""Shortening C++ names for display while keeping them distinct, and resolving a short name.

A displayed name has up to three parts, as in "Axpy [double*] #1f3c": the base name; hints, which
are the words that tell it from other names with that base; and a hash, if it is still ambiguous.
"""

import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import zip_longest
from typing import Any, TypeVar

from kprof.analysis.names import cpp
from kprof.analysis.schema import KERNEL_KINDS
from kprof.common import cutting

_Data = TypeVar("_Data")

_SHORT_ENOUGH = 32  # a readable name of up to this many characters is left as it is
#: What a dotted name loses first when it is truncated. The dot in "v1.5" does not end a module.
MODULE_PATH = re.compile(r"^(\w+\.(?![0-9]))+")
_KEPT_AT_EACH_END = 26  # of a short name that is still too long, so that no page must truncate it
_MAX_HINTS = 3
_WORD = re.compile(r"\w+[*&]*")
_DISPLAYED = re.compile(r"(?P<base>.*?)(?: \[(?P<hints>[^][]*)\])?(?P<mark> #[0-9a-f]{4})?", re.S)
# Keys of a summary or a comparison: those that hold a span's name, and those with none below them.
_NAME_KEYS = ("name", "region", "within")
_KEYS_WITHOUT_NAMES = ("meta", "marks", "data", "old", "new")


def hash_suffix(text: str) -> str:
    """Return a hash suffix such as " #1f3c", to tell apart texts that are displayed alike."""
    return f" #{zlib.crc32(text.encode(errors='surrogatepass')) & 0xFFFF:04x}"


def short_names(
    names: Iterable[str], python: Collection[str] = (), native: Collection[str] = ()
) -> dict[str, str]:
    """Return {full name: short name}, for the names that change. No two are displayed alike.

    Names in `python` are known to come from Python, and never change. Names in `native` are known
    to come from native code; see `cpp.parse`.
    """
    names = set(names)
    by_base: dict[str, dict[str, str]] = {}
    for name in names:
        parsed = None if name in python else cpp.parse(name, name in native)
        if parsed and (len(name) > _SHORT_ENOUGH or parsed.demangled != name):
            by_base.setdefault(parsed.short, {})[name] = parsed.demangled
    short = {
        name: _truncated(f"{base} [{', '.join(hints)}]" if hints else base)
        for base, group in by_base.items()
        for name, hints in _hints(group).items()
    }
    short |= {name: short[name] + hash_suffix(name) for name in _clashing(short, names)}
    # If even the hashes clash, fall back to the full names, which always differ.
    while clashing := _clashing(short, names):
        for name in clashing:
            del short[name]
    return short


def _truncated(text: str) -> str:
    if len(text) <= 2 * _KEPT_AT_EACH_END + 3:
        return text
    return f"{cutting.head(text, _KEPT_AT_EACH_END)}...{cutting.tail(text, _KEPT_AT_EACH_END)}"


def _hints(group: Mapping[str, str]) -> dict[str, list[str]]:
    """Given {name: demangled name} for names with one base, return the hints for each."""
    if len(group) == 1:
        return {name: [] for name in group}
    words = {name: _WORD.findall(demangled) for name, demangled in group.items()}
    return _differences(words, _MAX_HINTS)


def _differences(group: Mapping[str, list[str]], limit: int) -> dict[str, list[str]]:
    """Return, for each name, up to `limit` of the first words that tell it from the others.

    `group` has each name's words. It is split at the first position where they differ, and each
    subgroup is then split in the same way.
    """
    columns = zip_longest(*group.values(), fillvalue="")
    column = next((words for words in columns if len(set(words)) > 1), None) if limit else None
    if column is None:
        return {name: [] for name in group}
    by_word: dict[str, dict[str, list[str]]] = {}
    for (name, words), word in zip(group.items(), column, strict=True):
        by_word.setdefault(word, {})[name] = words
    return {
        name: [word, *rest] if word else rest
        for word, subgroup in by_word.items()
        for name, rest in _differences(subgroup, limit - 1).items()
    }


def _clashing(short: Mapping[str, str], names: Collection[str]) -> list[str]:
    """Return the shortened names that would be displayed the same as another name."""
    counts = Counter(short.get(name, name) for name in names)
    return [name for name, shown in short.items() if counts[shown] > 1]


def short_names_for_rows(rows: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Return `short_names` for a report's rows. Only a row that comes from Python has a file."""
    rows = list(rows)
    return short_names(
        (row["name"] for row in rows),
        {row["name"] for row in rows if row.get("file")},
        {row["name"] for row in rows if row["kind"] in KERNEL_KINDS and not row.get("file", True)},
    )


def with_names_replaced(data: _Data, short: Mapping[str, str]) -> _Data:
    """Return a copy of a summary or comparison that uses the `short` names, in its findings too."""
    if not short:
        return data

    def quoted(match: re.Match[str]) -> str:
        return f'"{short.get(match[1], match[1])}"'

    root: list[Any] = [data]
    pending: list[tuple[Any, Any]] = [(root, 0)]
    while pending:  # not recursive, because a call tree can be deeper than Python's stack
        container, key = pending.pop()
        if isinstance(value := container[key], str):
            if key == "message":
                container[key] = re.sub(r'"([^"]*)"', quoted, value)
            elif key in _NAME_KEYS:
                container[key] = short.get(value, value)
        elif key == "functions":  # their own names are not spans', but those of their rows are
            container[key] = value = [dict(function) for function in value]
            pending += [(function, "rows") for function in value if "rows" in function]
        elif isinstance(value, dict):
            container[key] = value = dict(value)
            inner = (child for child, item in value.items() if isinstance(item, str | dict | list))
            pending += [(value, child) for child in inner if child not in _KEYS_WITHOUT_NAMES]
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            container[key] = value = list(value)
            pending += [(value, index) for index in range(len(value))]
    result: _Data = root[0]
    return result


def shortened(data: _Data, *tables: str) -> _Data:
    """Return a report's data with short names. `tables` are the keys that hold its rows."""
    report: Any = data
    return with_names_replaced(
        data, short_names_for_rows(row for key in tables or ("rows",) for row in report[key])
    )


def resolve_name(shown: str, names: Collection[str]) -> list[str]:
    """Return the full names that a report could have displayed as `shown`, even if truncated.

    The hints that a name gets depend on the other names in its report, so accept any hints that
    occur in the name.
    """
    if shown in names:
        return [shown]
    short = short_names(names, native=names)
    if exact := [name for name in names if short.get(name) == shown]:
        return exact
    return sorted(name for name in names if could_be_shown_as(shown, name, short.get(name)))


def could_be_shown_as(shown: str, name: str, short: str | None = None) -> bool:
    """Whether `name` could be displayed as `shown`. `short` is its short form, if that is known."""
    parts = _DISPLAYED.fullmatch(shown)
    assert parts is not None  # every part of the pattern is optional
    parsed = cpp.parse(name, True)
    if not short:
        short = parsed.short if parsed else name
    suffix = parts["mark"] or ""
    if suffix and suffix not in (hash_suffix(name), hash_suffix(short)):
        return False
    # One of the two ends can be empty, if a long number was left out there.
    truncated = re.fullmatch(r"(.*?)(?:…|\.\.\.)(.*)", shown.removesuffix(suffix), re.S)
    if truncated and (suffix or any(truncated.groups())):
        start, end = truncated.groups()
        without_module = MODULE_PATH.sub("", short)
        forms = (short, short.removesuffix(suffix), without_module, name)
        return any(form.startswith(start) and form.endswith(end) for form in forms)
    if parsed is None or parsed.short != parts["base"]:
        return False
    # Searching an iterator consumes it, so the hints must occur in this order.
    words = iter(_WORD.findall(parsed.demangled))
    return all(hint in words for hint in (parts["hints"] or "").split(", ") if hint)
