"""Installing the adapter's hooks, after checking each, and taking them out again."""

import functools
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from kprof.core import sinks
from kprof.integrations.cuda import (
    adapter,
    copies,
    launches,
    memory,
    simulator,
    state,
    timing,
    waits,
)
from kprof.integrations.cuda.adapter import Point
from kprof.integrations.patches import Patches

Hook = Callable[..., Any]  # called with the original, and then its arguments

_patches = Patches()
_compile_patches = Patches()
_kept = False


def attach(compile_hooks: dict[str, Callable[[Any], Any]]) -> None:
    """Report all that the program does with numba.cuda, which it has imported."""
    problems = _install()
    if not _compile_patches:
        for point in adapter.compile_points():
            problems += _patch(_compile_patches, point, compile_hooks[point.role])
    state.automatic = True
    state.notify_unknown(problems)


def detach() -> None:
    state.automatic = False
    _compile_patches.undo()
    if not _kept:
        _patches.undo()


def keep() -> None:
    """Have the hooks from now on, with or without a recording, to time what is annotated."""
    global _kept
    if not _kept and "numba.cuda" in sys.modules:
        with sinks.lock:
            state.notify_unknown(_install())
            _kept = True


def _install() -> list[str]:
    if _patches:
        return []
    problems, missing = adapter.driver_problems(), set()
    for point in adapter.points():
        if problem := _patch(_patches, point, partial(_stand_in, _HOOKS[point.role])):
            problems += problem
            missing.add(point.role)
    driver = adapter.driver_class()
    for entry in adapter.driver_points():
        if driver is not None and adapter.calls(entry):
            _patches.put(driver, entry.name, _DriverFunction(entry.name, _HOOKS[entry.role]))
        else:
            problems.append(f"{entry.caller} does not call {entry.name}")
            missing.add(entry.role)
    state.missing = missing
    return problems


def _patch(patches: Patches, point: Point, make: Callable[[Any], Any]) -> list[str]:
    path, _, name = point.path.rpartition(".")
    owner = adapter.lookup(point.module, path)
    original = getattr(owner, name, None)
    if not callable(original):
        return [f"{point.path} is missing"]
    if point.parameters is not None and (found := _parameters(original)) != point.parameters:
        return [f"{point.path} takes ({found})"]
    patches.wrap(owner, name, make)
    if point.also_in and adapter.lookup(point.also_in, name) is original:
        patches.put(sys.modules[point.also_in], name, getattr(owner, name))
    return []


def _parameters(function: Any) -> str:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return "?"
    return ", ".join(str(p.replace(default=p.empty, annotation=p.empty)) for p in parameters)


def _stand_in(hook: Hook, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return hooked


class _DriverFunction:
    """Stands in for a function that numba's driver object makes, and keeps, at its first use.

    We cannot fetch that function to wrap it: doing so starts the driver.
    """

    def __init__(self, name: str, hook: Hook) -> None:
        self._name, self._hook = name, hook

    def __get__(self, driver: Any, owner: Any = None) -> Any:
        if driver is None:
            return self
        return partial(self._hook, vars(driver).get(self._name) or driver.__getattr__(self._name))

    def __set__(self, driver: Any, function: Any) -> None:
        vars(driver)[self._name] = function

    def __delete__(self, driver: Any) -> None:
        vars(driver).pop(self._name, None)


def _resetting(reset: Callable[[Any], Any], device: Any) -> Any:
    """`cuda.close()` destroys the context, and with it our events and the program's memory."""
    timing.finish()
    timing.forget_device(int(device.id))
    try:
        return reset(device)
    finally:
        memory.release_device(int(device.id))


_HOOKS: dict[str, Hook] = {
    "launch": launches.configured,
    "core launch": launches.at_core,
    "driver launch": launches.at_driver,
    "hint": launches.moving,
    "fill": copies.fill,
    "reset": _resetting,
    "device wait": waits.for_device,
    "stream wait": waits.for_stream,
    "event wait": waits.for_event,
    **{way: partial(copies.copy, way) for way in ("HtoD", "DtoH", "DtoD")},
    **{space: partial(memory.allocating, space) for space in ("Cuda", "CudaUVM", "CudaHostPinned")},
    **simulator.HOOKS,
}
