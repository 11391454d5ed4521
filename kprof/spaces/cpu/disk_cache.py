"""Saves host kernels on disk for `cache=True`, and loads them.

numba's own cache does not fit: it cannot save generated functions, and it overlooks changes to
callees and globals. Here each kernel is one file, named after the key from `cache_keys`, in the
folder that numba would use for the body. A file is a checksum, and then a pickled `_SavedKernel`.
"""

import contextlib
import functools
import glob
import hashlib
import itertools
import os
import pickle
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from llvmlite import binding
from numba import _dynfunc
from numba.core import config, entrypoints, serialize
from numba.core.bytecode import FunctionIdentity
from numba.core.caching import CompileResultCacheImpl
from numba.core.environment import Environment, lookup_environment
from numba.core.funcdesc import _dynamic_module
from numba.core.registry import cpu_target

from kprof.common.compilations import Miss
from kprof.common.console import print_notice
from kprof.core.backend import engine
from kprof.integrations.numba.cache_misses import has_cache_folder
from kprof.integrations.numba.compilation import note_cache_use
from kprof.integrations.numba.lines.caches import save_source
from kprof.spaces.bodies.captures import Captures
from kprof.spaces.bodies.rewrite import files_of
from kprof.spaces.codegen import KernelSignature
from kprof.spaces.cpu.cache_keys import Uncacheable, check_operators, describe_kernel, key_of
from kprof.spaces.cpu.kernels import HostFunctions
from kprof.spaces.reductions import Component

MAX_FILES = 64  # for one body; the oldest are deleted
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size

# Machine code holds the addresses of these, and is never unloaded.
_environments: dict[str, Any] = {}


class CompiledKernel(NamedTuple):
    """A kernel that is ready to call."""

    entry: Callable[..., Any]
    components: Sequence[Component]
    returns_tuple: bool  # whether the body does
    owners: Any  # keeps the code alive: its `HostFunctions`, or the libraries that were loaded


class _SavedKernel(NamedTuple):
    libraries: list[Any]  # numba's serialised code, with the launch function last
    entry_symbol: str
    entry_environment: str
    environments: dict[str, list[Any]]  # the Python objects that each function uses, by symbol
    needed_symbols: list[str]  # those that the process must supply
    components: Sequence[Component]
    returns_tuple: bool


def load_or_compile(
    signature: KernelSignature,
    captures: Captures,
    value_types: Sequence[Any],
    compile_kernel: Callable[[KernelSignature, Captures, Sequence[Any]], CompiledKernel],
) -> CompiledKernel:
    """Return a kernel from the cache if its options allow, or else from `compile_kernel`.

    Hold numba's compiler lock. A kernel that cannot be cached still runs, after a notice.
    """
    code = captures.root.listing.code
    if not signature.options.cache:
        kernel = compile_kernel(signature, captures, value_types)
        if engine.live_epoch():  # the report must not advise cache=True in vain
            note_cache_use("off", _obstacle(signature, captures, value_types, kernel))
        return kernel

    entrypoints.init_all()  # numba's extensions add overloads, and symbols that code may need
    cpu_target.target_context.refresh()
    try:
        key = key_of(signature, captures, value_types)
        prefix = _path_prefix(code)
    except Uncacheable as error:
        kernel = compile_kernel(signature, captures, value_types)
        _report(code, error)
        return kernel
    path = Path(f"{prefix}{key[:32]}{_SUFFIX}")
    if loaded := _load(path):
        note_cache_use("hit")
        for file in files_of(captures):
            save_source(file)
        return loaded

    with _unique_symbols():
        kernel = compile_kernel(signature, captures, value_types)
    others = glob.glob(f"{glob.escape(prefix)}*{_SUFFIX}")
    note_cache_use("miss", Miss.KERNEL_CHANGED if others else Miss.FIRST_RUN)
    try:
        _save(path, _serialised(kernel))
    except Uncacheable as error:
        _report(code, error)
    except OSError as error:
        _notify(code, f"{path.parent} cannot be written ({error.strerror}). Set NUMBA_CACHE_DIR")
    else:
        with contextlib.suppress(OSError):  # another process may be deleting them too
            for other in sorted(others, key=os.path.getmtime, reverse=True)[MAX_FILES - 1 :]:
                os.unlink(other)
    return kernel


def _obstacle(
    signature: KernelSignature,
    captures: Captures,
    value_types: Sequence[Any],
    kernel: CompiledKernel,
) -> str:
    """Return the `Miss` that would keep a kernel out of the cache, or "". This writes no file."""
    if not has_cache_folder(captures.root.listing.code.co_filename):
        return Miss.NO_SOURCE_FILE
    try:
        describe_kernel(signature, captures, value_types)
        _results(kernel.owners)
    except Uncacheable as error:
        return error.reason
    return ""


