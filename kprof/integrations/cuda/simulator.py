"""The hooks for numba's simulator (NUMBA_ENABLE_CUDASIM=1).

They record the same events as on a device, but no device times, since there is no driver.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kprof.integrations.cuda import adapter, copies, launches, memory, state, waits
from kprof.integrations.cuda.state import thread

Call = Callable[..., Any]


def _configure(call: Call, kernel: Any, configuration: Any) -> Any:
    """The hook for `kernel[...]`. It saves the stream, which the simulator discards."""
    result = call(kernel, configuration)
    vars(kernel)["_kprof_stream"] = configuration[2] if len(configuration) > 2 else 0
    return result


def _launch(call: Call, kernel: Any, /, *args: Any) -> Any:
    """The hook for calling a simulated kernel."""
    if not (launches.should_record() and (details := adapter.simulated_launch_details(kernel))):
        return call(kernel, *args)
    stream = vars(kernel).get("_kprof_stream", 0)
    return launches.record_launch(*details, stream, args, partial(call, kernel))


def _allocate(space: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """The hook for the functions that allocate an array in the memory space `space`."""
    if not state.should_record():
        return call(*args, **kwargs)
    thread.suppressed += 1  # one of these functions may call another
    try:
        array = call(*args, **kwargs)
    finally:
        thread.suppressed -= 1
    storage = adapter.simulated_storage(array)
    address = _address(storage)
    while hasattr(storage.base, "ctypes"):  # a slice keeps only the original array alive
        storage = storage.base
    if storage.nbytes:
        memory.track(storage, space, address, storage.nbytes)
    return array


def _to_device(call: Call, ary: Any, stream: Any = 0, copy: bool = True, to: Any = None) -> Any:
    """The hook for `cuda.to_device`."""
    if to is not None or not state.should_record():
        return call(ary, stream, copy, to)
    array = _allocate("Cuda", call, ary, stream, copy, to)
    if copy:  # the simulator has allocated and copied in one step
        with _copying("HtoD", array, ary, array, stream):
            pass
    return array


def _copy_in(call: Call, array: Any, ary: Any, stream: Any = 0) -> Any:
    direction = "HtoD" if adapter.simulated_storage(ary) is ary else "DtoD"
    with _copying(direction, array, ary, array, stream):
        return call(array, ary, stream)


def _copy_out(call: Call, array: Any, ary: Any = None, stream: Any = 0) -> Any:
    with _copying("DtoH", ary, array, array, stream):
        return call(array, ary, stream)


def _copying(
    direction: str, dst: Any, src: Any, array: Any, stream: Any
) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager that records a copy of all of `array`, which is `dst` or `src`."""
    if not (state.should_record() and array.nbytes):
        return contextlib.nullcontext()
    stream = stream or array.stream
    return copies.operation(direction, _address(dst), _address(src), array.nbytes, stream)


def _address(array: Any) -> int:
    interface = getattr(adapter.simulated_storage(array), "__array_interface__", None)
    return int(interface["data"][0]) if interface else 0


@contextlib.contextmanager
def _auto_synchronize(call: Call, stream: Any) -> Iterator[Any]:
    """The hook for `stream.auto_synchronize`. It records the wait that the simulator skips."""
    with call(stream) as value:
        yield value
    waits.on_stream_wait(lambda stream: None, stream)


HOOKS: dict[str, Call] = {
    "simulated launch": _launch,
    "simulated shape": _configure,
    "simulated to_device": _to_device,
    "simulated Cuda": partial(_allocate, "Cuda"),
    "simulated CudaHostPinned": partial(_allocate, "CudaHostPinned"),
    "simulated copy in": _copy_in,
    "simulated copy out": _copy_out,
    "simulated auto wait": _auto_synchronize,
}
