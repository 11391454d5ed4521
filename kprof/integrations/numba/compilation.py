"""Compilation, and loading from numba's cache, as spans of their own.

numba's `numba:compile` event is not enough: it leaves out ufuncs, cache loads, and the set-up
before the first compilation, all of which would then count as a kernel's run time.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from numba.core import sigutils
from numba.core.caching import Cache
from numba.core.ccallback import CFunc
from numba.core.dispatcher import LiftedLoop, LiftedWith
from numba.core.registry import CPUDispatcher
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.ufuncbuilder import GUFuncBuilder, UFuncBuilder
from numba.stencils.stencil import StencilFunc

from kprof.core.backend import engine
from kprof.integrations.numba.identity import Identity, identify
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt

Method = Callable[..., Any]


class _Compilation:
    def __init__(self, owner: Any, identity: Identity, flags: int) -> None:
        self.owner, self.identity, self.flags = owner, identity, flags
        self.span = engine.Span(fmt.COMPILE, identity.name, 0, identity.file, identity.line)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[_Compilation] = []


_thread = _Thread()


def install(patches: Patches) -> None:
    def hook(owner: type, method: str, identify_job: Method, flags: int = 0) -> None:
        patches.wrap(owner, method, lambda original: _timed(original, identify_job, flags))

    # These count as a compilation only if they add an overload. A thread may instead wait for
    # another thread's, and that is time lost to compiling, but no second compilation.
    hook(CPUDispatcher, "_compile_for_args", _for_call, fmt.END_CONTINUED)
    hook(CPUDispatcher, "compile", _if_new_signature, fmt.END_CONTINUED)
    patches.wrap(CPUDispatcher, "add_overload", _noting_overloads)
    hook(StencilFunc, "_stencil_wrapper", _always)
    hook(DUFunc, "_compile_for_argtys", _always)
    hook(CFunc, "compile", _always)
    for lifted in (LiftedLoop, LiftedWith):  # parts of a function, compiled at their first run
        hook(lifted, "compile", _if_new_signature, fmt.END_CONTINUED)
    for builder in (UFuncBuilder, GUFuncBuilder):
        hook(builder, "add", _always)
        hook(builder, "build_ufunc", _if_any_signature, fmt.END_CONTINUED)
    patches.wrap(Cache, "load_overload", _noting_hits)


@contextlib.contextmanager
def compiling(name: str, file: str, line: int) -> Iterator[Callable[[], None]]:
    """Time, as one compilation, all the generated code that the block compiles.

    The block calls what this yields if it does compile, and not just wait for another thread to.
    """
    job = _Compilation(None, Identity(name, file, line, False), fmt.END_CONTINUED)
    job.span.__enter__()
    try:
        _thread.open.append(job)
        yield lambda: setattr(job, "flags", 0)
    finally:
        _thread.open.pop()
        job.span._leave(job.flags)


def _always(owner: Any, *args: Any) -> Identity:
    return identify(owner)


def _for_call(dispatcher: Any, *args: Any) -> Identity:
    return identify(dispatcher, args)


def _if_new_signature(dispatcher: Any, signature: Any = None) -> Identity | None:
    """Type inference asks for every callee, compiled or not."""
    if signature is not None:
        arguments, _ = sigutils.normalize_signature(signature)
        if tuple(arguments) in dispatcher.overloads:
            return None
    return identify(dispatcher)


def _if_any_signature(builder: Any) -> Identity | None:
    return identify(builder) if builder._sigs else None


def _timed(method: Method, identify_job: Method, flags: int) -> Method:
    @functools.wraps(method)
    def timed(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        job = _new_job(identify_job, owner, args, flags)
        try:
            if job is None:
                return method(owner, *args, **kwargs)
            job.span.__enter__()
            try:
                _thread.open.append(job)
                return method(owner, *args, **kwargs)
            finally:
                _thread.open.pop()
                job.span._leave(job.flags)
        except BaseException as error:
            # numba trims its tracebacks for the user's sake; do not put a frame back.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    return timed


def _new_job(
    identify_job: Method, owner: Any, args: tuple[Any, ...], flags: int
) -> _Compilation | None:
    try:
        identity: Identity | None = identify_job(owner, *args)
    except Exception:  # numba is about to meet the same bad input, and will say so itself
        return None
    if identity is None:
        return None
    if _thread.open and (
        identity.internal
        or identity == _thread.open[-1].identity
        or owner is _thread.open[-1].owner
    ):
        return None  # folded into the compilation that caused it
    return _Compilation(owner, identity, flags)


def _noting_overloads(add_overload: Method) -> Method:
    @functools.wraps(add_overload)
    def add_and_note(dispatcher: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.open and _thread.open[-1].owner is dispatcher:
            _thread.open[-1].flags &= ~fmt.END_CONTINUED
        return add_overload(dispatcher, *args, **kwargs)

    return add_and_note


def _noting_hits(load_overload: Method) -> Method:
    @functools.wraps(load_overload)
    def load_and_note(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = load_overload(cache, *args, **kwargs)
        if result is not None and _thread.open:
            job = _thread.open[-1]
            code = getattr(getattr(cache, "_py_func", None), "__code__", None)
            if code and (code.co_filename, code.co_firstlineno) == job.identity[1:3]:
                job.flags |= fmt.END_CACHED
        return result

    return load_and_note
