"""Short errors for bodies that cannot be compiled."""

import linecache
import os
import re
from typing import Self

_MAX_REASON_LENGTH = 300
_ANSI_STYLES = re.compile(r"\x1b\[[\d;]*m")
_LOCATION = re.compile(r'^File "(.+?)", line (\d+):', re.M)
_ATOMIC_ADD_ERROR = re.compile(r"TypingError: (atomic_add needs .*)")
_PREAMBLE = re.compile(r"Failed in \w+ (mode )?pipeline|During: |File \"|- Of which|There are \d+")


class CompileError(TypeError):
    """A kernel's body cannot be compiled. `__context__` has the compiler's full error."""

    __module__ = "kprof.spaces"


class Unsupported(Exception):
    """Something in a body that kprof rejects. It reaches the user as a CompileError."""

    location: tuple[str, int] | None = None

    def at(self, file: str, line: int) -> Self:
        """Set the error's source location, unless it has one, and return the error."""
        self.location = self.location or (file, line)
        return self


def compile_error(
    error: Exception, kernel: str, body: str, location: tuple[str, int], files: set[str]
) -> CompileError:
    """Return a short CompileError for `error`, with one reason and one source line.

    `kernel` and `body` are names. `files` hold the body and its helpers: the first line that
    `error` mentions in one of them is shown, or else `location`, which is the body's own.
    """
    text = _ANSI_STYLES.sub("", str(error))
    if isinstance(error, Unsupported):
        reason, location = text, error.location or location
    else:
        locations = [(file, int(line)) for file, line in _LOCATION.findall(text)]
        loc = getattr(error, "loc", None)
        locations.append((getattr(loc, "filename", ""), getattr(loc, "line", 0)))
        # numba shortens a path by making it relative to the working directory.
        by_path = {os.path.abspath(file): file for file in files}
        paths = ((os.path.abspath(file or ""), line) for file, line in locations)
        location = next(((by_path[p], line) for p, line in paths if p in by_path), location)
        reason = _reason(text) or type(error).__name__
    source = linecache.getline(*location).strip()
    return CompileError(
        f"the body {body} of kernel {kernel!r} cannot be compiled: {reason}\n"
        f'  File "{location[0]}", line {location[1]}' + (f"\n    {source}" if source else "")
    )


def _reason(text: str) -> str:
    """Return the first real error among numba's nested messages."""
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not _PREAMBLE.match(line)]
    reason = lines[0] if lines else ""
    if reason.endswith("signature:") and lines[1:]:
        reason = f"numba has no {lines[1].removeprefix('>>> ')}"
    # numba puts the message of kprof's intrinsic deep inside its own.
    if match := _ATOMIC_ADD_ERROR.search(text):
        reason = match[1]
    if len(reason) > _MAX_REASON_LENGTH:
        return f"{reason[:_MAX_REASON_LENGTH]}..."
    return reason


def refuse_short_floats(value: object, lacks: str) -> None:
    """Raise Unsupported if `value` holds 16-bit floats. `lacks` says what lacks them."""
    dtype = getattr(value, "dtype", None)
    name = getattr(getattr(dtype, "type", None), "__name__", "")  # `dtype.name` is slow
    if name in ("float16", "bfloat16"):
        raise Unsupported(
            f"holds {name}, which {lacks}; view it as uint16, with View.reinterpret(np.uint16)"
        )
