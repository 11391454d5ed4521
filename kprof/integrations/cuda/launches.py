"""Hooks for kernel launches, and for the host arrays that numba copies for them."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.core.naming import default_name, source_location
from kprof.integrations.cuda import adapter, event_pairs, memory, state, streams
from kprof.integrations.cuda.operations import Operation
from kprof.integrations.cuda.state import thread
from kprof.tracefile import layout as fmt

Shape = tuple[int, ...]

# For each kernel function, a span that holds its name and source location. It is never entered.
_templates: "weakref.WeakKeyDictionary[Any, engine.Span]" = weakref.WeakKeyDictionary()


class Launch:
    """A launch in progress, which gives names to the implicit copies of its arguments."""

    __slots__ = ("args", "function", "name")

    def __init__(self, name: str, function: Any, args: tuple[Any, ...]) -> None:
        self.name, self.function, self.args = name, function, args

    def parameter_of(self, array: object) -> str:
        """Return the name of the kernel's parameter to which `array` was passed."""
        code = getattr(self.function, "__code__", None)
        names = code.co_varnames[: code.co_argcount] if code else ()
        for name, value in zip(names, self.args, strict=False):
            if _holds(value, array):
                return str(name)
        return "argument"


class Argument:
    """A host array that was passed to a kernel, and its temporary copy on the device."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.allocation_recorded = False

    def record_allocation(self, address: int, size: int) -> None:
        """Record the allocation of the device copy, unless the allocator's hook has done so.

        numba-cuda takes that memory from a pool, bypassing the hook, and frees it when the launch
        returns.
        """
        if not self.allocation_recorded and size and state.should_record():
            memory.track(self, "Cuda", address, size)


def should_record() -> bool:
    """Whether a launch by this thread should be recorded now."""
    return not thread.suppressed and bool(
        (state.automatic or thread.annotation) and engine.live_epoch()
    )


def record_launch(
    function: Any,
    grid: Shape,
    block: Shape,
    stream: Any,
    args: tuple[Any, ...],
    launch: Callable[..., Any],
) -> Any:
    """Return `launch(*args)`, recorded as a kernel span on the Cuda space."""
    annotation, outer = thread.annotation, thread.launch
    template = _template_for(function) if annotation is None else annotation
    manager = _launching(template, streams.current_dev_id(stream), grid, block)
    try:
        thread.annotation, thread.launch = None, Launch(template._name, function, args)
        with Operation(manager, stream, with_copies=False):
            return launch(*args)
    finally:
        thread.annotation, thread.launch = annotation, outer


@functools.lru_cache(maxsize=1024)
def _launching(
    template: engine.Span, dev_id: int, grid: Shape, block: Shape
) -> detailed_events.DetailedSpan:
    return detailed_events.launching(with_dev_id(template, dev_id), grid, block)


def with_dev_id(template: engine.Span, dev_id: int) -> engine.Span:
    """Return a copy of the span `template` that has the given `dev_id`."""
    return engine.Span(
        template._category,
        template._name,
        dev_id,
        template._file,
        template._line,
        template._bytes,
        template._flops,
    )


def on_launch(call: Callable[..., Any], configuration: Any, /, *args: Any) -> Any:
    """The hook for calling `kernel[grid, block]`."""
    if should_record():
        try:
            function, grid, block, stream = adapter.launch_details(configuration)
        except AttributeError as error:
            state.notify_once("launch", f"cannot record this numba.cuda's launches: {error!r}")
        else:
            if not stream or hasattr(stream, "handle"):  # numba refuses any other stream
                launch = functools.partial(call, configuration)
                return record_launch(function, grid, block, stream, args, launch)
    return call(configuration, *args)


def on_driver_launch(call: Callable[..., Any], *args: Any) -> Any:
    """The hook for `cuLaunchKernel(function, 3 grid sizes, 3 block sizes, shared, stream, ...)`."""
    if (device_timing := thread.timing) is None:
        return call(*args)
    return event_pairs.run(device_timing, streams.handle_of(args[8]), 0, call, args)


def on_core_launch(
    call: Callable[..., Any], stream: Any, config: Any, kernel: Any, *rest: Any
) -> Any:
    """The hook for cuda.core's `launch`, whose kernels are loaded lazily."""
    if (device_timing := thread.timing) is None:
        return call(stream, config, kernel, *rest)
    handle = streams.as_int(getattr(kernel, "handle", 0))
    args = (stream, config, kernel, *rest)
    return event_pairs.run(device_timing, streams.handle_of(stream), handle, call, args)


def on_array_argument(call: Callable[..., Any], hint: Any, retr: list[Any], stream: Any = 0) -> Any:
    """The hook for the `to_device` method of `cuda.In`, `cuda.Out` and `cuda.InOut`.

    That method copies an array argument to the device. It appends to `retr` the functions that copy
    it back after the launch.
    """
    if not adapter.is_host_array(hint.value) or thread.timing is None:
        return call(hint, retr, stream)
    return copy_argument(hint.value, functools.partial(call, hint, retr, stream), retr)


def new_argument(array: Any) -> Argument:
    """Return an Argument for a host array of the launch in progress."""
    launch = thread.launch
    return Argument(f"{launch.name}: {launch.parameter_of(array)}" if launch else "argument")


def copy_argument(array: Any, to_device: Callable[[], Any], retr: list[Any]) -> Any:
    """Return `to_device()`, which copies `array` and appends to `retr` what will copy it back.

    All those copies are recorded as implicit ones of the launch in progress.
    """
    argument = new_argument(array)

    def copy_to_device() -> Any:
        device_array = to_device()
        argument.record_allocation(getattr(device_array, "ptr", 0), array.nbytes)
        return device_array

    first_new = len(retr)
    device_array = for_argument(argument, copy_to_device)
    retr[first_new:] = [
        functools.partial(for_argument, argument, copy_back) for copy_back in retr[first_new:]
    ]
    return device_array


def for_argument(argument: Argument, action: Callable[[], Any]) -> Any:
    """Return `action()`, with its copies and allocations attributed to `argument`."""
    outer, thread.argument = thread.argument, argument
    try:
        return action()
    finally:
        thread.argument = outer


def _holds(value: Any, array: object) -> bool:
    """Whether a kernel argument is `array`, or is a tuple or a hint that contains it."""
    if isinstance(value, tuple):
        return any(_holds(item, array) for item in value)
    return value is array or getattr(value, "value", None) is array


def _template_for(function: Any) -> engine.Span:
    if (template := _templates.get(function)) is None:
        template = engine.Span(fmt.FOR, default_name(function), 0, *source_location(function))
        _templates[function] = template
    return template
