"""Records compilation, and loading from numba's cache, as spans.

numba's `numba:compile` event is not enough: it leaves out ufuncs and cache loads, which would then
count as a kernel's run time. `startup` records the set-up before the first compilation, and
`explanations` what each compilation was for.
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
from kprof.integrations import numba_cuda_is_imported
from kprof.integrations.numba import explanations
from kprof.integrations.numba.identity import Identity, identify
from kprof.integrations.numba.startup import start_numba
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt

Method = Callable[..., Any]


class _Compilation:
    """A compilation in progress on this thread.

    `owner` is the numba object that is compiling. `flags` go into the span's end record: with
    END_CONTINUED the span adds time to its row but is not counted as a call, and END_CACHED means
    that the code was loaded from the cache.
    """

    def __init__(self, owner: Any, identity: Identity, flags: int) -> None:
        self.owner, self.identity, self.flags = owner, identity, flags
        self.span = engine.Span(fmt.COMPILE, identity.name, 0, identity.file, identity.line)

    def begin(self) -> None:
        """Note that it is in progress. The caller has entered its span, and must call `end`."""
        _thread.stack.append(self)
        explanations.begin(self.owner, self.identity)

    def end(self) -> None:
        try:
            explanations.end(bool(self.flags & fmt.END_CACHED))
        finally:
            _thread.stack.pop()
            # A row's cache hits are counted among its calls, so a span that is no call has none.
            is_call = not self.flags & fmt.END_CONTINUED
            self.span._exit_with_flags(self.flags if is_call else fmt.END_CONTINUED)


class _ThreadState(threading.local):
    """The current thread's compilations in progress, with the innermost last."""

    def __init__(self) -> None:
        self.stack: list[_Compilation] = []


_thread = _ThreadState()
_installed: set[Patches] = set()  # empty unless a recording has patched numba


def install(patches: Patches) -> None:
    """Patch each numba method that can compile. `patches.undo()` restores them."""

    def hook(owner: type, method: str, get_identity: Method, flags: int = 0) -> None:
        def start_and_identify(*args: Any) -> Any:
            if identity := get_identity(*args):
                start_numba()  # before the function's own span begins
            return identity

        patches.wrap(
            owner, method, lambda original: with_compile_span(original, start_and_identify, flags)
        )

    _installed.add(patches)
    patches.on_undo(lambda: _installed.discard(patches))
    # These count as a compilation only if they add an overload. A thread may instead wait while
    # another thread compiles: that time is recorded, but not as a second compilation.
    hook(CPUDispatcher, "_compile_for_args", _identify_call, fmt.END_CONTINUED)
    hook(CPUDispatcher, "compile", _identify_if_new_signature, fmt.END_CONTINUED)
    for dispatcher in (CPUDispatcher, LiftedLoop):
        patches.wrap(dispatcher, "add_overload", counting_overloads)
    hook(StencilFunc, "_stencil_wrapper", _identify_always)
    hook(DUFunc, "_compile_for_argtys", _identify_always)
    hook(CFunc, "compile", _identify_always)
    for lifted in (LiftedLoop, LiftedWith):  # parts of a function, compiled at their first run
        hook(lifted, "compile", _identify_if_new_signature, fmt.END_CONTINUED)
    for builder in (UFuncBuilder, GUFuncBuilder):
        hook(builder, "add", _identify_always)
        hook(builder, "build_ufunc", _identify_if_any_signature, fmt.END_CONTINUED)
    patches.wrap(Cache, "load_overload", marking_cache_hits)
    explanations.install(patches)


@contextlib.contextmanager
def compiling(name: str, file: str, line: int) -> Iterator[Callable[[], None]]:
    """Record everything that the block compiles as one compilation span, called `name`.

    This is for code that kprof generates. The block calls the yielded function if it really
    compiles. If it only waits for another thread, its time is recorded but no call is counted.
    """
    # A kernel for a GPU does not need numba's CPU compiler, which must then not be started.
    if _installed and not numba_cuda_is_imported():
        start_numba()
    compilation = _Compilation(None, Identity(name, file, line, False), fmt.END_CONTINUED)
    compilation.span.__enter__()
    try:
        compilation.begin()
        yield lambda: setattr(compilation, "flags", 0)
    finally:
        compilation.end()


