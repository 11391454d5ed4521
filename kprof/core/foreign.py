"""Waits and copies that other code makes, named so that they show as fences and deep copies."""

from contextlib import AbstractContextManager
from typing import SupportsIndex

from kprof.common.devices import SERIAL
from kprof.core.annotations import Annotation, _amount, caller_site
from kprof.core.naming import checked_name
from kprof.tracefile import layout as fmt


def waiting(name: str) -> Annotation:
    """Time a wait of your own as a fence: `with waiting("next batch"):`, or as a decorator.

    It waits for nothing itself.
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

    `dst` and `src` are labels. It copies nothing itself.
    """
    from kprof.core import detailed_events  # loads attrs, which `import kprof` must not
    from kprof.events import AllocDescriptor

    for name in (dst, src, dst_space, src_space):
        if not isinstance(name, str):
            raise TypeError(
                f"kprof.copying needs a str for each label and space, not a {type(name).__name__}. "
                "To have kprof copy an array, use kprof.deep_copy"
            )
    size = _amount("bytes", bytes)
    to, source = AllocDescriptor(dst_space, dst, 0, size), AllocDescriptor(src_space, src, 0, size)
    return _Copy(detailed_events.copying(f"{src} -> {dst}", to, source, SERIAL, *caller_site()))


class _Copy:
    """Keeps the engine's handle from the user."""

    def __init__(self, span: AbstractContextManager[object]) -> None:
        self._span = span

    def __enter__(self) -> None:
        self._span.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._span.__exit__(None, None, None)