def _report(code: CodeType, error: Uncacheable) -> None:
    note_cache_use("miss", error.reason)
    _notify(code, str(error))


def _notify(code: CodeType, why: str) -> None:
    place = f"{code.co_filename}:{code.co_firstlineno}"
    _print_once(f"the kernel of {code.co_name} ({place}) is not cached, because {why}.")


_print_once = functools.cache(print_notice)


def _path_prefix(code: CodeType) -> str:
    """Return how the paths of a body's files begin. This creates their folder."""
    function = FunctionType(code, {}, closure=tuple(CellType() for _ in code.co_freevars))
    try:
        files = CompileResultCacheImpl(function)
    except (RuntimeError, OSError):
        why = "it is not defined in a file"
        if os.path.exists(code.co_filename):
            why = "no folder for the cache can be written. Set NUMBA_CACHE_DIR"
        raise Uncacheable(Miss.NO_SOURCE_FILE, why) from None
    return os.path.join(files.locator.get_cache_path(), f"{files.filename_base}.")


@contextlib.contextmanager
def _unique_symbols() -> Iterator[None]:
    """Give the functions that the block compiles symbols that no other process will use.

    numba tells functions of one name apart by a counter, which starts at 1 in each process. Loaded
    code could then be linked to another kernel's `partition`, or to another helper of that name.
    """
    counter = FunctionIdentity._unique_ids
    FunctionIdentity._unique_ids = itertools.count(secrets.randbits(62))
    try:
        yield
    finally:
        FunctionIdentity._unique_ids = counter


def _results(functions: HostFunctions) -> list[Any]:
    """Return numba's CompileResults, or raise Uncacheable if their code cannot be saved."""
    check_operators()
    dispatchers = [*functions.tasks, functions.launch]
    results = [result for dispatcher in dispatchers for result in dispatcher.overloads.values()]
    for library in (result.library for result in results):
        names = [variable.name for variable in library._final_module.global_variables]
        if library.has_dynamic_globals or any(".numba.unresolved$" in name for name in names):
            why = "its code holds an address, as of a large global array or a function"
            if config.OPT == 0:
                why = "NUMBA_OPT=0 leaves the addresses of its functions in its code"
            raise Uncacheable(Miss.DYNAMIC_GLOBALS, why)
    return results


def _serialised(kernel: CompiledKernel) -> _SavedKernel:
    results = _results(kernel.owners)
    modules = [result.library._final_module for result in results]
    variables = [variable for module in modules for variable in module.global_variables]
    symbols = [*variables, *(function for module in modules for function in module.functions)]
    environments = filter(None, (lookup_environment(variable.name) for variable in variables))
    return _SavedKernel(
        [result.library.serialize_using_object_code() for result in results],
        results[-1].fndesc.llvm_cpython_wrapper_name,
        results[-1].fndesc.env_name,
        {environment.env_name: list(environment.consts) for environment in environments},
        [s.name for s in symbols if s.is_declaration and binding.address_of_symbol(s.name)],
        kernel.components,
        kernel.returns_tuple,
    )


def _save(path: Path, saved: _SavedKernel) -> None:
    """Write the file in one step, since other processes may be reading or writing it."""
    data = serialize.dumps(saved)
    temporary = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
    try:
        temporary.write_bytes(hashlib.sha256(data).digest() + data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _load(path: Path) -> CompiledKernel | None:
    """Load a kernel. Return None if its file is missing or damaged, or it cannot be linked."""
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    checksum, data = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    if hashlib.sha256(data).digest() != checksum:
        return None
    saved: _SavedKernel = pickle.loads(data)
    # LLVM would abort. numba adds some symbols only when it compiles a call of them.
    if not all(map(binding.address_of_symbol, saved.needed_symbols)):
        return None
    codegen = cpu_target.target_context.codegen()
    libraries = [codegen.unserialize_library(library) for library in saved.libraries]
    for name, constants in saved.environments.items():
        if name not in _environments:
            if (environment := lookup_environment(name)) is None:
                environment = Environment({})
                environment.env_name = name
                environment.consts.extend(constants)
            _environments[name] = environment
        codegen.set_env(name, _environments[name])
    address = libraries[-1].get_pointer_to_function(saved.entry_symbol)
    environment = _environments[saved.entry_environment]
    entry = _dynfunc.make_function(_dynamic_module, "launch", "", address, environment, libraries)
    return CompiledKernel(entry, saved.components, saved.returns_tuple, libraries)
