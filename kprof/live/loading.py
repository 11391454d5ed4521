"""The line that the viewer shows while it loads, which takes seconds on busy cores.

This module must not import NumPy, the analysis or Textual: their import is what takes that time.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import TextIO

from kprof.common import cutting
from kprof.common.text import visible
from kprof.report.phrases import command_text
from kprof.tracefile.read.run import Run

_ERASE_LINE = "\r\x1b[K"
_DEFAULT_WIDTH = 80


def loading_text(run: Run, width: int = _DEFAULT_WIDTH) -> str:
    """Say what the viewer is about to show, in under `width` cells."""
    subject = command_text(run.command) or run.path
    # In ASCII, so that each character takes one cell, and any terminal can show it.
    subject = visible(subject[:width]).encode("ascii", "backslashreplace").decode()
    text = f"kprof: loading the viewer for {subject}"
    return text if len(text) < width else cutting.head(text, max(width - 4, 0)) + "..."


@contextlib.contextmanager
def loading_line(run: Run, terminal: TextIO) -> Iterator[None]:
    """Show `loading_text` on a terminal until the block ends."""
    width = os.get_terminal_size(terminal.fileno()).columns or _DEFAULT_WIDTH
    print(loading_text(run, width), end="", file=terminal, flush=True)
    try:
        yield
    finally:
        print(_ERASE_LINE, end="", file=terminal, flush=True)
