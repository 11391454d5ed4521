"""The source files that a trace holds, as text."""

import contextlib
import importlib.util
import re

from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import Run

MAX_LINE_LENGTH = 1000  # characters of a line's text that the summary keeps


def source_lines(data: bytes | bytearray) -> list[str]:
    """Return the lines of a Python source file, without their ends. The first is line 1.

    Lines are counted as Python counts them, so a form feed does not start one.
    """
    lines = re.split(r"\r\n|\r|\n", _decode(bytes(data)))
    return lines if lines[-1] else lines[:-1]


def _decode(data: bytes) -> str:
    # The source of compiled code is saved as UTF-8, whatever encoding it declares.
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode("utf-8-sig")
    with contextlib.suppress(SyntaxError, ValueError, LookupError):
        if _declares_simple_encoding(data):
            return importlib.util.decode_source(data)
    return data.decode("utf-8-sig", "replace")


def _declares_simple_encoding(data: bytes) -> bool:
    """Rule out Python's codecs for host names, which take quadratic time on a hostile file."""
    first_lines = b"\n".join(data.split(b"\n", 2)[:2])
    return not re.search(rb"(?i)punycode|idna", first_lines)


def saved_sources(run: Run) -> dict[str, list[str]]:
    """Read a run's files, and return the lines of each source file in them, by its path.

    If processes saved different texts for a path, that of the first one to start is used.
    """
    sources: dict[str, list[str]] = {}
    for process in sorted(run.processes, key=lambda process: process.start_ns):
        reader = Reader(process, samples_apart=True, from_totals=True)
        for _ in reader.batches():
            pass
        for path, data in reader.attachments.sources.items():
            if path not in sources:
                sources[path] = source_lines(data)
    return sources
