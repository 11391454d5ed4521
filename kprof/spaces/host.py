"""The spaces that run on the host."""

import operator

import numba

from kprof.common.devices import SERIAL, device_id
from kprof.spaces.base import Space


class Serial(Space):
    """Runs kernels on the calling thread, in order."""

    def __init__(self) -> None:
        self.dev_id = SERIAL

    @classmethod
    def count(cls) -> int:
        return 1

    def __repr__(self) -> str:
        return "Serial()"


class Threads(Space):
    """Runs kernels on `n` threads of numba's pool; by default, on `numba.get_num_threads()`."""

    def __init__(self, n: int | None = None) -> None:
        if n is not None:
            if not hasattr(n, "__index__"):
                raise TypeError(f"Threads needs a whole number of threads, not {n!r}")
            n = operator.index(n)
            pool_size = numba.config.NUMBA_NUM_THREADS
            if not 1 <= n <= pool_size:
                raise ValueError(
                    f"Threads({n}): n must be from 1 to {pool_size}, the size of numba's pool. To "
                    "enlarge that, set NUMBA_NUM_THREADS before the program starts"
                )
        self._n = n
        self.dev_id = device_id("Threads", instance=1 + (n or 0))

    @property
    def n(self) -> int:
        """The number of threads that a launch from this thread would use."""
        return self._n or int(numba.get_num_threads())

    @classmethod
    def count(cls) -> int:
        return 1

    def __repr__(self) -> str:
        return f"Threads({self._n or ''})"


DEFAULT_SPACE = Threads()