def note_cache_use(outcome: str, reason: str = "") -> None:
    """Inside `compiling`, note whether the cache was "off", a "hit" or a "miss", and the `Miss`."""
    if outcome == "hit":
        _thread.stack[-1].flags |= fmt.END_CACHED
    explanations.note_cache_use(outcome, reason)


def _identify_always(owner: Any, *args: Any) -> Identity:
    return identify(owner)


def _identify_call(dispatcher: Any, *args: Any) -> Identity:
    return identify(dispatcher, args)


def _identify_if_new_signature(dispatcher: Any, signature: Any = None) -> Identity | None:
    """Return None if the signature is compiled already: type inference asks in either case."""
    if signature is not None:
        arguments, _ = sigutils.normalize_signature(signature)
        if tuple(arguments) in dispatcher.overloads:
            return None
    return identify(dispatcher)


def _identify_if_any_signature(builder: Any) -> Identity | None:
    return identify(builder) if builder._sigs else None


def with_compile_span(method: Method, get_identity: Method, flags: int) -> Method:
    """Wrap `method` in a compilation span whose end record starts out with `flags`.

    `get_identity` takes the method's positional arguments. It returns the function that is being
    compiled, or None if this call needs no span.
    """

    @functools.wraps(method)
    def timed_method(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        compilation = _new_compilation(get_identity, owner, args, flags)
        try:
            if compilation is None:
                return method(owner, *args, **kwargs)
            compilation.span.__enter__()
            try:
                compilation.begin()
                return method(owner, *args, **kwargs)
            finally:
                compilation.end()
        except BaseException as error:
            # numba shortens its tracebacks for the user, so remove this wrapper's frame too.
            if error.__traceback__ is not None:
                error.__traceback__ = error.__traceback__.tb_next
            raise

    return timed_method


def _new_compilation(
    get_identity: Method, owner: Any, args: tuple[Any, ...], flags: int
) -> _Compilation | None:
    """Return the compilation that a call of one of `owner`'s methods starts, or None."""
    try:
        identity: Identity | None = get_identity(owner, *args)
    except Exception:  # bad input, which numba is about to report itself
        return None
    if identity is None:
        return None
    if _thread.stack and (
        identity.internal
        or _is_same_function(identity, _thread.stack[-1].identity)
        or owner is _thread.stack[-1].owner
    ):
        return None  # its time counts towards the compilation that caused it
    return _Compilation(owner, identity, flags)


def _is_same_function(inner: Identity, outer: Identity) -> bool:
    """Whether `outer` stands for `inner`, as numba's wrapper of a jitclass's member does."""
    is_same_place = (inner.file, inner.line) == (outer.file, outer.line)
    return is_same_place and (inner.name == outer.name or bool(outer.call_suffix))


def counting_overloads(add_overload: Method) -> Method:
    """Wrap `add_overload`, so that the compilation that adds one is counted as a call."""

    @functools.wraps(add_overload)
    def add_and_count(dispatcher: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.stack and _thread.stack[-1].owner is dispatcher:
            _thread.stack[-1].flags &= ~fmt.END_CONTINUED
        return add_overload(dispatcher, *args, **kwargs)

    return add_and_count


def marking_cache_hits(load_overload: Method) -> Method:
    """Wrap a cache's `load_overload`, so that a hit marks the current compilation as cached."""

    @functools.wraps(load_overload)
    def load_and_mark(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = load_overload(cache, *args, **kwargs)
        if result is not None and _thread.stack:
            compilation = _thread.stack[-1]
            code = getattr(getattr(cache, "_py_func", None), "__code__", None)
            if code and (code.co_filename, code.co_firstlineno) == compilation.identity[1:3]:
                compilation.flags |= fmt.END_CACHED
        return result

    return load_and_mark
