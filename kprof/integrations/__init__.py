"""Sources of events in an unmodified program. kprof/runtime/sources.py lists them.

A library is hooked only once the program has imported it.
"""

import sys
from types import FunctionType, ModuleType
from typing import Any

from kprof.core import annotations, tasks
from kprof.core.backend import engine
from kprof.integrations.imports import when_imported
from kprof.tracefile import layout as fmt


def write_library_versions() -> None:
    """Write the versions of the numerical libraries that are loaded into the trace's metadata."""
    for name in ("numpy", "numba", "numba_cuda", "numba_cuda_mlir"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            engine.write_meta(fmt.VERSION_KEY_PREFIX + name, str(version))


def numba_cuda_is_imported() -> bool:
    """Whether the program has imported numba.cuda, or its successor."""
    return "numba.cuda" in sys.modules or "numba_cuda_mlir.cuda" in sys.modules


def has_gil() -> bool:
    """Whether the GIL is on. It can be off only in free-threaded Python."""
    return sys.version_info < (3, 13) or sys._is_gil_enabled()


def _fence_cuda(name: str, file: str, line: int) -> None:
    """Wait for the CUDA devices on behalf of `kprof.fence`, if the program uses numba.cuda."""
    if numba_cuda_is_imported():
        from kprof.integrations.cuda import waits

        waits.fence(name, file, line)


def _wrap_cuda(span: annotations.Annotation, function: Any) -> Any:
    """Return `function` annotated with `span` if it is a numba.cuda kernel, and otherwise None."""
    if not numba_cuda_is_imported():
        return None
    from kprof.integrations.cuda import annotated

    return annotated.wrap(span, function)


def _wrap_torch_module(span: annotations.Annotation, target: Any) -> Any:
    """Return `target` annotated with `span` if it is a `torch.nn.Module`, and otherwise None."""
    if not isinstance(target, getattr(sys.modules.get("torch.nn"), "Module", ())):
        return None
    from kprof.integrations import torch

    return torch.wrap_module(span, target)


def _wrap_pytest_fixture(span: annotations.Annotation, target: Any) -> Any:
    """Return a timed copy of `target` if it is a fixture. pytest would not recognise a proxy."""
    if type(target).__module__ != "_pytest.fixtures":
        return None
    from kprof.core.wrapping.descriptors import copy_with_timed_functions

    return copy_with_timed_functions(target, span)


def _hide_from_torch_compile(dynamo: ModuleType) -> None:
    from kprof.integrations import torch

    torch.hide_from_compiler()


def _hook_jax(module: ModuleType) -> None:
    from kprof.integrations import jax

    jax.install()


def _hook_dask(dask: ModuleType) -> None:
    from kprof.integrations import lazy_results

    lazy_results.watch_dask(dask)


def _register_with_dill(dill: ModuleType) -> None:
    """Have dill save the C engine's wrappers as it does functions. It goes by the exact type."""
    if isinstance(engine.traced, type):
        save_function = dill.Pickler.dispatch[FunctionType]

        def save(pickler: Any, wrapper: Any) -> None:
            if isinstance(wrapper, FunctionType):
                save_function(pickler, wrapper)
            else:  # it wraps a numba dispatcher
                pickler.save_reduce(*wrapper.__reduce__(), obj=wrapper)

        dill.register(engine.traced)(save)


def _watch_curio(user: str, wanted: bool) -> None:
    """Hook curio if the program imports it while `user` wants that. Only the C engine needs it."""
    if engine.NAME == "c":
        when_imported("curio.task", _hook_curio if wanted else None, user)


def _hook_curio(task_module: ModuleType) -> None:
    from kprof.integrations import curio

    curio.install(task_module)


tasks.scheduler_hooks.append(_watch_curio)
annotations.device_fences.append(_fence_cuda)
annotations.library_wrappers += (_wrap_cuda, _wrap_torch_module, _wrap_pytest_fixture)
when_imported("torch._dynamo", _hide_from_torch_compile)
when_imported("dill", _register_with_dill)
when_imported("jax", _hook_jax)
when_imported("dask", _hook_dask)
