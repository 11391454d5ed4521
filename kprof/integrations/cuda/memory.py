"""Records device allocations. Each ends when the object that owns its pointer is freed."""

import bisect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from kprof.common.forks import fork_safe_lock
from kprof.core import detailed_events
from kprof.events import AllocDescriptor
from kprof.integrations.cuda import adapter, driver, state


class _Allocation(NamedTuple):
    """A live allocation. `token` is what `detailed_events.emit_deallocation` needs back."""

    block: AllocDescriptor
    token: int
    device: int


_live: dict[int, _Allocation] = {}  # by address
# The addresses in `_live`, sorted. A finalizer can run at any moment, even during a search, so it
# does not remove its address. `track` clears out the stale ones.
_sorted_addresses: list[int] = []
_sorting_lock = fork_safe_lock()  # two insertions at once could leave the list out of order
_MIN_STALE_ADDRESSES = 64  # fewer are not worth clearing out


def on_allocation(space: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The hook for a context's methods that allocate memory in the memory space `space`."""
    memory = call(*args, **kwargs)
    if state.should_record():
        try:
            owner, address, size = adapter.allocation_details(memory)
            track(owner, space, address, size)
        except (AttributeError, TypeError, ReferenceError) as error:
            # A memory manager plugin may return objects that are not like numba's.
            state.notify_once("memory", f"cannot record some device allocations: {error!r}")
    return memory


def track(owner: object, space: str, address: int, size: int) -> None:
    """Record the allocation of `size` bytes at `address`, and its end when `owner` is freed."""
    global _sorted_addresses
    weakref.ref(owner)  # raise TypeError before recording anything, if it cannot be tracked
    argument = state.thread.argument
    name = argument.label if argument else state.call_site()[2]
    if argument:
        argument.allocation_recorded = True
    if stale := _live.get(address):  # that memory was freed explicitly, while its owner was alive
        _release(stale)
    block = AllocDescriptor(space, name, address, size)
    allocation = _Allocation(block, detailed_events.emit_allocation(block), driver.current_device())
    _live[address] = allocation
    weakref.finalize(owner, _release, allocation).atexit = False
    with _sorting_lock:
        if len(_sorted_addresses) > 2 * len(_live) + _MIN_STALE_ADDRESSES:
            _sorted_addresses = sorted(_live.copy())
        else:
            bisect.insort(_sorted_addresses, address)


def describe(address: int, size: int, space: str) -> AllocDescriptor:
    """Describe the source or destination of a copy, by the allocation that contains it.

    `space` is the memory space to report if that allocation was not recorded.
    """
    addresses = _sorted_addresses
    for index in range(bisect.bisect_right(addresses, address) - 1, -1, -1):
        if allocation := _live.get(addresses[index]):
            if address < allocation.block.ptr + allocation.block.size:
                return AllocDescriptor(allocation.block.space, allocation.block.name, address, size)
            break
    return AllocDescriptor(space, "", address, size)


def release_device(device: int) -> None:
    """Record all of a device's allocations as freed."""
    for allocation in list(_live.copy().values()):
        if allocation.device == device:
            _release(allocation)


def _release(allocation: _Allocation) -> None:
    if _live.get(allocation.block.ptr) is allocation:
        _live.pop(allocation.block.ptr, None)
        detailed_events.emit_deallocation(allocation.block, allocation.token)
