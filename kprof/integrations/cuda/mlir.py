"""Hooks for the launches and compilations of numba-cuda-mlir, numba-cuda's successor.

Its launcher is written in C++, and calls the driver itself. So the pair of events goes round the
whole launcher. At a signature's first launch, the launcher also compiles and loads the kernel,
and the start event is then recorded again once that is done.

numba-cuda-mlir does not import numba, so this module does not either.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kprof.core.backend import engine
from kprof.core.naming import default_name, source_location
from kprof.integrations.cuda import adapter, copies, driver, event_pairs, launches, state, streams
from kprof.integrations.cuda.state import thread
from kprof.tracefile import layout as fmt


class _LauncherCall:
    """A timed call of the launcher, on the stream with the handle `stream`."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.loading: str | None = None  # the symbol of a kernel that is compiled, but not loaded
        self._callbacks: list[Any] | None = None

    def watch_load(self, dispatcher: Any, symbol: str) -> None:
        """Have the launcher tell kprof when it has loaded the code that it is about to load."""
        self.loading = symbol
        if self._callbacks is None:
            self._callbacks = adapter.mlir_load_callbacks(dispatcher)
            self._callbacks.append(_on_load)

    def stop_watching(self) -> None:
        if self._callbacks is not None:
            self._callbacks.remove(_on_load)


class _ThreadState(threading.local):
    launcher: _LauncherCall | None = None
    compiling: Any = None  # the function of the innermost compilation span


_thread = _ThreadState()


def _stream_of(configuration: Any, args: Sequence[Any]) -> int:
    """Return the handle of a launch's stream. To the launcher, 0 is always the legacy stream."""
    stream = adapter.mlir_stream(configuration, args)
    return streams.handle_of(stream) if stream else streams.LEGACY


def _on_launch(call: Callable[..., Any], configuration: Any, /, *args: Any) -> Any:
    """The hook for calling `kernel[grid, block]`."""
    if launches.should_record():
        try:
            function, grid, block = adapter.mlir_launch_details(configuration)
            stream = _stream_of(configuration, args)
        except (AttributeError, KeyError, TypeError) as error:
            state.notify_once("launch", f"cannot record this numba-cuda-mlir's launches: {error!r}")
        else:
            launch = partial(call, configuration)
            return launches.record_launch(function, grid, block, stream, args, launch)
    return call(configuration, *args)


def _on_argument(call: Callable[..., Any], configuration: Any, value: Any) -> Any:
    """The hook for the method that copies an argument to the device, if it is a host array."""
    if thread.timing is not None:
        is_hint = hasattr(type(value), "to_device") and hasattr(value, "value")
        array = value.value if is_hint else value
        if adapter.is_host_array(array) and not _is_record(array):
            copies_back = adapter.mlir_copies_back(configuration)
            return launches.copy_argument(array, partial(call, configuration, value), copies_back)
    return call(configuration, value)


def _on_launcher(
    call: Callable[..., Any], configuration: Any, types: Any, args: Any, launch_values: Any = None
) -> Any:
    """The hook for the method that calls the launcher, with arguments that are on the device."""
    if (device_timing := thread.timing) is None:
        return call(configuration, types, args, launch_values)
    if not (driver.started() and driver.has_context()):
        with contextlib.suppress(Exception):  # the launcher fails likewise, and reports it
            adapter.make_mlir_context()
    records = list(filter(_is_record, args))
    launcher = _LauncherCall(_stream_of(configuration, args))
    outer, _thread.launcher = _thread.launcher, launcher
    try:
        _note_copies(records, "HtoD")
        call_args = (configuration, types, args, launch_values)
        result = event_pairs.run(device_timing, launcher.stream, 0, call, call_args)
    finally:
        _thread.launcher = outer
        launcher.stop_watching()
    if launcher.loading is not None and not device_timing.discarded:
        device_timing.discard("its kernel was compiled or loaded while it was being timed")
    _note_copies(records, "DtoH")
    return result


def _is_record(value: Any) -> bool:
    """Whether a value is one element of a structured array."""
    return isinstance(value, sys.modules["numpy"].void)


def _note_copies(records: Sequence[Any], direction: str) -> None:
    """Record the copies of records, which the launcher makes itself. They have no device time."""

    def note(size: int) -> None:
        with copies.operation(direction, 0, 0, size, streams.LEGACY):
            if device_timing := thread.timing:
                device_timing.discarded = True

    for record in records if state.should_record() else ():
        argument = launches.new_argument(record)
        argument.allocation_recorded = True  # its address is unknown, so it cannot be recorded
        launches.for_argument(argument, partial(note, record.nbytes))


def _on_compile_and_load(
    call: Callable[..., Any], dispatcher: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """The hook for the method that gives the launcher a kernel's code, which it then loads."""
    result = _compile(call, dispatcher, *args, **kwargs)
    if launcher := _thread.launcher:
        launcher.watch_load(dispatcher, result[1])
    return result


def _on_load(module: Any) -> None:
    """Finish loading the kernel in `module`, which is otherwise lazy, and then start timing it."""
    if (launcher := _thread.launcher) and launcher.loading is not None and thread.pair:
        with contextlib.suppress(driver.DriverError):  # `loading` stays set, so no time is given
            driver.load(driver.kernel_in(streams.as_int(module.handle), launcher.loading))
            event_pairs.restart(launcher.stream)
            launcher.loading = None


def _on_compile(
    call: Callable[..., Any], dispatcher: Any, /, sig: Any, *args: Any, **kwargs: Any
) -> Any:
    """The hook for the methods that compile a signature. Type inference asks for old ones too."""
    if isinstance(sig, tuple) and sig in dispatcher.overloads:
        return call(dispatcher, sig, *args, **kwargs)
    return _compile(call, dispatcher, sig, *args, **kwargs)


def _compile(call: Callable[..., Any], dispatcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of `dispatcher`'s methods, inside a compilation span."""
    function, outer = dispatcher.py_func, _thread.compiling
    # The time of kprof's generated functions, and of the compiler's own, goes to their caller.
    is_internal = (function.__module__ or "numba_cuda_mlir").startswith("numba_cuda_mlir")
    if is_internal or function is outer or not state.automatic:
        return call(dispatcher, *args, **kwargs)
    signatures_before, hits_before = adapter.mlir_signatures(dispatcher)
    span = engine.Span(fmt.COMPILE, default_name(function), 0, *source_location(function))
    span.__enter__()
    try:
        _thread.compiling = function
        return call(dispatcher, *args, **kwargs)
    finally:
        _thread.compiling = outer
        signatures, hits = adapter.mlir_signatures(dispatcher)
        if signatures == signatures_before:
            span._exit_with_flags(fmt.END_CONTINUED)  # its time counts, but not as a compilation
        else:
            span._exit_with_flags(fmt.END_CACHED if hits > hits_before else 0)


HOOKS: dict[str, Callable[..., Any]] = {
    "mlir launch": _on_launch,
    "mlir argument": _on_argument,
    "mlir launcher": _on_launcher,
    "mlir compile and load": _on_compile_and_load,
    "mlir compile": _on_compile,
}
