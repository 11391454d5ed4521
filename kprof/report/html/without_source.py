"""Removing the program's source from a summary, for a page that was written without `--source`.

The names of files, functions and arguments stay. Source reaches a summary in five ways: the text of
a line, a finding's suggested code, a quotation in a finding's message, a constant that numba spells
out in a type, and the argument of `python -c`.
"""

import os
import re
from typing import Any

from kprof.analysis.schema import Finding, SummaryData

HOW_TO_ADD_CODE = "A report written with --source has the suggested code."
# As in "omitted(default=1e-06)" and "Literal[str](upper)".
_CONSTANT_START = re.compile(r"(?i:omitted)\(default=|Literal\w*(?:\[\w+\])?\(")
# A parenthesis, or the dots where a message has cut a long type short.
_PARENTHESIS_OR_CUT = re.compile(r"[()]|\.\.\.(?=, not |, and |[;.] | \(\d)")
_AFTER_A_TYPE = re.compile(r"$|[,;.)\]>]| x \d| \(\d")
_INITIAL_VALUE = re.compile(r"(?s)<iv=(?!None>).*?(?:[\]}]>|\.\.\.(?=[,;.] )|$)")  # <iv=[1, 2]>
_PYTHON = r"(?:i?python|pypy)"
_CODE_OPTION = r"-[bBdEiIOPqsSuv]*c"
# One argument that is a whole command line, as `sh -c` and `ssh` take.
_NESTED_COMMAND = re.compile(rf"(?s){_PYTHON}\S*\s(?:.*?\s)?{_CODE_OPTION}")
_KEYS_WITH_TYPES = ("types", "before", "after")


def without_source(summary: SummaryData) -> SummaryData:
    """Return a summary that has none of the program's text."""
    rows = [
        row | {"signatures": _without_constants_in(row["signatures"])} if row["signatures"] else row
        for row in summary["rows"]
    ]
    result: SummaryData = summary | {
        "meta": summary["meta"] | {"command": _without_code(summary["meta"]["command"])},
        "rows": rows,
        "lines": [line | {"source": None} for line in summary["lines"]],
        "findings": list(map(_finding_without_source, summary["findings"])),
        "compilations": _without_constants_in(summary["compilations"]),
    }
    return result


def _finding_without_source(finding: Finding) -> Finding:
    message = _without_constants(finding["data"].get("message_without_source", finding["message"]))
    if finding["suggestion"]:
        message += f" {HOW_TO_ADD_CODE}"
    return finding | {"message": message, "suggestion": None, "data": {}}


def _without_constants(text: str) -> str:
    """Return a type, or a message that names types, with "…" in place of each constant."""
    kept, rest = "", _INITIAL_VALUE.sub("", text)
    while start := _CONSTANT_START.search(rest):
        kept += f"{rest[: start.end()]}…)"
        rest = _after_constant(rest[start.end() :])
    return kept + rest


def _after_constant(text: str) -> str:
    """Return what follows the constant that `text` starts with, or "" if its end is not clear.

    numba does not quote a string, so the constant can have parentheses, which need not match.
    """
    depth = 1
    for match in _PARENTHESIS_OR_CUT.finditer(text):
        depth = 0 if match[0] == "..." else depth + (1 if match[0] == "(" else -1)
        if depth <= 0 and _AFTER_A_TYPE.match(text, match.end()):
            return text[match.end() :]
    return ""


def _without_constants_in(value: Any, key: str = "") -> Any:
    """Return a copy of some signatures or compilations, without the constants in their types."""
    if isinstance(value, list):
        return list(map(_without_constants_in, value))
    if isinstance(value, dict):
        return {key: _without_constants_in(item, key) for key, item in value.items()}
    return _without_constants(value) if value and key in _KEYS_WITH_TYPES else value


def _without_code(command: list[str]) -> list[str]:
    """Return a command line with "…" in place of the program that it gives to Python's `-c`."""
    is_pythons_option = False  # and not an option of a script or a module
    for index, word in enumerate(command):
        if is_pythons_option and (flags := re.match(_CODE_OPTION, word)):
            rest = command[index + (2 if word == flags[0] else 1) :]
            return [*command[:index], flags[0], "…", *rest]
        if nested := _NESTED_COMMAND.search(word):
            return [*command[:index], f"{word[: nested.end()]} …", *command[index + 1 :]]
        if re.match(_PYTHON, os.path.basename(word)):
            is_pythons_option = True
        elif word == "-m" or not (word.startswith("-") or command[index - 1] in ("-W", "-X")):
            is_pythons_option = False
    return command
