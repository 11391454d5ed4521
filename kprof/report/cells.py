"""Calling a notebook's cells what its reader calls them."""

import linecache
import os
import re
import sys
from typing import Any

from kprof.analysis.schema import SummaryData

_CELL_FILE = re.compile(r"(?<![\w.-])\d+\.py\b")  # ipykernel names a cell's file by its hash
_WITH_PLACES = ("rows", "memory", "samples", "findings")


def with_cell_names(summary: SummaryData) -> SummaryData:
    """Return a summary in which this kernel's cells are `In[5]`, and not `2143672264.py`."""
    if not (names := _cell_names()):
        return summary

    def renamed(value: Any) -> Any:
        if isinstance(value, str):
            return _CELL_FILE.sub(lambda found: names.get(found[0], found[0]), value)
        if isinstance(value, dict):
            return {key: renamed(item) for key, item in value.items()}
        return list(map(renamed, value)) if isinstance(value, list) else value

    whole: Any = summary
    result: SummaryData = whole | {key: renamed(whole[key]) for key in _WITH_PLACES}
    return result


def _cell_names() -> dict[str, str]:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    describe = getattr(getattr(shell, "compile", None), "format_code_name", None)
    if describe is None:  # no IPython is running, or an old one
        return {}
    described = {path: describe(path) for path in list(linecache.cache)}
    return {os.path.basename(path): found[1] for path, found in described.items() if found}
