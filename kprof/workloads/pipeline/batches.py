"""`Batch`, whose samples may differ in shape, and the functions that copy batches."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

import kprof
from kprof import Space, View

Shape = tuple[int, ...]


class Batch:
    """A list of samples that have the same dtype, number of dimensions and memory space.

    `layout` names a sample's axes, as in "HWC", or is empty. `whole` is a flat view of all the
    samples if they are contiguous in one buffer, and otherwise None.
    """

    def __init__(self, samples: list[View], layout: str = "", whole: View | None = None) -> None:
        self._samples = samples
        self._whole = whole
        self._expired = False
        self.name = samples[0].label
        self.dtype = samples[0].dtype
        self.space = samples[0].space
        self.ndim = samples[0].ndim
        self.layout = layout
        self.shapes = [sample.shape for sample in samples]
        self.size = sum(sample.size for sample in samples)
        self.origins: list[str] = []  # the samples' files, if known
        self.nbytes = self.size * self.dtype.itemsize

    @classmethod
    def within(cls, buffer: View, shapes: Sequence[Shape], layout: str = "") -> Self:
        """Return a batch of samples with these shapes, packed from the start of `buffer`."""
        samples = []
        start = 0
        for shape in shapes:
            samples.append(buffer.reinterpret(shape=shape, start=start))
            start += math.prod(shape)
        return cls(samples, layout, buffer.reinterpret(shape=start, start=0))

    @property
    def samples(self) -> list[View]:
        """A view of each sample."""
        self._check_not_expired()
        return self._samples

    @property
    def whole(self) -> View | None:
        """A flat view of all the samples, or None if they are not contiguous."""
        self._check_not_expired()
        return self._whole

    @property
    def device(self) -> str:
        """Where the samples are: "cpu" or "gpu"."""
        return "gpu" if isinstance(self.space, kprof.Cuda) else "cpu"

    def __len__(self) -> int:
        return len(self.shapes)

    def expire(self) -> None:
        """Make any later use of the data an error, since the pipeline will reuse its buffer."""
        self._expired = True
        self._samples = []
        self._whole = None

    def copy_to(self, buffer: Any, *, kernel: bool = False) -> None:
        """Copy the samples, one after another, into a contiguous view or array of the same size.

        With `kernel`, the copy uses a kernel where possible, instead of `deep_copy`.
        """
        destination = as_view(buffer, "destination")
        if destination.size != self.size:
            raise ValueError(f"{self.name!r} has {self.size} elements, not {destination.size}")
        copy_batch(Batch.within(destination, self.shapes), self, kernel)

    def copy_samples(self, buffers: Sequence[Any], *, kernel: bool = False) -> None:
        """Copy each sample into the corresponding view or array. None skips that sample."""
        if len(buffers) != len(self):
            raise ValueError(
                f"{self.name!r} has {len(self)} samples, but got {len(buffers)} buffers. "
                "Give None for each sample to skip"
            )
        pairs = []
        for index, (buffer, sample) in enumerate(zip(buffers, self.samples, strict=True)):
            if buffer is None:
                continue
            destination = as_view(buffer, "destination")
            if (destination.size, destination.dtype) != (sample.size, sample.dtype):
                raise ValueError(
                    f"sample {index} of {self.name!r} has {sample.size} elements of {self.dtype}, "
                    f"not {destination.size} of {destination.dtype}"
                )
            if destination.shape != sample.shape:
                destination = destination.reinterpret(shape=sample.shape)
            pairs.append((destination, sample))
        copy_views(pairs, kernel)

    def arrays(self) -> list[np.ndarray[Any, Any]]:
        """Return a copy of each sample, as a NumPy array on the host."""
        flat = View(f"{self.name} (host)", self.size, self.dtype)
        self.copy_to(flat)
        return [sample.array for sample in Batch.within(flat, self.shapes).samples]

    def _check_not_expired(self) -> None:
        if self._expired:
            raise RuntimeError(
                f"this batch of {self.name!r} has gone back to the pipeline, which reuses its "
                "memory. Copy any data that you need before you ask for the next batch"
            )


def as_view(data: Any, label: str) -> View:
    """Return `data` as a view, wrapping an array without copying it."""
    return data if isinstance(data, View) else View.wrap(label, data)


def memory_of(space: Space) -> str:
    """Return a description of a space's memory. It is equal for spaces that share memory."""
    return f"Cuda device {space.device}" if isinstance(space, kprof.Cuda) else "the host"


def copy_batch(dst: Batch, src: Batch, kernel: bool = False) -> None:
    """Copy a batch: in one transfer if both are contiguous, or else in one for each sample."""
    if dst.whole is not None and src.whole is not None:
        copy_views([(dst.whole, src.whole)], kernel)
    else:
        copy_views(list(zip(dst.samples, src.samples, strict=True)), kernel)


def copy_views(pairs: Sequence[tuple[View, View]], kernel: bool = False) -> None:
    """Queue a copy for each (destination, source) pair, and then wait once for them all.

    With `kernel`, each copy uses a kernel where possible, instead of `deep_copy`.
    """
    with fence_on_exit() as spaces:
        for dst, src in pairs:
            # Prefer the source's stream, since work queued there may still be writing the source.
            devices = [view.space for view in (src, dst) if isinstance(view.space, kprof.Cuda)]
            spaces.update(devices[:1])
            if kernel and _try_copy_with_kernel(dst, src, devices[0] if devices else src.space):
                continue
            on_one_device = len({space.device for space in devices}) == 1
            kprof.deep_copy(dst, src, devices[0] if on_one_device else None)


@contextlib.contextmanager
def fence_on_exit() -> Iterator[set[Space]]:
    """Yield an empty set for spaces. On exit, wait for each GPU space that was added to it."""
    spaces: set[Space] = set()
    try:
        yield spaces
    finally:
        for space in spaces:
            if isinstance(space, kprof.Cuda):
                space.fence("wait for the device")


def _assign(i: int, dst: Any, src: Any) -> None:
    dst[i] = src[i]


def _try_copy_with_kernel(dst: View, src: View, space: Space) -> bool:
    """Copy `src` to `dst` with a kernel on `space`, or return False if that is not possible.

    Both must be contiguous, and in the same memory. numba has no float16 on the host.
    """
    usable = dst.dtype == src.dtype != np.float16 and memory_of(dst.space) == memory_of(src.space)
    try:
        flat_views = dst.reinterpret(shape=src.size), src.reinterpret(shape=src.size)
    except ValueError:  # not contiguous
        return False
    if not usable or (isinstance(dst.array, np.ndarray) and not dst.array.flags.writeable):
        return False
    memory = space.memory
    with kprof.copying(dst.label, src.label, src.nbytes, dst_space=memory, src_space=memory):
        kprof.parallel_for("copy", src.size, _assign, *flat_views, space=space)
    return True
