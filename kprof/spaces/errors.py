"""Short errors for bodies that cannot be compiled."""

import linecache
import re
from typing import Self

_STYLES = re.compile(r"\x1b\[[\d;]*m")
_PLACE = re.compile(r'^File "(.+?)", line (\d+):', re.M)
_OWN = re.compile(r"TypingError: (atomic_add needs .*)")
_PREAMBLE = re.compile(r"Failed in \w+ (mode )?pipeline|During: |File \"|- Of which|There are \d+")


class CompileError(TypeError):
    """A kernel's body cannot be compiled. `__context__` has the compiler's own, longer, error."""

    __module__ = "kprof.spaces"


class Unsupported(Exception):
    """Something in a body that kprof itself refuses."""

    place: tuple[str, int] | None = None

    def at(self, file: str, line: int) -> Self:
        self.place = self.place or (file, line)
        return self


def compile_error(
    error: Exception, kernel: str, body: str, place: tuple[str, int], files: set[str]
) -> CompileError:
    """Shorten `error`. `place` is the body's, and `files` are where it and its helpers are."""
    text = _STYLES.sub("", str(error))
    if isinstance(error, Unsupported):
        reason, place = text, error.place or place
    else:
        places = [(file, int(line)) for file, line in _PLACE.findall(text)]
        loc = getattr(error, "loc", None)
        places.append((getattr(loc, "filename", ""), getattr(loc, "line", 0)))
        place = next((each for each in places if each[0] in files), place)
        reason = _reason(text) or type(error).__name__
    source = linecache.getline(*place).strip()
    return CompileError(
        f"the body {body} of kernel {kernel!r} cannot be compiled: {reason}\n"
        f'  File "{place[0]}", line {place[1]}' + (f"\n    {source}" if source else "")
    )


def _reason(text: str) -> str:
    """Pick numba's first complaint out of its nested messages."""
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not _PREAMBLE.match(line)]
    reason = lines[0] if lines else ""
    if reason.endswith("signature:") and lines[1:]:
        reason = f"numba has no {lines[1].removeprefix('>>> ')}"
    if own := _OWN.search(text):  # numba buries what kprof's intrinsic said
        reason = own[1]
    return reason if len(reason) <= 300 else f"{reason[:300]}..."


def refuse_short_floats(value: object, lacks: str) -> None:
    dtype = getattr(value, "dtype", None)
    name = getattr(getattr(dtype, "type", None), "__name__", "")  # `dtype.name` is slow
    if name in ("float16", "bfloat16"):
        raise Unsupported(
            f"holds {name}, which {lacks}; view it as uint16, with View.reinterpret(np.uint16)"
        )
