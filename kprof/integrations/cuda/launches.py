"""Kernel launches, and the host arrays that numba moves for them."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.core.naming import default_name, source_of
from kprof.integrations.cuda import adapter, event_pairs, memory, state, streams
from kprof.integrations.cuda.operations import Operation
from kprof.integrations.cuda.state import thread
from kprof.tracefile import layout as fmt

Shape = tuple[int, ...]

_models: "weakref.WeakKeyDictionary[Any, engine.Span]" = weakref.WeakKeyDictionary()


class Launch:
    __slots__ = ("args", "function", "name")

    def __init__(self, name: str, function: Any, args: tuple[Any, ...]) -> None:
        self.name, self.function, self.args = name, function, args

    def parameter_of(self, array: object) -> str:
        code = getattr(self.function, "__code__", None)
        names = code.co_varnames[: code.co_argcount] if code else ()
        for name, value in zip(names, self.args, strict=False):
            if _holds(value, array):
                return str(name)
        return "argument"


class Argument:
    """A host array that was given to a kernel, and its temporary twin on the device."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.placed = False

    def place(self, address: int, size: int) -> None:
        """numba-cuda takes the twin from a pool, past its allocator, until the launch returns."""
        if not self.placed and size and state.reporting():
            memory.follow(self, "Cuda", address, size)


def wanted() -> bool:
    return not thread.covered and bool(
        (state.automatic or thread.annotation) and engine.live_epoch()
    )


def report(
    function: Any,
    grid: Shape,
    block: Shape,
    stream: Any,
    args: tuple[Any, ...],
    launch: Callable[..., Any],
) -> Any:
    """Return `launch(*args)`, as a kernel on the Cuda space."""
    annotation, outer = thread.annotation, thread.launch
    model = annotation or _model_of(function)
    manager = _launching(model, streams.current_dev_id(stream), grid, block)
    try:
        thread.annotation, thread.launch = None, Launch(model._name, function, args)
        with Operation(manager, stream, with_copies=False):
            return launch(*args)
    finally:
        thread.annotation, thread.launch = annotation, outer


@functools.lru_cache(maxsize=1024)
def _launching(
    model: engine.Span, dev_id: int, grid: Shape, block: Shape
) -> detailed_events.Detailed:
    return detailed_events.launching(on_device(model, dev_id), grid, block)


def on_device(model: engine.Span, dev_id: int) -> engine.Span:
    facts = (model._file, model._line, model._bytes, model._flops)
    return engine.Span(model._category, model._name, dev_id, *facts)


def configured(call: Callable[..., Any], configuration: Any, /, *args: Any) -> Any:
    """Stand in for the call of `kernel[grid, block]`."""
    if wanted():
        try:
            facts = adapter.launch_facts(configuration)
        except AttributeError as error:
            state.notify_once("launch", f"cannot follow this numba.cuda's launches: {error!r}")
        else:
            if not facts[-1] or hasattr(facts[-1], "handle"):  # numba refuses any other stream
                return report(*facts, args, functools.partial(call, configuration))
    return call(configuration, *args)


def at_driver(call: Callable[..., Any], *args: Any) -> Any:
    """Stand in for cuLaunchKernel(function, 3 grid sizes, 3 block sizes, shared, stream, ...)."""
    if (owner := thread.timing) is None:
        return call(*args)
    return event_pairs.run(owner, streams.handle_of(args[8]), 0, call, args)


def at_core(call: Callable[..., Any], stream: Any, config: Any, kernel: Any, *rest: Any) -> Any:
    """Stand in for cuda.core's `launch`, whose kernels are loaded lazily."""
    if (owner := thread.timing) is None:
        return call(stream, config, kernel, *rest)
    handle = streams.as_int(getattr(kernel, "handle", 0))
    args = (stream, config, kernel, *rest)
    return event_pairs.run(owner, streams.handle_of(stream), handle, call, args)


def moving(call: Callable[..., Any], hint: Any, retr: list[Any], stream: Any = 0) -> Any:
    """Stand in for the method that brings an array argument to the device, and plans its return."""
    if not adapter.is_host_array(array := hint.value) or thread.timing is None:
        return call(hint, retr, stream)
    launch = thread.launch
    argument = Argument(f"{launch.name}: {launch.parameter_of(array)}" if launch else "argument")

    def move() -> Any:
        twin = call(hint, retr, stream)
        argument.place(getattr(twin, "ptr", 0), array.nbytes)
        return twin

    planned = len(retr)
    twin = _for_argument(argument, move)
    retr[planned:] = [functools.partial(_for_argument, argument, back) for back in retr[planned:]]
    return twin


def _for_argument(argument: Argument, action: Callable[[], Any]) -> Any:
    outer, thread.argument = thread.argument, argument
    try:
        return action()
    finally:
        thread.argument = outer


def _holds(value: Any, array: object) -> bool:
    if isinstance(value, tuple):
        return any(_holds(item, array) for item in value)
    return value is array or getattr(value, "value", None) is array


def _model_of(function: Any) -> engine.Span:
    if (model := _models.get(function)) is None:
        model = engine.Span(fmt.FOR, default_name(function), 0, *source_of(function))
        _models[function] = model
    return model
