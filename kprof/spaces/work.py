"""The bytes and flops that a launch declares.

They are packed with the kernel's name, and passed in place of it, so that a launch that declares
nothing has no extra cost.
"""

from typing import Any, NamedTuple, SupportsIndex

from kprof.core.annotations import KERNEL_CATEGORIES, checked_amount
from kprof.core.backend import engine
from kprof.core.naming import checked_name

Amount = SupportsIndex | float | None


class DeclaredWork(NamedTuple):
    """A kernel's name, with the bytes and flops of one launch."""

    name: str
    bytes: int  # negative if not declared
    flops: int


def declare_work(kind: str, name: object, bytes: Amount, flops: Amount) -> Any:
    """Check the name and amounts given to `parallel_<kind>`, and return them as a DeclaredWork."""
    return DeclaredWork(
        checked_name(f"parallel_{kind}", name),
        -1 if bytes is None else checked_amount("bytes", bytes),
        -1 if flops is None else checked_amount("flops", flops),
    )


def span_of(kind: str, work: str | DeclaredWork, dev_id: int, site: tuple[str, int]) -> engine.Span:
    """Return the span for a launch. `site` is the body's file and line."""
    name, bytes, flops = work if isinstance(work, DeclaredWork) else (work, -1, -1)
    return engine.Span(KERNEL_CATEGORIES[kind], name, dev_id, *site, bytes, flops)
