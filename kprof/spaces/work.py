"""The bytes and flops that a launch declares. They travel in place of its name."""

from typing import Any, NamedTuple, SupportsIndex

from kprof.core.annotations import KERNEL_CATEGORIES, _amount
from kprof.core.backend import engine
from kprof.core.naming import checked_name

Amount = SupportsIndex | float | None


class Work(NamedTuple):
    name: str
    bytes: int  # negative if not declared
    flops: int


def declared(kind: str, name: object, bytes: Amount, flops: Amount) -> Any:
    return Work(
        checked_name(f"parallel_{kind}", name),
        -1 if bytes is None else _amount("bytes", bytes),
        -1 if flops is None else _amount("flops", flops),
    )


def span_of(kind: str, work: str | Work, dev_id: int, site: tuple[str, int]) -> engine.Span:
    name, bytes, flops = work if isinstance(work, Work) else (work, -1, -1)
    return engine.Span(KERNEL_CATEGORIES[kind], name, dev_id, *site, bytes, flops)
