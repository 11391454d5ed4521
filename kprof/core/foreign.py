"""`waiting` and `copying`: timing the program's own waits and copies, as fences and deep copies."""

from contextlib import AbstractContextManager
from typing import SupportsIndex

from kprof.common.devices import SERIAL
from kprof.core.annotations import Annotation, caller_location, checked_amount
from kprof.core.naming import checked_name
from kprof.tracefile import layout as fmt


def waiting(name: str) -> Annotation:
    """Time a wait of your own as a fence: `with waiting("next batch"):`, or as a decorator.

    It only records the time: the code inside it does the waiting.
    """
    return Annotation(fmt.FENCE, checked_name("waiting", name), SERIAL)


def copying(
    dst: str,
    src: str,
    bytes: SupportsIndex,
    *,
    dst_space: str = "Host",
    src_space: str = "Host",
) -> AbstractContextManager[None]:
    """Time a copy of your own as a deep copy: `with copying("buffer", "file", size):`.

    `dst` and `src` name the destination and the source in the report. It only records the time:
    the code inside it does the copying.
    """
    from kprof.core import detailed_events  # imports attrs, which `import kprof` must not load
    from kprof.events import AllocDescriptor

    for name in (dst, src, dst_space, src_space):
        if not isinstance(name, str):
            raise TypeError(
                f"kprof.copying needs a str for each label and space, not a {type(name).__name__}. "
                "To have kprof copy an array, use kprof.deep_copy"
            )
    size = checked_amount("bytes", bytes)
    destination = AllocDescriptor(dst_space, dst, 0, size)
    source = AllocDescriptor(src_space, src, 0, size)
    span = detailed_events.copying(
        f"{src} -> {dst}", destination, source, SERIAL, *caller_location()
    )
    return _Copy(span)


class _Copy:
    """Wraps a copy's span, so that `with ... as x` gives None and not an internal object."""

    def __init__(self, span: AbstractContextManager[object]) -> None:
        self._span = span

    def __enter__(self) -> None:
        self._span.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._span.__exit__(None, None, None)
