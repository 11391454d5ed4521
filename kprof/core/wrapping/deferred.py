"""Timing work that a call only prepares: a generator, coroutine or context manager that it returns.

A plain function around a generator function, as most decorators make, returns in microseconds. The
work comes later, when the program uses the result.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from kprof.core.annotations import Annotation
from kprof.core.backend import engine
from kprof.core.wrapping import function_wrappers as wrappers
from kprof.tracefile import layout as fmt

_MAX_CALLABLES = 100  # a mock object has an endless chain of `__wrapped__`
_CONTEXT_MANAGERS = (contextlib.AbstractContextManager, contextlib.AbstractAsyncContextManager)


def may_defer(target: Any) -> bool:
    """Whether `target` wraps a generator or coroutine function, and so may return its result."""
    found = [target]
    for index, value in enumerate(found):  # breadth first: the list grows as the loop runs
        if index == _MAX_CALLABLES:
            break
        if isinstance(value, types.FunctionType) and (
            wrappers.template_for(value.__code__) is not wrappers.FUNCTION
            or inspect.iscoroutinefunction(value)  # marked with `inspect.markcoroutinefunction`
        ):
            return True
        found += filter(callable, _inner_values(value))
    return False


def _inner_values(value: Any) -> Iterator[Any]:
    """Yield the values to which a callable may pass its calls."""
    if isinstance(value, types.MethodType):
        yield value.__func__
    elif isinstance(value, functools.partial):
        yield value.func
    elif isinstance(value, types.FunctionType):
        if hasattr(value, "__wrapped__"):
            yield value.__wrapped__
            return
        for cell in value.__closure__ or ():  # a decorator without `functools.wraps`
            with contextlib.suppress(ValueError):  # the variable has no value yet
                if type(cell.cell_contents) is types.FunctionType:
                    yield cell.cell_contents
    else:
        if type(type(value).__call__) is types.FunctionType:
            yield type(value).__call__
        attributes = getattr(value, "__dict__", {})
        yield from (item for item in attributes.values() if type(item) is types.FunctionType)


def call(span: Annotation, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` in `span`. If its result has work left to do, time that as well.

    That work then counts as the call, and the making of the result only adds time to it.
    """
    if not engine.live_epoch():
        return function(*args, **kwargs)
    flags = 0
    span.__enter__()
    try:
        result = function(*args, **kwargs)
        # The span that is open has declared the bytes and flops already.
        undeclared = Annotation(span._category, span._name, span._dev_id, span._file, span._line)
        # A result that is also held elsewhere, as in a cache, must stay as it is: discarding a
        # wrapper would close it. `undeclared` has just one reference, to compare with.
        is_shared = sys.getrefcount(result) > sys.getrefcount(undeclared)
        if not is_shared and (timed := _timed(undeclared, result)) is not None:
            flags, result = fmt.END_CONTINUED, timed
        elif span._check_result:
            span._check_result(result)
        return result
    finally:
        span._exit_with_flags(flags)


def create(span: Annotation, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, which is known to only create a generator or coroutine, and time that."""
    return _timed(span, function(*args, **kwargs))


def _timed(span: Annotation, result: Any) -> Any:
    """Return a timed equivalent of `result`, or None if it has no work left to do."""
    if isinstance(result, _CONTEXT_MANAGERS):
        # Those from `contextlib.contextmanager` hold a generator, and make more with `func`.
        attributes = getattr(result, "__dict__", {})
        if "func" not in attributes or not (timed := _timed(span, attributes.get("gen"))):
            return None
        attributes.update(gen=timed, func=functools.partial(call, span, attributes["func"]))
        return result
    is_started = False
    if type(result) is types.GeneratorType and result.gi_frame and not result.gi_running:
        code, is_started = result.gi_code, result.gi_suspended
    elif type(result) is types.CoroutineType and result.cr_frame and not result.cr_suspended:
        code = result.cr_code
    elif type(result) is types.AsyncGeneratorType and result.ag_frame:
        code = result.ag_code
    else:
        return None
    handover = _Handover(_Resumed(result) if is_started else result)
    timed = wrappers.wrap_callable(wrappers.template_for(code), span, handover, code)()
    timed.__name__, timed.__qualname__ = result.__name__, result.__qualname__
    if is_started:
        next(timed)
    return timed


class _Handover:
    """Gives a generator or coroutine to its wrapper, when the wrapper starts and calls this."""

    def __init__(self, result: Any) -> None:
        self._held = [result]

    def __call__(self) -> Any:
        return self._held.pop()

    def __del__(self) -> None:
        # If the wrapper never started, it has given any "never awaited" warning that is due.
        if self._held and type(self._held[0]) is types.CoroutineType:
            self._held[0].close()


class _Resumed:
    """A generator that has started. It ignores the first `send`, which starts its wrapper."""

    def __init__(self, generator: "types.GeneratorType[Any, Any, Any]") -> None:
        self._generator, self.throw = generator, generator.throw
        self._has_ignored = False

    def send(self, value: Any) -> Any:
        if self._has_ignored:
            return self._generator.send(value)
        self._has_ignored = True
        return None
