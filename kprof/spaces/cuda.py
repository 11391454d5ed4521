"""The Cuda space. numba.cuda is imported, and the driver started, only when it is first used."""

import operator
import weakref
from typing import Any

from kprof.common.devices import device_and_instance
from kprof.spaces.base import Space

_NO_DEVICE_ADVICE = "Use kprof.Threads(), or set NUMBA_ENABLE_CUDASIM=1 for numba's simulator"


class Cuda(Space):
    """Queues kernels on a stream of a CUDA device.

    `stream` is a numba stream, or 0 for the default stream. If it is None, the space has its own.
    """

    memory = "Cuda"

    def __init__(self, device: int = 0, stream: Any = None) -> None:
        if not hasattr(device, "__index__"):
            raise TypeError(f"Cuda needs the number of a device first, not {device!r}")
        count, problem = _count_devices()
        if not count:
            raise RuntimeError(f"there is no CUDA device to use: {problem}. {_NO_DEVICE_ADVICE}")
        if not 0 <= device < count:
            raise ValueError(f"there is no CUDA device {device}; the last is {count - 1}")
        from kprof.spaces.gpu import streams

        self._device: int = operator.index(device)
        self._stream = streams.acquire(self._device, stream)
        self.dev_id = self._stream.dev_id
        if stream is None:
            weakref.finalize(self, streams.release, self._stream).atexit = False

    @property
    def device(self) -> int:
        return self._device

    @property
    def stream(self) -> Any:
        """The numba stream, or 0. Work queued on it runs in order with this space's kernels."""
        return self._stream.raw

    @classmethod
    def count(cls) -> int:
        return _count_devices()[0]

    def _wait(self) -> None:
        self._stream.wait()

    def __repr__(self) -> str:
        device, instance = device_and_instance(self.dev_id)
        return f"<Cuda device {device}, stream {instance}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Cuda space belongs to its process; make another where it is needed")


def _count_devices() -> tuple[int, str]:
    """Return the number of CUDA devices, and the reason to give if that is zero."""
    try:
        from kprof.spaces.gpu.package import cuda

        if cuda.is_available():
            return len(cuda.gpus), "the driver lists none"
        hint = "numba finds no CUDA compiler; pip install 'numba-cuda[cu13]'"
        problem = cuda.cuda_error() or hint
    except Exception as error:  # a broken install fails in many ways, and all mean no device
        problem = error
    return 0, (str(problem).strip().splitlines() or [repr(problem)])[0].rstrip(".: ")
