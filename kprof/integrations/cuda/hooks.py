"""Checks each of the adapter's patch points, installs its hook, and removes the hooks again."""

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
    graphs,
    launches,
    memory,
    mlir,
    simulator,
    state,
    timing,
    waits,
)
from kprof.integrations.cuda.adapter import PatchPoint
from kprof.integrations.patches import Patches

Hook = Callable[..., Any]  # called with the original function, and then that function's arguments

_patches = Patches()
_compile_patches = Patches()
_hooked_packages: set[str] = set()  # those that `_patches` covers
_permanent = False  # whether `install_permanently` has been called


def attach(compile_hooks: dict[str, Callable[[Any], Any]] | None = None) -> None:
    """Start recording all that the program does with the CUDA packages that it has imported.

    `compile_hooks`, if given, has a wrapping function for each role in `adapter.compile_points()`.
    """
    problems = _install()
    if compile_hooks and not _compile_patches:
        for point in adapter.compile_points():
            problems += _patch(_compile_patches, point, compile_hooks[point.role])
    state.automatic = True
    state.notify_unsupported(problems)


def detach() -> None:
    """Undo `attach`. The hooks that annotated kernels need stay, if any has been launched."""
    state.automatic = False
    _compile_patches.undo()
    if not _permanent:
        _patches.undo()
        _hooked_packages.clear()


def install_permanently() -> None:
    """Install the hooks for the rest of the process, so that annotated kernels get device times."""
    global _permanent
    packages = adapter.imported_packages()
    if packages and not (_permanent and _hooked_packages.issuperset(packages)):
        with sinks.lock:
            state.notify_unsupported(_install())
            _permanent = True


def _install() -> list[str]:
    """Hook each imported package that has no hooks yet. Return a message for each that failed."""
    if not _hooked_packages:
        state.missing_hooks = set()
    problems = []
    for package in adapter.imported_packages():
        if package not in _hooked_packages:
            _hooked_packages.add(package)
            problems += _install_in(package)
    return problems


def _install_in(package: str) -> list[str]:
    problems = adapter.driver_problems(package)
    for point in adapter.points(package):
        if problem := _patch(_patches, point, partial(_hooked, _HOOKS[point.role])):
            problems += problem
            state.missing_hooks.add(point.role)
    driver = adapter.driver_class(package)
    for entry in adapter.driver_points(package):
        if driver is not None and adapter.is_called_by_numba(package, entry):
            _patches.put(driver, entry.name, _DriverFunction(entry.name, _HOOKS[entry.role]))
        else:
            problems.append(f"{entry.caller} does not call {entry.name}")
            state.missing_hooks.add(entry.role)
    return problems


def _patch(patches: Patches, point: PatchPoint, make: Callable[[Any], Any]) -> list[str]:
    """Replace a function with `make(function)`. Return a list of the problem, if there is one."""
    path, _, name = point.path.rpartition(".")
    owner = adapter.lookup(point.module, path)
    original = getattr(owner, name, None)
    if not callable(original):
        return [f"{point.path} is missing"]
    if point.parameters is not None and (parameters := _parameters(original)) != point.parameters:
        return [f"{point.path} takes ({parameters})"]
    patches.wrap(owner, name, make)
    if point.also_in and adapter.lookup(point.also_in, name) is original:
        patches.put(sys.modules[point.also_in], name, getattr(owner, name))
    return []


def _parameters(function: Any) -> str:
    """Return a function's parameter list as text, without defaults or annotations."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return "?"
    return ", ".join(str(p.replace(default=p.empty, annotation=p.empty)) for p in parameters)


def _hooked(hook: Hook, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a replacement for `original` that calls `hook(original, ...)`."""

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return hooked


class _DriverFunction:
    """A descriptor that hooks one function of numba's driver object.

    That object creates each function at its first use, and stores it as an attribute. The function
    cannot be fetched in advance to wrap it, because that would start the driver.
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


def _on_reset(reset: Callable[[Any], Any], device: Any) -> Any:
    """The hook for `Device.reset`, which `cuda.close()` calls.

    A reset destroys the context, with kprof's events and the program's memory. So read the last
    times first, and record the memory as freed.
    """
    timing.finish()
    timing.forget_device(int(device.id))
    try:
        return reset(device)
    finally:
        memory.release_device(int(device.id))


_HOOKS: dict[str, Hook] = {
    "launch": launches.on_launch,
    "core launch": launches.on_core_launch,
    "core stream": graphs.on_stream_conversion,
    "driver launch": launches.on_driver_launch,
    "hint": launches.on_array_argument,
    "fill": copies.fill,
    "reset": _on_reset,
    "device wait": waits.on_device_wait,
    "stream wait": waits.on_stream_wait,
    "event wait": waits.on_event_wait,
    **{direction: partial(copies.copy, direction) for direction in ("HtoD", "DtoH", "DtoD")},
    **{
        space: partial(memory.on_allocation, space)
        for space in ("Cuda", "CudaUVM", "CudaHostPinned")
    },
    **mlir.HOOKS,
    **simulator.HOOKS,
}
