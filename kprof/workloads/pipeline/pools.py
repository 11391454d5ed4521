"""Pools of reusable buffers, so that a pipeline in a steady state allocates nothing."""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from kprof import Space, View
from kprof.workloads.pipeline.batches import Batch, Shape


class Usage(NamedTuple):
    """The memory of one output's buffers, in bytes.

    `real` is how much their latest batches filled, and `reserved` is their total size.
    """

    real: int
    reserved: int


class Pool:
    """The buffers of one output. It grows to the largest number of batches in use at once."""

    def __init__(self, label: str, space: Space) -> None:
        self._label = label
        self._space = space
        self._lock = threading.Lock()
        self._free: list[View] = []
        self._in_use: dict[Batch, View] = {}
        self._filled_bytes: dict[View, int] = {}

    def take(self, shapes: Sequence[Shape], dtype: DTypeLike, layout: str = "") -> Batch:
        """Return an uninitialized batch with these shapes, reusing a free buffer if it fits."""
        size = sum(map(math.prod, shapes))
        dtype = np.dtype(dtype)
        with self._lock:
            buffer = self._free.pop() if self._free else None
            had_free_buffer = buffer is not None
            if buffer is not None and (buffer.size < size or buffer.dtype != dtype):
                del self._filled_bytes[buffer]
                buffer = None
        if buffer is None:
            # A buffer that had to grow is likely to grow again, so its replacement gets 25% extra.
            capacity = size + size // 4 if had_free_buffer else size
            buffer = View(self._label, capacity, dtype, self._space, zeroed=False)
        batch = Batch.within(buffer, shapes, layout)
        with self._lock:
            self._in_use[batch] = buffer
            self._filled_bytes[buffer] = batch.nbytes
        return batch

    def give_back(self, batch: Batch) -> None:
        """Mark a batch's buffer as free. A batch that is not from this pool is ignored."""
        with self._lock:
            if (buffer := self._in_use.pop(batch, None)) is not None:
                self._free.append(buffer)

    def usage(self) -> Usage:
        with self._lock:
            return Usage(
                sum(self._filled_bytes.values()), sum(view.nbytes for view in self._filled_bytes)
            )
