"""Writing to the user's console, from the profiled program, the launcher or a command."""

import _signal  # type: ignore[import-not-found]  # unlike `signal`, it is always loaded
import contextlib
import functools
import io
import os
import sys
from collections.abc import Iterator
from typing import TextIO


def notify(message: str) -> None:
    """Print a notice to stderr, with `kprof:` before it. This never raises.

    It is not a Python warning, since the program's filters could turn that into an exception.
    """
    with contextlib.suppress(Exception):  # stderr may be closed, replaced or None
        write_now(sys.stderr, f"kprof: {message}\n")


@functools.cache
def notify_once(message: str) -> None:
    """Like `notify`, but print each distinct message only once in this process."""
    notify(message)


def write_now(stream: TextIO, text: str) -> None:
    """Write `text` to a stream at once. A failure raises `OSError`, and has no other effect.

    Text that could not be written must not stay in the buffer of the program's stream. Python
    would try it again at exit, fail, and replace the program's exit status with 120.
    """
    if type(stream) is not io.TextIOWrapper or type(stream.buffer) is not io.BufferedWriter:
        with _sigpipe_blocked():
            stream.write(text)
            stream.flush()
        return
    with _sigpipe_blocked():
        stream.write("")  # this starts the stream with a byte order mark, if its encoding has one
        stream.flush()
        byte_order_mark = "".encode(stream.encoding)
        data = text.encode(stream.encoding, "backslashreplace").removeprefix(byte_order_mark)
        while data:
            if not (written := stream.buffer.raw.write(data)):
                raise BlockingIOError("the stream is full")
            data = data[written:]


@contextlib.contextmanager
def _sigpipe_blocked() -> Iterator[None]:
    """Keep a write to a closed pipe from killing a program that does not ignore SIGPIPE."""
    if (
        not hasattr(_signal, "sigtimedwait")
        or _signal.getsignal(_signal.SIGPIPE) == _signal.SIG_IGN
    ):
        yield
        return
    previous_mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGPIPE])
    try:
        yield
    except BrokenPipeError:
        _signal.sigtimedwait([_signal.SIGPIPE], 0)  # take the pending signal
        raise
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, previous_mask)


def print_notice(message: str) -> None:
    """Like `notify`, but escape control characters: the message may quote text from a trace."""
    from kprof.common.text import visible

    notify(visible(message))


def is_terminal(stream: TextIO | None) -> bool:
    """Return whether `stream` is a terminal that understands escape codes."""
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
