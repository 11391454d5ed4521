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
# As in "omitted(default=1e-06)", "Literal[str](upper)" and "list(int64)<iv=[1, 2]>".
_CONSTANT_IN_TYPE = re.compile(
    r"(?P<call>(?i:omitted)\(default=|Literal\w*(?:\[\w+\])?\()(?:[^()]|\([^()]*\)?)*\)?"
    r"|<iv=(?!None>)[^>]*>?"
)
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
    return _CONSTANT_IN_TYPE.sub(lambda match: f"{match['call']}…)" if match["call"] else "", text)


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
        if os.path.basename(word).startswith("python"):
            is_pythons_option = True
        elif is_pythons_option and (flags := re.match(r"-[bBdEiIOPqsSuv]*c", word)):
            rest = command[index + (2 if word == flags[0] else 1) :]
            return [*command[:index], flags[0], "…", *rest]
        elif word == "-m" or not (word.startswith("-") or command[index - 1] in ("-W", "-X")):
            is_pythons_option = False
    return command
