"""The source for `memory`: the arrays that NumPy and numba allocate. Also `kprof.label`."""

import os
import sys
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, TypeVar

from kprof.common.console import notify
from kprof.common.files import PACKAGE_DIRECTORY
from kprof.core import sinks
from kprof.core.backend import engine
from kprof.core.naming import checked_name
from kprof.core.options import RecordingOptions
from kprof.integrations.base import ImportHooks, LibraryHooks

A = TypeVar("A")

_NUMPY_EXTENSIONS = ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath")
_NUMBA_RUNTIME = "numba.core.runtime.nrt"
_ANNOUNCED = "_KPROF_MEMORY_ANNOUNCED"  # a variable, so that child processes do not repeat a notice
_MAX_VIEW_DEPTH = 100  # the `base` attributes of objects other than arrays could form a cycle

# The actions of `_naming_rules`, as the engine encodes them.
_USE_THIS_LINE = True
_DO_NOT_RECORD = False
_USE_CALLER = None


def label(array: A, name: str) -> A:
    """Give a NumPy array's memory a name in the report, and return the array.

    Labelling a slice or a view names the whole array that it is part of. This does nothing unless
    the array was allocated during a running recording with `memory`.
    """
    numpy: Any = sys.modules.get("numpy")
    if not (numpy and isinstance(array, numpy.ndarray)):
        raise TypeError(_not_an_array_message(array))
    checked_name("label", name)
    if engine.watching_blocks():
        engine.rename_block(_allocation_address(array, numpy.ndarray), name)
    return array


def _not_an_array_message(value: object) -> str:
    kind = type(value)
    if isinstance(value, str):
        fix = 'put the array first, as in kprof.label(array, "u")'
    elif kind.__module__.startswith("kprof."):
        fix = "a kprof.View has its label already"
    elif hasattr(kind, "__cuda_array_interface__"):
        fix = "to name memory on a device, allocate it as a kprof.View"
    else:
        fix = "pass the array that holds its data"
    return f"kprof.label needs a NumPy array, not a {kind.__name__}; {fix}"


def _allocation_address(array: Any, ndarray: Any) -> int:
    """Return the address of the allocation that `array` is a view of, or owns.

    Attributes are read through the class `ndarray`, since a subclass may override them.
    """
    owner = array
    for _ in range(_MAX_VIEW_DEPTH):
        if isinstance(owner, ndarray):
            array, owner = owner, ndarray.base.__get__(owner)
        elif isinstance(owner, memoryview):
            owner = owner.obj
        elif type(owner).__name__ == "_MemInfo":  # owns the memory of an array that numba made
            return int(owner.data)
        elif type(owner).__module__.startswith("numpy."):  # such as as_strided's wrapper
            owner = getattr(owner, "base", None)
        else:
            break
    return int(ndarray.__array_interface__.__get__(array)["data"][0])


class ArraySource(LibraryHooks):
    """Hooks the allocators of NumPy and numba while a recording with `memory` runs."""

    def wanted(self, options: RecordingOptions) -> bool:
        return options.memory

    def start(self, options: RecordingOptions, worker: bool) -> None:
        if engine.NAME != "c":
            _notify_once(
                "NumPy's and numba's arrays are not recorded, as that needs the C engine (see "
                "`kprof doctor`). Only those of kprof.View and numba.cuda are."
            )
        super().start(options, worker)

    def stop(self, options: RecordingOptions) -> None:
        super().stop(options)
        # An allocator cannot call listeners, so their events wait in a queue.
        if registry := sys.modules.get("kprof.core.registry"):
            registry.flush()

    def import_hooks(self) -> ImportHooks:
        if engine.NAME != "c":
            return {}
        return {"numpy": self._hook_numpy, _NUMBA_RUNTIME: _hook_numba}

    def unhook(self) -> None:
        _set_numpy_hook(False)

    def _hook_numpy(self, numpy: ModuleType) -> None:
        engine.set_allocation_site_rules(_naming_rules(numpy))
        with sinks.lock:
            if not self.users:
                return
            is_hooked = _set_numpy_hook(True)
            if is_hooked:
                numpy.empty(1)  # a test allocation, in case a future NumPy bypasses the hook
            if not (is_hooked and engine.numpy_has_reported()):
                _notify_once(
                    "NumPy's arrays are not recorded: kprof cannot hook the allocator of NumPy "
                    f"{numpy.__version__} here. It is known to work on 64-bit Linux, with 1.26 to "
                    "2.5."
                )


SOURCE = ArraySource()


def _notify_once(message: str) -> None:
    """Print a notice, unless this process or an ancestor has printed one about arrays."""
    if _ANNOUNCED not in os.environ:
        os.environ[_ANNOUNCED] = "1"
        notify(message)


def _set_numpy_hook(enabled: bool) -> bool:
    """Turn the hook in NumPy's allocator on or off, and return whether that worked."""
    # NumPy 1 and 2 each have the other's module name too, as a Python shim that cannot be hooked.
    modules = filter(None, map(sys.modules.get, _NUMPY_EXTENSIONS))
    return any(engine.watch_numpy(module, enabled) for module in modules)


def _naming_rules(numpy: ModuleType) -> tuple[tuple[str, str | None, bool | None], ...]:
    """Return the rules that choose the line of Python after which an allocation is named.

    A rule has the start of a file's path, a function's name (None for any), and an action. The
    engine applies the first rule that matches the innermost frame.
    """

    def in_kprof(*parts: str) -> str:
        return os.path.join(PACKAGE_DIRECTORY, *parts, "")

    return (
        (os.path.join(numpy.__path__[0], ""), None, _USE_CALLER),
        # A call of a numba ufunc or stencil passes through numba's Python code.
        *((os.path.join(folder, ""), None, _USE_CALLER) for folder in _numba_folders()),
        ("<frozen importlib", None, _USE_CALLER),
        (in_kprof("spaces"), "_allocate", _DO_NOT_RECORD),  # a View emits its own events
        (__file__, None, _DO_NOT_RECORD),
        *((in_kprof(name), None, _DO_NOT_RECORD) for name in ("analysis", "report", "tracefile")),
        (in_kprof("workloads"), None, _USE_THIS_LINE),
        (in_kprof(), None, _USE_CALLER),
    )


def _numba_folders() -> list[str]:
    """Return the folders of numba and its CUDA packages, without importing them."""
    specs = filter(None, map(PathFinder.find_spec, ("numba", "numba_cuda", "numba_cuda_mlir")))
    return [folder for spec in specs for folder in spec.submodule_search_locations or ()]


def _hook_numba(runtime: ModuleType) -> None:
    from kprof.integrations.numba import allocator

    if allocator.install() and runtime.rtsys._init:
        notify("the arrays of functions that numba has already compiled are not recorded")
