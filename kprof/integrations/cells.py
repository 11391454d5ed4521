"""The source for `lines` in IPython and Jupyter, where the program is made of cells.

The sampler saves a source file by reading it from disk, but a cell's text is only in `linecache`.
So this saves each cell whose code could be sampled, in this process or in a worker that gets it by
pickle: the cells that run during the recording, and the earlier ones that may have defined code.
They are saved before they are sampled, so a kernel that is killed still leaves them in the trace.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from kprof.core import sinks
from kprof.core.backend import engine
from kprof.core.options import RecordingOptions
from kprof.integrations.base import BaseSource
from kprof.integrations.lines import unsupported_reason
from kprof.integrations.own_files import running_frames
from kprof.integrations.patches import Patches

# A cell without these words defines no function or generator expression that could run later.
_MAY_DEFINE_CODE = re.compile(r"\b(def|lambda|for)\b")
_NOT_CODE = re.compile(r"^[ \t]*(%%kprof\b|#).*", re.MULTILINE)


def save(name: str) -> None:
    """Save the cell whose file name is `name` in each recording that has lines."""
    if not unsupported_reason() and (text := _text_of(name)):
        engine.save_source(os.fsencode(name), text.encode(errors="replace"))


def running_cell_title() -> str | None:
    """Return the running cell's number and first line of code, or None outside a cell."""
    result = getattr(getattr(_running_shell(), "displayhook", None), "exec_result", None)
    if result is None:
        return None
    code = _NOT_CODE.sub("", getattr(result.info, "raw_cell", None) or "")
    first, *others = [line.strip() for line in code.splitlines() if line.strip()] or [""]
    cell = "a cell" if result.execution_count is None else f"In[{result.execution_count}]"
    return f"{cell}: {first}{' ...' if others else ''}" if first else cell


class CellsSource(BaseSource):
    """Saves the text of cells, once the sampler has started."""

    needs_open_file = True

    def __init__(self) -> None:
        self._users = 0
        self._patches = Patches()

    def wanted(self, options: RecordingOptions) -> bool:
        return options.lines and not unsupported_reason() and _running_shell() is not None

    def start(self, options: RecordingOptions, worker: bool) -> None:
        compiler = _running_shell().compile
        running = {frame.f_code.co_filename for frame in running_frames()}
        for name in list(getattr(compiler, "_filename_map", ())):  # every cell so far
            if name in running or _MAY_DEFINE_CODE.search(_text_of(name)):
                save(name)
        with sinks.lock:
            self._users += 1
            if self._users == 1:
                self._patches.wrap(type(compiler), "cache", _saving_each_cell)

    def stop(self, options: RecordingOptions) -> None:
        with sinks.lock:
            self._users -= 1
            if self._users == 0:
                self._patches.undo()


def _running_shell() -> Any:
    """Return the IPython shell, or None if there is none. This never imports IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def _text_of(name: str) -> str:
    import linecache

    return "".join(linecache.getlines(name))


def _saving_each_cell(cache: Callable[..., str]) -> Callable[..., str]:
    """Wrap the method that gives a new cell its file name and puts its text in `linecache`."""

    @functools.wraps(cache)
    def cache_and_save(*args: Any, **kwargs: Any) -> str:
        name = cache(*args, **kwargs)
        with contextlib.suppress(Exception):  # the cell must run even if IPython has changed
            save(name)
        return name

    return cache_and_save


SOURCE = CellsSource()
