"""Finding the source file of a function that reached a worker by value, through cloudpickle.

Newer versions of cloudpickle, which Dask and joblib use, replace the file name in such a function's
code. Its name and line numbers survive, and the process that sent it has usually saved its source.
So its frames first get a placeholder for a file. Once every process has been read, the placeholder
is replaced by the saved file that defines a function of that name on that line.
"""

import re
from collections.abc import Mapping, Sequence

from kprof.common.files import PICKLED_FILE

_PLACEHOLDER = re.compile(r"<pickled (.*), line (\d{1,10})>")
_DEFINITION = re.compile(r"\s*(?:async\s+)?def\s+(\w+)")
_MAX_DECORATOR_LINES = 50


def file_of(file: str, function: str, first_line: int) -> str:
    """Return `file`, or a placeholder that identifies the function if it has lost its file name."""
    return f"<pickled {function}, line {first_line}>" if file == PICKLED_FILE else file


def is_placeholder(file: str) -> bool:
    return _PLACEHOLDER.fullmatch(file) is not None


def find_file(placeholder: str, sources: Mapping[str, Sequence[str]]) -> str | None:
    """Return the path of the source that has the function behind `placeholder`, or None.

    `sources` has the lines of each file, in the order in which they were saved. If several define
    a named function on that line, the last wins: in a notebook, it is the latest edit of the cell.
    """
    match = _PLACEHOLDER.fullmatch(placeholder)
    if not match:
        return None
    *outer_names, name = match[1].split(".")
    first_line = int(match[2])
    enclosing = next((each for each in reversed(outer_names) if not each.startswith("<")), None)
    paths = [
        path
        for path, lines in sources.items()
        if 0 < first_line <= len(lines)
        and _starts_function(lines, first_line, name)
        and (enclosing is None or _defines(lines[:first_line], enclosing))
    ]
    is_identified = not name.startswith("<") or enclosing is not None or len(paths) == 1
    return paths[-1] if paths and is_identified else None


def _starts_function(lines: Sequence[str], first_line: int, name: str) -> bool:
    """Whether the function `name` can start on a line. A decorated one starts at its decorator."""
    text = lines[first_line - 1]
    if name == "<lambda>":
        return "lambda" in text
    if name.startswith("<"):  # a comprehension or a generator expression
        return any(bracket in text for bracket in "([{")
    length = _MAX_DECORATOR_LINES if text.lstrip().startswith("@") else 1
    definitions = filter(None, map(_DEFINITION.match, lines[first_line - 1 :][:length]))
    return next((definition[1] for definition in definitions), None) == name


def _defines(lines: Sequence[str], name: str) -> bool:
    """Whether `lines` define a function or a class called `name`."""
    return any(f"def {name}" in line or f"class {name}" in line for line in lines)
