"""The arrays that NumPy and numba allocate, while a recording with `memory` runs."""

import os
import sys
from importlib.machinery import PathFinder
from types import BuiltinFunctionType, ModuleType
from typing import Any, TypeVar

from kprof.core import sinks, tasks
from kprof.core.backend import engine
from kprof.core.naming import checked_name
from kprof.core.notices import notify
from kprof.integrations.imports import when_imported

A = TypeVar("A")

_KPROF = os.path.dirname(os.path.dirname(__file__))
_EXTENSIONS = ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath")
_NRT = "numba.core.runtime.nrt"
_ANNOUNCED = "_KPROF_MEMORY_ANNOUNCED"

_users = 0


def label(array: A, name: str) -> A:
    """Give a NumPy array's memory a name in the report, and return the array.

    A slice or a view names the whole of its base. Unless a recording with `memory` saw the
    allocation, this does nothing.
    """
    numpy: Any = sys.modules.get("numpy")
    if not (numpy and isinstance(array, numpy.ndarray)):
        raise TypeError(_why_not(array))
    checked_name("label", name)
    if engine.watching_blocks():
        engine.rename_block(_start_of_block(array, numpy.ndarray), name)
    return array


def _why_not(value: object) -> str:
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


def _start_of_block(array: Any, ndarray: Any) -> int:
    """Follow views to their owner. `ndarray`'s own attributes are read, and not a subclass's."""
    owner = array
    for _ in range(100):  # other objects' `base` might lead in a circle
        if isinstance(owner, ndarray):
            array, owner = owner, ndarray.base.__get__(owner)
        elif isinstance(owner, memoryview):
            owner = owner.obj
        elif type(owner).__name__ == "_MemInfo":  # numba's
            return int(owner.data)
        elif type(owner).__module__.startswith("numpy."):  # as behind as_strided
            owner = getattr(owner, "base", None)
        else:
            break
    return int(ndarray.__array_interface__.__get__(array)["data"][0])


def attach() -> None:
    global _users
    with sinks.lock:
        _users += 1
        first = _users == 1
    if engine.NAME != "c":
        _announce(
            "NumPy's and numba's arrays are not recorded, as that needs the C engine (see `kprof "
            "doctor`). Only those of kprof.View and numba.cuda are."
        )
    elif first:
        when_imported("numpy", _hook_numpy)
        when_imported(_NRT, _hook_numba)
        when_imported("asyncio", _hook_asyncio)


def detach() -> None:
    global _users
    with sinks.lock:
        _users -= 1
        if _users == 0:
            for name in ("numpy", _NRT, "asyncio"):
                when_imported(name, None)
            _watch_numpy(False)
    if registry := sys.modules.get("kprof.core.registry"):
        registry.flush()


def _announce(message: str) -> None:
    """Once for this process and all that it starts."""
    if _ANNOUNCED not in os.environ:
        os.environ[_ANNOUNCED] = "1"
        notify(message)


def _watch_numpy(watch: bool) -> bool:
    # Each major version has the other's name too, for a module that is written in Python.
    modules = filter(None, map(sys.modules.get, _EXTENSIONS))
    return any(engine.watch_numpy(module, watch) for module in modules)


def _numba_folders() -> list[str]:
    """Find them without an import. A call of a ufunc or a stencil passes through numba's Python."""
    specs = filter(None, map(PathFinder.find_spec, ("numba", "numba_cuda")))
    return [folder for spec in specs for folder in spec.submodule_search_locations or ()]


def _hook_numpy(numpy: ModuleType) -> None:
    def ours(*parts: str) -> str:
        return os.path.join(_KPROF, *parts)

    named, left_out, callers = True, False, None
    engine.set_place_rules(
        (
            (os.path.join(numpy.__path__[0], ""), None, callers),
            *((os.path.join(folder, ""), None, callers) for folder in _numba_folders()),
            ("<frozen importlib", None, callers),
            (ours("spaces", ""), "_allocate", left_out),  # a View emits its own events
            (__file__, None, left_out),
            *((ours(part, ""), None, left_out) for part in ("analysis", "report", "tracefile")),
            (ours("workloads", ""), None, named),
            (ours(""), None, callers),
        )
    )
    with sinks.lock:
        if not _users:
            return
        if watching := _watch_numpy(True):
            numpy.empty(1)  # should some NumPy stop reporting blocks, say so, and not show zeros
        if not (watching and engine.heard_numpy()):
            _announce(
                f"NumPy's arrays are not recorded: kprof cannot follow the allocator of NumPy "
                f"{numpy.__version__} here. It is known to work on 64-bit Linux, with 1.26 to 2.5."
            )


def _hook_numba(nrt: ModuleType) -> None:
    from kprof.integrations.numba import allocator

    if allocator.install() and nrt.rtsys._init:
        notify("the arrays of functions that numba has already compiled are not recorded")


def _hook_asyncio(asyncio: Any) -> None:
    """A task that allocates just after an `await` has not yet told the engine that it runs."""
    native = sys.modules.get("_asyncio", asyncio)  # which libraries that patch asyncio leave alone
    loop_of, task_of = native._get_running_loop, getattr(native, "current_task", None)
    if sys.version_info < (3, 12):  # where that function is written in Python
        task_of = asyncio.tasks._current_tasks.get
    # They are called inside an allocator, where no Python code may run.
    if isinstance(loop_of, BuiltinFunctionType) and isinstance(task_of, BuiltinFunctionType):
        engine.set_task_table(loop_of, task_of, vars(tasks._tracks)["data"])
