"""Records what each compilation span was for, and where its time went.

`compilation` calls `begin` and `end` inside each span. In between, patches and numba's own events
fill in a `CompilationRecord`, which `end` writes to the trace. A record only adds detail to its
span, so a failure here loses the record, with a notice, and never reaches the program.
"""

import contextlib
import functools
import itertools
import json
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numba
from numba.core import event
from numba.core.caching import IndexDataCacheFile
from numba.core.ccallback import CFunc
from numba.core.codegen import CPUCodeLibrary
from numba.core.dispatcher import LiftedLoop
from numba.core.registry import CPUDispatcher
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.parallel import ParallelGUFuncBuilder, ParallelUFuncBuilder
from numba.np.ufunc.ufuncbuilder import GUFuncBuilder, UFuncBuilder, UFuncDispatcher

from kprof.common.compilations import CompilationRecord, Kind, Miss
from kprof.common.console import notify_once
from kprof.common.files import PACKAGE_DIRECTORY
from kprof.core.backend import engine
from kprof.integrations.numba import cache_misses, signatures
from kprof.integrations.numba.identity import Identity, python_function
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt

Method = Callable[..., Any]

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_TOOL_FOLDERS = tuple(os.path.join(path, "") for path in (numba.__path__[0], PACKAGE_DIRECTORY))
_STANDARD_LIBRARY = (os.path.join(os.path.dirname(os.__file__), ""), "<frozen ")
# numba's functions through which a call, and not a declared signature, starts a compilation.
_LAZY_FUNCTIONS = (
    "_compile_for_args",
    "__call__",
    "reduce",
    "reduceat",
    "accumulate",
    "outer",
    "at",
)
_LOWERING_PASSES = ("native_lowering", "native_parfor_lowering", "object_mode_back_end")

_serial_numbers = itertools.count(1)
_definitions: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_flushed: set[str] = set()  # the paths of the indexes that this process has emptied
# Why each function's index was empty when this process first read it, by numba's object for it.
_why_empty: weakref.WeakKeyDictionary[Any, Miss] = weakref.WeakKeyDictionary()


class _Explanation:
    """What is known so far about a compilation in progress."""

    def __init__(self, owner: Any, identity: Identity) -> None:
        self.owner, self.identity = owner, identity
        self.fields: dict[str, Any] = {"typing_ns": 0, "lowering_ns": 0, "llvm_ns": 0}
        self.phases: list[str] = []  # the fields for the phases in progress, innermost last
        self.miss: Miss | None = None  # the result of its latest look in the cache


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Explanation] = []
        self.charged_until_ns = 0
        self.index: Any = None  # the index of a cache that numba read last


_thread = _ThreadState()


def install(patches: Patches) -> None:
    """Patch numba, and listen to its events. `patches.undo()` ends both."""
    for dispatcher in (CPUDispatcher, LiftedLoop):
        patches.wrap(dispatcher, "add_overload", _noting_overloads)
    patches.wrap(CPUDispatcher, "_insert", signatures.inserting_stand_ins)
    patches.wrap(CPUDispatcher, "_compile_for_args", _returning_stand_in)
    for method in ("get_overload", "get_compile_result"):
        patches.wrap(CPUDispatcher, method, _noting_addresses)
    for owner, method in ((UFuncDispatcher, "_compile_core"), (CFunc, "_compile_uncached")):
        patches.wrap(owner, method, _noting_results)
    patches.wrap(CPUCodeLibrary, "add_linking_library", _noting_links)
    patches.wrap(IndexDataCacheFile, "_load_index", _keeping_index)
    patches.wrap(IndexDataCacheFile, "load", _noting_misses)
    patches.wrap(IndexDataCacheFile, "flush", _noting_flushes)
    listener = _PhaseListener()
    for kind in ("numba:run_pass", "numba:llvm_lock"):
        event.register(kind, listener)
        patches.on_undo(functools.partial(event.unregister, kind, listener))


def begin(owner: Any, identity: Identity) -> None:
    """Start explaining a compilation. `owner` is numba's object, or None for kprof's own kernel."""
    _charge_time()
    _thread.stack.append(_Explanation(owner, identity))


