"""Device allocations, each for as long as the object that owns its pointer lives."""

import bisect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from kprof.core import detailed_events
from kprof.events import AllocDescriptor
from kprof.integrations.cuda import adapter, driver, state


class _Live(NamedTuple):
    block: AllocDescriptor
    token: int
    device: int


_live: dict[int, _Live] = {}  # by address
_starts: list[int] = []  # sorted; a finalizer may come at any time, so it leaves its address here


def allocating(space: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stand in for one of a context's methods that return memory."""
    memory = call(*args, **kwargs)
    if state.reporting():
        try:
            owner, address, size = adapter.memory_facts(memory)
            follow(owner, space, address, size)
        except (AttributeError, TypeError, ReferenceError) as error:  # an unusual plugin's memory
            state.notify_once("memory", f"cannot follow some device allocations: {error!r}")
    return memory


def follow(owner: object, space: str, address: int, size: int) -> None:
    """Report a new block, and its end when `owner` goes."""
    global _starts
    weakref.ref(owner)  # if this fails, nothing is reported
    argument = state.thread.argument
    name = argument.label if argument else state.call_site()[2]
    if argument:
        argument.placed = True
    if stale := _live.get(address):  # freed by hand, and its owner lives on
        _release(stale)
    block = AllocDescriptor(space, name, address, size)
    live = _live[address] = _Live(block, detailed_events.allocated(block), driver.current_device())
    weakref.finalize(owner, _release, live).atexit = False
    if len(_starts) > 2 * len(_live) + 64:
        _starts = sorted(_live.copy())
    else:
        bisect.insort(_starts, address)


def describe(address: int, size: int, space: str) -> AllocDescriptor:
    """Describe one side of a copy. `space` serves for memory that we did not see allocated."""
    starts = _starts
    for index in range(bisect.bisect_right(starts, address) - 1, -1, -1):
        if live := _live.get(starts[index]):
            if address < live.block.ptr + live.block.size:
                return AllocDescriptor(live.block.space, live.block.name, address, size)
            break
    return AllocDescriptor(space, "", address, size)


def release_device(device: int) -> None:
    for live in list(_live.copy().values()):
        if live.device == device:
            _release(live)


def _release(live: _Live) -> None:
    if _live.get(live.block.ptr) is live:
        _live.pop(live.block.ptr, None)
        detailed_events.deallocated(live.block, live.token)
