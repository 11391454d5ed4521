"""Batches of samples that may differ in shape, and copying them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

import kprof
from kprof import Space, View

Shape = tuple[int, ...]


class Batch:
    """Samples of one dtype and rank, in one memory. `whole` is their buffer, if they share one."""

    def __init__(self, samples: list[View], layout: str = "", whole: View | None = None) -> None:
        self._samples, self._whole, self._expired = samples, whole, False
        self.name, self.dtype, self.space = samples[0].label, samples[0].dtype, samples[0].space
        self.shapes = [sample.shape for sample in samples]
        self.ndim, self.layout = samples[0].ndim, layout
        self.size = sum(sample.size for sample in samples)
        self.origins: list[str] = []  # the samples' files, if known
        self.nbytes = self.size * self.dtype.itemsize

    @classmethod
    def within(cls, buffer: View, shapes: Sequence[Shape], layout: str = "") -> Self:
        """Lay samples end to end from the start of a buffer."""
        samples, start = [], 0
        for shape in shapes:
            samples.append(buffer.reinterpret(shape=shape, start=start))
            start += math.prod(shape)
        return cls(samples, layout, buffer.reinterpret(shape=start, start=0))

    @property
    def samples(self) -> list[View]:
        self._check()
        return self._samples

    @property
    def whole(self) -> View | None:
        self._check()
        return self._whole

    @property
    def device(self) -> str:
        return "gpu" if isinstance(self.space, kprof.Cuda) else "cpu"

    def __len__(self) -> int:
        return len(self.shapes)

    def expire(self) -> None:
        self._expired, self._samples, self._whole = True, [], None

    def copy_to(self, buffer: Any, *, kernel: bool = False) -> None:
        """Copy the samples, end to end, into a contiguous view or array of as many elements."""
        target = as_view(buffer, "destination")
        if target.size != self.size:
            raise ValueError(f"{self.name!r} has {self.size} elements, not {target.size}")
        copy_batch(Batch.within(target, self.shapes), self, kernel)

    def copy_samples(self, buffers: Sequence[Any], *, kernel: bool = False) -> None:
        """Copy each sample into its own view or array, and skip those that get None."""
        if len(buffers) != len(self):
            raise ValueError(
                f"{self.name!r} has {len(self)} samples, but got {len(buffers)} buffers. "
                "Give None for each sample to skip"
            )
        pairs = []
        for index, (buffer, sample) in enumerate(zip(buffers, self.samples, strict=True)):
            if buffer is None:
                continue
            target = as_view(buffer, "destination")
            if (target.size, target.dtype) != (sample.size, sample.dtype):
                raise ValueError(
                    f"sample {index} of {self.name!r} has {sample.size} elements of {self.dtype}, "
                    f"not {target.size} of {target.dtype}"
                )
            if target.shape != sample.shape:
                target = target.reinterpret(shape=sample.shape)
            pairs.append((target, sample))
        copy_views(pairs, kernel)

    def arrays(self) -> list[np.ndarray[Any, Any]]:
        """Return copies of the samples, on the host."""
        flat = View(f"{self.name} (host)", self.size, self.dtype)
        self.copy_to(flat)
        return [sample.array for sample in Batch.within(flat, self.shapes).samples]

    def _check(self) -> None:
        if self._expired:
            raise RuntimeError(
                f"this batch of {self.name!r} has gone back to the pipeline. Copy what you keep "
                "before asking for the next"
            )


def as_view(data: Any, label: str) -> View:
    return data if isinstance(data, View) else View.wrap(label, data)


def memory_of(space: Space) -> str:
    return f"Cuda device {space.device}" if isinstance(space, kprof.Cuda) else "the host"


def copy_batch(dst: Batch, src: Batch, kernel: bool = False) -> None:
    """One transfer if both sides are contiguous, else one for each sample."""
    if dst.whole is not None and src.whole is not None:
        copy_views([(dst.whole, src.whole)], kernel)
    else:
        copy_views(list(zip(dst.samples, src.samples, strict=True)), kernel)


def copy_views(pairs: Sequence[tuple[View, View]], kernel: bool = False) -> None:
    """Queue every copy, then wait once. `kernel` asks for a kernel wherever one could do it."""
    with finishing() as spaces:
        for dst, src in pairs:
            # The source's stream first, since work on it may still be writing.
            devices = [view.space for view in (src, dst) if isinstance(view.space, kprof.Cuda)]
            spaces.update(devices[:1])
            if not (kernel and _by_kernel(dst, src, devices[0] if devices else src.space)):
                one_device = len({space.device for space in devices}) == 1
                kprof.deep_copy(dst, src, devices[0] if one_device else None)


@contextlib.contextmanager
def finishing() -> Iterator[set[Space]]:
    """Wait at the end for the devices among the spaces that are put in the set."""
    spaces: set[Space] = set()
    try:
        yield spaces
    finally:
        for space in spaces:
            if isinstance(space, kprof.Cuda):
                space.fence("wait for the device")


def _assign(i: int, dst: Any, src: Any) -> None:
    dst[i] = src[i]


def _by_kernel(dst: View, src: View, space: Space) -> bool:
    """A kernel reaches one memory only, and numba has no float16 on the host."""
    usable = dst.dtype == src.dtype != np.float16 and memory_of(dst.space) == memory_of(src.space)
    try:
        sides = dst.reinterpret(shape=src.size), src.reinterpret(shape=src.size)
    except ValueError:  # not contiguous
        return False
    if not usable or (isinstance(dst.array, np.ndarray) and not dst.array.flags.writeable):
        return False
    memory = space.memory
    with kprof.copying(dst.label, src.label, src.nbytes, dst_space=memory, src_space=memory):
        kprof.parallel_for("copy", src.size, _assign, *sides, space=space)
    return True