def end(is_cached: bool) -> None:
    """Write the record of the innermost compilation."""
    _charge_time()
    explanation = _thread.stack.pop()
    with _reporting_failure():
        owner, identity, fields = explanation.owner, explanation.identity, explanation.fields
        if isinstance(owner, CFunc) and is_cached:
            _note_types(explanation, owner._sig.args)
        elif isinstance(owner, CFunc) and owner.address and owner._library.has_dynamic_globals:
            fields["cache_reason"] = Miss.DYNAMIC_GLOBALS
        kind = _kind(owner, identity)
        fields |= _circumstances(sys._getframe())
        fields["eager"] &= not _thread.stack and kind != Kind.PATTERN
        if _is_caching(owner) and (is_cached or explanation.miss or "signature" in fields):
            fields["cache"] = "hit" if is_cached else "miss"
        if is_cached:
            fields["cache_reason"] = ""
        elif explanation.miss and not fields.get("cache_reason"):
            fields["cache_reason"] = explanation.miss
        record = CompilationRecord(
            name=identity.name,
            time_ns=engine.now(),
            kind=kind,
            library=_library_of(identity.file),
            needed_by=_thread.stack[-1].identity.name if _thread.stack else "",
            definition=_definition_of(owner),
            calls_recorded=_are_calls_recorded(owner, identity, kind),
            **fields,
        )
        key = f"{fmt.COMPILATION_KEY_PREFIX}{next(_serial_numbers)}"
        engine.write_meta(key, json.dumps(record._asdict()))


def note_signature(names: Sequence[str], argument_types: Sequence[Any]) -> None:
    """Note that the innermost compilation adds a signature, with these arguments."""
    with _reporting_failure():
        explanation = _thread.stack[-1]
        _note_types(explanation, argument_types)
        explanation.fields["arguments"] = list(names)


def note_cache_use(outcome: str, reason: str) -> None:
    """Set the innermost compilation's `cache` and `cache_reason`, for one of kprof's kernels."""
    _thread.stack[-1].fields |= {"cache": outcome, "cache_reason": reason}


def note_overload(dispatcher: Any, argument_types: Sequence[Any]) -> None:
    """Note a GPU kernel's new signature, if the innermost compilation is `dispatcher`'s."""
    with _reporting_failure():
        if _thread.stack and _thread.stack[-1].owner is dispatcher:
            _note_types(_thread.stack[-1], argument_types)


@contextlib.contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        notify_once(f"cannot explain a compilation with this numba: {type(error).__name__}")


class _PhaseListener(event.Listener):  # type: ignore[misc]
    """Divides a compilation's time by the innermost of numba's passes, or call into LLVM.

    Each pass before lowering counts as typing: it reads the bytecode, infers types or rewrites.
    """

    def on_start(self, started: Any) -> None:
        if _thread.stack:
            _charge_time()
            phase = "llvm_ns"
            with _reporting_failure():
                if started.data is not None:
                    is_lowering = started.data["name"].startswith(_LOWERING_PASSES)
                    phase = "lowering_ns" if is_lowering else "typing_ns"
            _thread.stack[-1].phases.append(phase)

    def on_end(self, ended: Any) -> None:
        if _thread.stack and _thread.stack[-1].phases:
            _charge_time()
            _thread.stack[-1].phases.pop()


def _charge_time() -> None:
    """Add the time since the last call to the phase that is in progress, if any."""
    now_ns = engine.now()
    if _thread.stack and (explanation := _thread.stack[-1]).phases:
        explanation.fields[explanation.phases[-1]] += now_ns - _thread.charged_until_ns
    _thread.charged_until_ns = now_ns


def _note_types(explanation: _Explanation, argument_types: Any, result: Any = None) -> None:
    owner, fields = explanation.owner, explanation.fields
    function = None if owner is None else python_function(owner)
    texts = signatures.type_texts(argument_types, function)
    fields["signature"] = signatures.add(explanation.identity, texts, owner, result)
    fields["types"] = texts
    if function is not None:
        code = function.__code__
        fields["arguments"] = list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        if result is not None and _kind(owner, explanation.identity) != Kind.JITCLASS:
            fields["cache_reason"] = cache_misses.permanent_miss(function, result) or ""


