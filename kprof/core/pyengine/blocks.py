"""The C engine's watch on NumPy's and numba's arrays. Python cannot run inside their allocators,
so here it is empty."""

from collections.abc import Callable
from types import ModuleType
from typing import Any


def watch_blocks(sink: int, watch: bool, /) -> None:
    """Say whether a sink gets those arrays. While any does, so do listeners."""


def watching_blocks() -> bool:
    return False


def emit_native_blocks(count: int, /) -> None:
    """Allocate and free a block as NumPy does, so that the cost can be measured."""


def watch_numpy(extension: ModuleType, watch: bool, /) -> bool:
    """Start or stop listening to NumPy's core extension module. Return whether that worked."""
    return False


def heard_numpy() -> bool:
    """Return whether NumPy has ever reported a block."""
    return False


def watch_nrt(address: int, checking: bool, /) -> int:
    """Return the address of a stand-in for one of numba's two allocators of arrays."""
    return address


def rename_block(address: int, name: str, /) -> None:
    """Name the block that starts at this address, if it was seen."""


def set_place_rules(rules: tuple[tuple[str, str | None, bool | None], ...], /) -> None:
    """Say which lines of Python blocks are named after. `_native/ext/places.c` has the form."""


def set_task_table(
    running_loop: Callable[[], Any], task_of: Callable[[Any], Any], tracks: dict[Any, Any], /
) -> None:
    """Give the steps to the running task's track, as callables that are written in C."""


def set_block_builder(build: Callable[..., Any], /) -> None:
    """`build` takes an event's class, name, address, size, time, pid and track."""
