"""Short C++ names for display, each different from every other, and the way back from them."""

import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import zip_longest
from typing import Any, TypeVar

from kprof.analysis.names import cpp
from kprof.analysis.schema import KERNEL_KINDS

D = TypeVar("D")

SHORT_ENOUGH = 32  # characters
_LONGEST_END = 26  # of a short name, so that no page has to cut one
_MOST_HINTS = 3
_WORD = re.compile(r"\w+[*&]*")
_SHOWN = re.compile(r"(?P<base>.*?)(?: \[(?P<hints>[^][]*)\])?(?P<mark> #[0-9a-f]{4})?", re.S)
_NAMING = ("name", "region", "within")
_WITHOUT_NAMES = ("meta", "marks", "data", "functions", "old", "new")


def mark(text: str) -> str:
    """Return what tells a text from one that would otherwise look the same."""
    return f" #{zlib.crc32(text.encode(errors='surrogatepass')) & 0xFFFF:04x}"


def short_names(
    names: Iterable[str], python: Collection[str] = (), native: Collection[str] = ()
) -> dict[str, str]:
    """Return {whole: short}, for those that change. `python` and `native` are of known origin."""
    names = set(names)
    groups: dict[str, dict[str, str]] = {}
    for name in names:
        found = None if name in python else cpp.read(name, name in native)
        if found and (len(name) > SHORT_ENOUGH or found.spelled != name):
            groups.setdefault(found.short, {})[name] = found.spelled
    short = {
        name: _bounded(base + f" [{', '.join(hints)}]" * bool(hints))
        for base, group in groups.items()
        for name, hints in _hints(group).items()
    }
    short |= {name: short[name] + mark(name) for name in _clashing(short, names)}
    while clashing := _clashing(short, names):  # whole names always differ
        for name in clashing:
            del short[name]
    return short


def _bounded(text: str) -> str:
    is_long = len(text) > 2 * _LONGEST_END + 3
    return f"{text[:_LONGEST_END]}...{text[-_LONGEST_END:]}" if is_long else text


def _hints(spellings: Mapping[str, str]) -> dict[str, list[str]]:
    if len(spellings) == 1:
        return {name: [] for name in spellings}
    words = {name: _WORD.findall(spelled) for name, spelled in spellings.items()}
    return _differences(words, _MOST_HINTS)


def _differences(group: Mapping[str, list[str]], most: int) -> dict[str, list[str]]:
    """Return, for each name, the first words in which it differs from the others."""
    columns = zip_longest(*group.values(), fillvalue="")
    column = next((words for words in columns if len(set(words)) > 1), None) if most else None
    if column is None:
        return {name: [] for name in group}
    parts: dict[str, dict[str, list[str]]] = {}
    for (name, words), word in zip(group.items(), column, strict=True):
        parts.setdefault(word, {})[name] = words
    return {
        name: [word] * bool(word) + rest
        for word, part in parts.items()
        for name, rest in _differences(part, most - 1).items()
    }


def _clashing(short: Mapping[str, str], names: Collection[str]) -> list[str]:
    counts = Counter(short.get(name, name) for name in names)
    return [name for name, shown in short.items() if counts[shown] > 1]


def names_for(rows: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Shorten the names of a report's rows. Only Python's have a file."""
    rows = list(rows)
    return short_names(
        (row["name"] for row in rows),
        {row["name"] for row in rows if row.get("file")},
        {row["name"] for row in rows if row["kind"] in KERNEL_KINDS and not row.get("file", True)},
    )


def renamed(data: D, short: Mapping[str, str]) -> D:
    """Return a summary or a comparison with these names, in its findings too."""
    if not short:
        return data

    def quoted(found: re.Match[str]) -> str:
        return f'"{short.get(found[1], found[1])}"'

    whole: list[Any] = [data]
    pending: list[tuple[Any, Any]] = [(whole, 0)]
    while pending:  # a tree can be deeper than Python's stack
        owner, key = pending.pop()
        if isinstance(value := owner[key], str):
            if key == "message":
                owner[key] = re.sub(r'"([^"]*)"', quoted, value)
            elif key in _NAMING:
                owner[key] = short.get(value, value)
        elif isinstance(value, dict):
            owner[key] = value = dict(value)
            inner = (k for k, v in value.items() if isinstance(v, str | dict | list))
            pending += [(value, k) for k in inner if k not in _WITHOUT_NAMES]
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            owner[key] = value = list(value)
            pending += [(value, index) for index in range(len(value))]
    result: D = whole[0]
    return result


def shortened(data: D, *tables: str) -> D:
    """Return a report's data for display. `tables` are its keys that hold rows."""
    whole: Any = data
    return renamed(data, names_for(row for key in tables or ("rows",) for row in whole[key]))


def meant(shown: str, names: Collection[str]) -> list[str]:
    """Return the names that some report could have shown like this, even cut to fit a column.

    Which hints a name needs depends on the others in its report, so any true ones will do.
    """
    if shown in names:
        return [shown]
    short = short_names(names, native=names)
    if same := [name for name in names if short.get(name) == shown]:
        return same
    return sorted(name for name in names if may_mean(shown, name, short.get(name)))


def may_mean(shown: str, name: str, short: str | None = None) -> bool:
    """Whether `shown` could stand for `name`. `short` is its short form, if that is known."""
    parts, found = _SHOWN.fullmatch(shown), cpp.read(name, True)
    assert parts is not None  # every part of the pattern is optional
    text, tail = short or (found.short if found else name), parts["mark"] or ""
    if tail and tail not in (mark(name), mark(text)):
        return False
    if cut := re.fullmatch(r"(.*?)(?:…|\.\.\.)(.+)", shown.removesuffix(tail), re.S):
        forms = (text, text.removesuffix(tail), re.sub(r"^(\w+\.)+", "", text), name)
        return any(form.startswith(cut[1]) and form.endswith(cut[2]) for form in forms)
    if found is None or found.short != parts["base"]:
        return False
    words = iter(_WORD.findall(found.spelled))
    return all(hint in words for hint in (parts["hints"] or "").split(", ") if hint)
