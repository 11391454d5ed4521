"""Replacing the temporary file names of a notebook's cells with names such as `In[5]`."""

import linecache
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from kprof.analysis.schema import SummaryData

# ipykernel names a cell's file by its hash. IPython in a terminal uses the second form.
_CELL_FILE = re.compile(r"(?<![\w.-])\d+\.py\b|<ipython-input-\d+-\w+>")
_KEYS_WITH_FILE_NAMES = (
    *("rows", "memory", "samples", "findings"),
    *("lines", "functions", "compiled_loops"),
)


def with_cell_names(summary: SummaryData) -> SummaryData:
    """Return a summary in which this notebook's cells are `In[5]`, and not `2143672264.py`."""
    if not (names := _cell_names()):
        return summary

    def renamed(value: Any) -> Any:
        if isinstance(value, str):
            return _with_names(value, names)
        if isinstance(value, dict):
            return {key: item if key == "source" else renamed(item) for key, item in value.items()}
        return list(map(renamed, value)) if isinstance(value, list) else value

    untyped: Any = summary
    result: SummaryData = untyped | {key: renamed(untyped[key]) for key in _KEYS_WITH_FILE_NAMES}
    return result


def cell_paths(paths: Iterable[str]) -> dict[str, str]:
    """Return what `with_cell_names` makes of those of `paths` that are this notebook's cells."""
    names = _cell_names()
    return {path: new for path in paths if (new := _with_names(path, names)) != path}


def _with_names(text: str, names: dict[str, str]) -> str:
    return _CELL_FILE.sub(lambda match: names.get(match[0], match[0]), text)


def _cell_names() -> dict[str, str]:
    """Return the name of each cell that IPython has run in this process, by its file name."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    format_code_name = getattr(getattr(shell, "compile", None), "format_code_name", None)
    if format_code_name is None:  # IPython is not running, or is too old
        return {}
    names = {}
    for path in list(linecache.cache):
        if label_and_name := format_code_name(path):  # such as ("Cell", "In[5]")
            names[os.path.basename(path)] = label_and_name[1]
    return names