def _note_result(compiler: Any, result: Any) -> None:
    """Note a CompileResult, if `compiler` is working for the innermost compilation."""
    with _reporting_failure():
        owner = _thread.stack[-1].owner if _thread.stack else None
        if compiler in (
            owner,
            getattr(owner, "_dispatcher", None),
            getattr(owner, "nb_func", None),
        ):
            _note_types(_thread.stack[-1], result.signature.args, result)


def _noting_overloads(add_overload: Method) -> Method:
    @functools.wraps(add_overload)
    def note_and_add(dispatcher: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
        _note_result(dispatcher, result)
        return add_overload(dispatcher, result, *args, **kwargs)

    return note_and_add


def _after(method: Method, then: Callable[[Any, Any], Any]) -> Method:
    """Wrap `method` to return `then(self, result)`. The wrapper leaves itself out of tracebacks."""

    @functools.wraps(method)
    def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = method(owner, *args, **kwargs)
        except BaseException as error:
            if error.__traceback__ is not None:
                error.__traceback__ = error.__traceback__.tb_next
            raise
        return then(owner, result)

    return wrapper


def _returning_stand_in(compile_for_args: Method) -> Method:
    """Wrap the method whose result the dispatcher calls, in a call that had to compile."""
    return _after(compile_for_args, signatures.entry_point_to_call)


def _noting_results(compile_signature: Method) -> Method:
    def note(compiler: Any, result: Any) -> Any:
        _note_result(compiler, result)
        return result

    return _after(compile_signature, note)


def _note_use(library: Any) -> None:
    """Note that compiled code can call a library's signature, unless it is the function's own."""
    if (signature := signatures.by_library.get(library)) is not None:
        number, name = signature
        if not (
            _thread.stack and _thread.stack[-1].identity.name == name and _is_compiling_ufunc()
        ):
            engine.write_meta(f"{fmt.LINKED_KEY_PREFIX}{number}:{name}", "")


def _is_compiling_ufunc() -> bool:
    """Whether the innermost compilation is a ufunc's, which links its kernel into its own loop."""
    return isinstance(_thread.stack[-1].owner, DUFunc | UFuncBuilder | GUFuncBuilder)


def _noting_links(add_linking_library: Method) -> Method:
    @functools.wraps(add_linking_library)
    def note_and_link(library: Any, linked: Any, *args: Any, **kwargs: Any) -> Any:
        if linked is not library:
            _note_use(linked)
        return add_linking_library(library, linked, *args, **kwargs)

    return note_and_link


def _noting_addresses(get: Method) -> Method:
    """Wrap a method that hands out a signature's code, as for a first-class function."""

    def note(dispatcher: Any, wanted: Any) -> Any:
        with _reporting_failure():
            for result in list(dispatcher.overloads.values()):
                if wanted is result or wanted is result.entry_point:
                    _note_use(result.library)
        return wanted

    return _after(get, note)


def _keeping_index(load_index: Method) -> Method:
    def keep(files: Any, index: Any) -> Any:
        _thread.index = index if _thread.index is files else None
        return index

    return _after(load_index, keep)


def _noting_misses(load: Method) -> Method:
    @functools.wraps(load)
    def load_and_explain(files: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        _thread.index = files  # asks for the index that `load` reads
        try:
            data = load(files, key, *args, **kwargs)
            # numba looks for the function before it runs any pass, and then for its helpers.
            if data is None and _thread.stack and not _thread.stack[-1].miss:
                with _reporting_failure():
                    _thread.stack[-1].miss = _why_missed(files, _thread.index, key)
            return data
        finally:
            _thread.index = None

    return load_and_explain


def _why_missed(files: Any, index: Any, key: Any) -> Miss:
    is_flushed = not index and files._index_path in _flushed
    miss = Miss.FLUSHED if is_flushed else cache_misses.miss_in_index(files, index, key)
    if not index:
        _why_empty[files] = miss
    # The first signature starts a new index, and the others are missing for the same reason.
    return _why_empty.get(files, miss) if miss == Miss.NEW_SIGNATURE else miss


def _noting_flushes(flush: Method) -> Method:
    def note(files: Any, result: Any) -> Any:
        with _reporting_failure():
            _flushed.add(files._index_path)
        return result

    return _after(flush, note)


def _kind(owner: Any, identity: Identity) -> Kind:
    if owner is None:
        return Kind.PATTERN
    if isinstance(owner, CFunc):
        return Kind.CFUNC
    if isinstance(owner, DUFunc | UFuncBuilder | GUFuncBuilder):
        return Kind.UFUNC
    if "cuda" in type(owner).__module__:
        return Kind.CUDA
    if identity.internal or not isinstance(owner, CPUDispatcher):
        return Kind.OTHER
    # numba makes the dispatchers of a jitclass, and reaches them from Python through wrappers.
    is_wrapper = owner.py_func.__code__.co_filename != identity.file and not identity.annotated
    is_member = (
        "self" in owner.py_func.__code__.co_varnames[:1] and "." in owner.py_func.__qualname__
    )
    return Kind.JITCLASS if is_wrapper or is_member else Kind.FUNCTION


def _compiler_of(owner: Any) -> Any:
    """Return the dispatcher inside a ufunc or its builder, or else `owner` itself."""
    return getattr(owner, "_dispatcher", None) or getattr(owner, "nb_func", None) or owner


def _is_caching(owner: Any) -> bool:
    """Whether the function has `cache=True`."""
    compiler = _compiler_of(owner)
    cache = getattr(compiler, "_cache", None) or getattr(compiler, "cache", None)
    return getattr(cache, "cache_path", None) is not None


def _are_calls_recorded(owner: Any, identity: Identity, kind: Kind) -> bool:
    """Whether a function with no span is known not to have been called from Python."""
    needs_c_engine = identity.annotated or isinstance(
        owner, ParallelUFuncBuilder | ParallelGUFuncBuilder
    )
    return kind in (Kind.FUNCTION, Kind.UFUNC) and (engine.NAME == "c" or not needs_c_engine)


def _definition_of(owner: Any) -> int:
    """Return a number that is the same for all the compilations of one decorated function."""
    compiler = _compiler_of(owner)
    return 0 if compiler is None else _definitions.setdefault(compiler, next(_serial_numbers))


def _library_of(file: str) -> str:
    """Return the name of the installed package that has a file, or "" if there is none."""
    folders = file.split(os.sep)
    for folder, package in itertools.pairwise(folders):
        if folder in _PACKAGE_FOLDERS:
            return package.removesuffix(".py")
    return ""


def _circumstances(frame: FrameType | None) -> dict[str, Any]:
    """Return the fields that the Python stack gives: what asked for a compilation, and where."""
    fields: dict[str, Any] = {"eager": True}
    is_inside_numba, module = True, ""
    while frame is not None:
        code = frame.f_code
        is_tool = code.co_filename.startswith(_TOOL_FOLDERS)
        is_inside_numba &= is_tool or code.co_filename.startswith(_STANDARD_LIBRARY)
        if is_inside_numba and is_tool:
            method = frame.f_locals.get("method") if code.co_name == "timed_method" else None
            if getattr(method, "__name__", code.co_name) in _LAZY_FUNCTIONS:
                fields["eager"] = False
        is_library = is_tool or _library_of(code.co_filename)
        if not (is_library or code.co_filename.startswith(_STANDARD_LIBRARY)):
            fields.setdefault("caller_file", code.co_filename)
            fields.setdefault("caller_line", frame.f_lineno or 0)
        if code.co_name == "<module>":
            module = module or str(frame.f_globals.get("__name__", ""))
        if code.co_name == "_find_and_load" and module:
            fields.setdefault("importing", module)
        frame = frame.f_back
    return fields
