"""Where a text may be cut: never inside a number, since a part of one reads as another number.

A number includes its sign, its unit, and the colon of a line number. `NUMBER` in
kprof/report/html/assets/format.js is the same pattern.
"""

import re

NUMBER = re.compile(
    r"0x[0-9a-f]+"
    r"|[-+<~:]?[0-9]+(?:,[0-9]{3}|[.:][0-9]+)*(?:e[-+]?[0-9]+)?"
    r"(?:%| (?:[num]?s|min|h|[kMGTP]?B(?:/s)?|GFLOP/s|[kMGTP])\b)?"
)
_MAX_NUMBER_LENGTH = 60  # how far from a cut a number is looked for


def cut_before_number(text: str, index: int) -> int:
    """Return `index`, or if that is inside a number, the index of the number's start."""
    return _number_around(text, index)[0]


def cut_after_number(text: str, index: int) -> int:
    """Return `index`, or if that is inside a number, the index of the number's end."""
    return _number_around(text, index)[1]


def head(text: str, length: int) -> str:
    """Return at most the first `length` characters, without a part of a number."""
    return text[: cut_before_number(text, length)]


def tail(text: str, length: int) -> str:
    """Return at most the last `length` characters, without a part of a number."""
    return text[cut_after_number(text, max(len(text) - length, 0)) :]


def _number_around(text: str, index: int) -> tuple[int, int]:
    for number in NUMBER.finditer(text, index - _MAX_NUMBER_LENGTH, index + _MAX_NUMBER_LENGTH):
        if number.start() < index < number.end():
            return number.span()
    return index, index
