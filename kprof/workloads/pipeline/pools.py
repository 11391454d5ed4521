"""Buffers that are used again, so that a steady pipeline allocates nothing."""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from kprof import Space, View
from kprof.workloads.pipeline.batches import Batch, Shape


class Usage(NamedTuple):
    """The bytes of an output's buffers: those that their latest batches filled, and all."""

    real: int
    reserved: int


class Pool:
    """The buffers of one output. There are as many as it has had batches under way at once."""

    def __init__(self, label: str, space: Space) -> None:
        self._label, self._space = label, space
        self._lock = threading.Lock()
        self._free: list[View] = []
        self._lent: dict[Batch, View] = {}
        self._filled: dict[View, int] = {}

    def take(self, shapes: Sequence[Shape], dtype: DTypeLike, layout: str = "") -> Batch:
        size, dtype = sum(map(math.prod, shapes)), np.dtype(dtype)
        with self._lock:
            buffer = self._free.pop() if self._free else None
            grows = buffer is not None
            if buffer is not None and (buffer.size < size or buffer.dtype != dtype):
                del self._filled[buffer]
                buffer = None
        if buffer is None:  # what has grown once is likely to grow again
            buffer = View(self._label, size + size // 4 * grows, dtype, self._space, zeroed=False)
        batch = Batch.within(buffer, shapes, layout)
        with self._lock:
            self._lent[batch], self._filled[buffer] = buffer, batch.nbytes
        return batch

    def give_back(self, batch: Batch) -> None:
        """Take a batch's buffer back, if it is one of this pool's."""
        with self._lock:
            if (buffer := self._lent.pop(batch, None)) is not None:
                self._free.append(buffer)

    def usage(self) -> Usage:
        with self._lock:
            return Usage(sum(self._filled.values()), sum(view.nbytes for view in self._filled))
