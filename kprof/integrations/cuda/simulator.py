"""The same events under NUMBA_ENABLE_CUDASIM=1, which has no driver and so no device times."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kprof.integrations.cuda import adapter, copies, launches, memory, state, waits
from kprof.integrations.cuda.state import thread

Call = Callable[..., Any]


def _configure(call: Call, kernel: Any, configuration: Any) -> Any:
    """The simulator throws a launch's stream away."""
    result = call(kernel, configuration)
    vars(kernel)["_kprof_stream"] = configuration[2] if len(configuration) > 2 else 0
    return result


def _launch(call: Call, kernel: Any, /, *args: Any) -> Any:
    if not (launches.wanted() and (facts := adapter.fake_launch_facts(kernel))):
        return call(kernel, *args)
    stream = vars(kernel).get("_kprof_stream", 0)
    return launches.report(*facts, stream, args, partial(call, kernel))


def _allocate(space: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if not state.reporting():
        return call(*args, **kwargs)
    thread.covered += 1  # one of these functions may call another
    try:
        array = call(*args, **kwargs)
    finally:
        thread.covered -= 1
    storage = adapter.fake_storage(array)
    address = _address(storage)
    while hasattr(storage.base, "ctypes"):  # slices keep the first array alive, and no other
        storage = storage.base
    if storage.nbytes:
        memory.follow(storage, space, address, storage.nbytes)
    return array


def _to_device(call: Call, ary: Any, stream: Any = 0, copy: bool = True, to: Any = None) -> Any:
    if to is not None or not state.reporting():
        return call(ary, stream, copy, to)
    array = _allocate("Cuda", call, ary, stream, copy, to)
    if copy:  # the simulator has allocated and copied in one step
        with _copying("HtoD", array, ary, array, stream):
            pass
    return array


def _copy_in(call: Call, array: Any, ary: Any, stream: Any = 0) -> Any:
    direction = "HtoD" if adapter.fake_storage(ary) is ary else "DtoD"
    with _copying(direction, array, ary, array, stream):
        return call(array, ary, stream)


def _copy_out(call: Call, array: Any, ary: Any = None, stream: Any = 0) -> Any:
    with _copying("DtoH", ary, array, array, stream):
        return call(array, ary, stream)


def _copying(
    direction: str, dst: Any, src: Any, array: Any, stream: Any
) -> contextlib.AbstractContextManager[Any]:
    if not (state.reporting() and array.nbytes):
        return contextlib.nullcontext()
    stream = stream or array.stream
    return copies.operation(direction, _address(dst), _address(src), array.nbytes, stream)


def _address(array: Any) -> int:
    interface = getattr(adapter.fake_storage(array), "__array_interface__", None)
    return int(interface["data"][0]) if interface else 0


@contextlib.contextmanager
def _auto_synchronize(call: Call, stream: Any) -> Iterator[Any]:
    with call(stream) as value:
        yield value
    waits.for_stream(lambda stream: None, stream)


HOOKS: dict[str, Call] = {
    "fake launch": _launch,
    "fake shape": _configure,
    "fake to_device": _to_device,
    "fake Cuda": partial(_allocate, "Cuda"),
    "fake CudaHostPinned": partial(_allocate, "CudaHostPinned"),
    "fake copy in": _copy_in,
    "fake copy out": _copy_out,
    "fake auto wait": _auto_synchronize,
}
