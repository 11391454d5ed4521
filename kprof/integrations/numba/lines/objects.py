"""Registers each object that numba loads with the sampler, which can then unwind and name it.

numba never unloads machine code, so a registration lasts for the life of the process.
"""

import contextlib
import ctypes
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from kprof.common.compiled_code import ORIGIN_MARKER
from kprof.core.backend import engine
from kprof.integrations.numba.lines import bitcode, locations, sources
from kprof.integrations.numba.lines.elf import LoadedObject
from kprof.integrations.numba.lines.failures import reporting_failure, wrap
from kprof.integrations.patches import Patches

Method = Callable[..., Any]

# The most time to spend on generating objects again, each time a recording starts.
_REGENERATION_SECONDS = 2.0
# How the names of numba's libraries start, for the functions and wrappers that it generates.
_GENERATED = ("__numba_", "<numba.", "parallelgufuncwrapper")

_seen_modules: weakref.WeakSet[Any] = weakref.WeakSet()  # llvmlite's, one for each library
_registered_addresses: set[int] = set()
_has_earlier_objects = False  # whether some may have been loaded while numba was not patched


class _MemoryRange(ctypes.Structure):
    """C's `struct iovec`."""

    _fields_ = (("address", ctypes.c_void_p), ("size", ctypes.c_size_t))


def install(patches: Patches) -> None:
    """Patch numba's loading of code, and register what it has loaded since it was last patched."""
    global _has_earlier_objects
    wrap(patches, JITCodeLibrary, "_finalize_specific", _registering)
    _has_earlier_objects = True
    # LLVM needs this lock. To wait for it could deadlock, and the thread that has it is compiling,
    # so it will register the earlier objects itself.
    lock = global_compiler_lock._lock
    if lock.acquire(blocking=False):
        try:
            _register_earlier_objects()
        finally:
            lock.release()


def _registering(load_library: Method) -> Method:
    """Wrap the method in which LLVM generates a library's object, or takes a cached one."""

    @functools.wraps(load_library)
    def load_and_register(library: Any, /, *args: Any, **kwargs: Any) -> Any:
        objects: list[bytes] = []
        with contextlib.ExitStack() as stack:
            with reporting_failure():
                _seen_modules.add(library._final_module)
                stack.enter_context(_collecting_object(library, objects))
            result = load_library(library, *args, **kwargs)
        with reporting_failure():
            for data in objects:
                _register(library.codegen, data)
        _register_earlier_objects()
        return result

    return load_and_register


@contextlib.contextmanager
def _collecting_object(library: Any, objects: list[bytes]) -> Iterator[None]:
    """Append the object that the block loads for `library` to `objects`."""
    execution_engine = library.codegen._engine._ee
    numba_callback = execution_engine._object_cache_notify

    def on_generated(module: Any, data: bytes) -> None:
        data += bitcode.take_trailer(library)
        objects.append(data)
        numba_callback(module, data)

    if cached := getattr(library, "_compiled_object", None):
        objects.append(cached)
    execution_engine._object_cache_notify = on_generated
    try:
        yield
    finally:
        execution_engine._object_cache_notify = numba_callback


def _register(codegen: Any, data: bytes) -> None:
    """Register an object if it can be found in memory, and save the source of its lines."""
    loaded = LoadedObject(data)
    address = _load_address(codegen, loaded)
    if address is not None:
        _registered_addresses.add(address)
        if not loaded.has_line_tables:
            data = locations.with_locations(data, loaded)
        engine.add_compiled_object(data, address, len(loaded.code), loaded.unwind_entries())
        for path in loaded.source_files():
            sources.save(path)


def _load_address(codegen: Any, loaded: LoadedObject) -> int | None:
    """Return the address of an object's code, or None if it is unknown or registered already.

    A weak symbol may resolve to another object's copy of the function, so the memory is compared.
    """
    for name, offset in loaded.exported_functions():
        address: int = codegen._engine.get_function_address(name) - offset
        if address > 0 and address not in _registered_addresses:
            memory = _read_memory(address, len(loaded.code))
            if memory is not None and loaded.matches(memory):
                return address
    return None


def _read_memory(address: int, size: int) -> bytes | None:
    """Copy this process's memory through the kernel, which refuses a bad address with None."""
    buffer = ctypes.create_string_buffer(size)
    target, source = _MemoryRange(ctypes.addressof(buffer), size), _MemoryRange(address, size)
    copied = _process_vm_readv()(os.getpid(), target, 1, source, 1, 0)
    return buffer.raw if copied == size else None


@functools.cache
def _process_vm_readv() -> Any:
    ranges, count = ctypes.POINTER(_MemoryRange), ctypes.c_ulong
    prototype = ctypes.PYFUNCTYPE(
        ctypes.c_ssize_t, ctypes.c_int, ranges, count, ranges, count, ctypes.c_ulong
    )
    return prototype(("process_vm_readv", ctypes.CDLL(None)))


def _register_earlier_objects() -> None:
    """Register the objects that numba loaded while it was not patched. Hold its compiler lock."""
    global _has_earlier_objects
    if not _has_earlier_objects:
        return
    _has_earlier_objects = False
    with reporting_failure():
        # This is a cached property. To create it would set up numba's compiler too early.
        context = vars(cpu_target).get("_toplevel_target_context")
        if context is not None:
            codegen = context.codegen()
            for data in _earlier_objects(codegen):
                _register(codegen, data)


def _earlier_objects(codegen: Any) -> Iterator[bytes]:
    """Yield the objects of the modules that have not been seen, as far as they can be recovered."""
    from kprof.integrations.numba.lines.caches import cached_objects

    modules = [module for module in codegen._engine._ee._modules if module not in _seen_modules]
    _seen_modules.update(modules)
    libraries = [library for module in modules if (library := _library_of(module))]
    origins = _origins(libraries)
    discarded = []
    for library in libraries:
        if data := getattr(library, "_compiled_object", None):
            yield data + origins.get(library, b"")
        elif not library._disable_inspection:  # which is set if it came from the cache
            discarded.append(library)
    if any(library._disable_inspection for library in libraries):
        yield from cached_objects()
    # numba keeps no object for its runtime, or for the wrappers of ufuncs and parallel loops. LLVM
    # can generate these again. One that comes out differently fails the comparison with memory.
    deadline = time.monotonic() + _REGENERATION_SECONDS
    for library in discarded:
        if time.monotonic() < deadline:
            yield codegen._tm.emit_object(library._final_module.clone()) + origins.get(library, b"")


def _library_of(module: Any) -> Any:
    """Return the library that owns an LLVM module, or None if it was freed with its function."""
    try:
        return module._CPUCodeLibrary__library.finalize.__self__  # the attribute is a weak proxy
    except (AttributeError, ReferenceError):
        return None


def _origins(libraries: list[Any]) -> dict[Any, bytes]:
    """Return what to append to the object of each library that numba generated for a function.

    The symbols in a parallel loop's own object do not say which function has the loop.
    """
    origins: dict[Any, bytes] = {}
    pending = [(each, each.name) for each in libraries if not each.name.startswith(_GENERATED)]
    while pending:
        library, name = pending.pop()
        for linked in library._linking_libraries:
            if linked.name.startswith(_GENERATED) and linked not in origins:
                origins[linked] = ORIGIN_MARKER + name.encode(errors="replace")
                pending.append((linked, name))
    return origins
