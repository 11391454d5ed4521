"""Where the built-in listeners print."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

_tool_output: ContextVar[TextIO | None] = ContextVar("kprof tool output", default=None)


@contextlib.contextmanager
def reporting_to(output: TextIO | None) -> Iterator[None]:
    """Make the listeners built in this block report to `output`: nobody can ask a tool later."""
    token = _tool_output.set(output)
    try:
        yield
    finally:
        _tool_output.reset(token)


def chosen_output(file: TextIO | None) -> TextIO | None:
    if file is None:
        return _tool_output.get()
    if not callable(getattr(file, "write", None)):
        raise TypeError(f"file must be an open text file, such as sys.stderr, not {file!r}")
    return file


def write(file: TextIO, text: str) -> None:
    """Write whole lines in one call, so that those of other threads and processes do not mix."""
    encoding = getattr(file, "encoding", None) or "utf-8"
    file.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
    file.flush()
