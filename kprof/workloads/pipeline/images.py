"""Decoding images, and resizing them on any space."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
from attrs import validators
from PIL import Image

import kprof
from kprof import View
from kprof.workloads.pipeline.batches import Batch, copy_views, finishing
from kprof.workloads.pipeline.operators import FLAG, Stage, Step, Transform, whole


@attrs.frozen
class Decoder(Transform):
    """Decodes what Pillow reads, to HWC bytes. `mode` is "RGB", or "L" for grey."""

    DEVICES = ("cpu", "mixed")

    mode: str = attrs.field(default="RGB", validator=validators.in_(("RGB", "L")))

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        given, decoded = step.data[self.source], []
        for index, sample in enumerate(given.samples):
            origin = given.origins[index] if given.origins else f"sample {index} of {self.source!r}"
            with _blaming(origin), Image.open(io.BytesIO(sample.array.tobytes())) as image:
                pixels = np.asarray(image if image.mode == self.mode else image.convert(self.mode))
            decoded.append(View.wrap("Pillow", np.atleast_3d(pixels)))
        batch = stage.pools[self.name].take([each.shape for each in decoded], np.uint8, "HWC")
        copy_views(list(zip(batch.samples, decoded, strict=True)))
        return [batch]


@contextlib.contextmanager
def _blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError) as error:  # Pillow has both for damaged files
        raise ValueError(f"{origin} cannot be decoded: {error}") from error


def resample(
    y: int, x: int, channel: int, dst: Any, src: Any, antialias: bool, rounding: float
) -> None:
    """One element: the mean of its neighbours in `src`, under a triangular filter."""
    top, bottom, middle, fall = _neighbours(y, dst.shape[0], src.shape[0], antialias)
    left, right, centre, slope = _neighbours(x, dst.shape[1], src.shape[1], antialias)
    total = weights = 0.0
    for row in range(top, bottom):
        down = max(1.0 - abs(row - middle) * fall, 0.0)
        for column in range(left, right):
            weight = down * max(1.0 - abs(column - centre) * slope, 0.0)
            total += weight * src[row, column, channel]
            weights += weight
    dst[y, x, channel] = total / weights + rounding


def _neighbours(index: int, new: int, old: int, antialias: bool) -> tuple[int, int, float, float]:
    """Return the range that the filter covers along one axis, its centre and its slope."""
    scale = old / new
    reach = max(scale, 1.0) if antialias else 1.0
    centre = (index + 0.5) * scale - 0.5
    start, stop = max(int(centre - reach + 1.0), 0), min(int(centre + reach + 1.0), old)
    return start, stop, centre, 1.0 / reach


@attrs.frozen
class Resize(Transform):
    """Resizes HWC images bilinearly. Without `antialias`, each element reads four neighbours."""

    DEVICES = ("cpu", "gpu")

    height: int = attrs.field(validator=whole(1))
    width: int = attrs.field(validator=whole(1))
    antialias: bool = attrs.field(default=True, validator=FLAG)

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        given = step.data[self.source]
        if given.dtype.name not in ("uint8", "uint16", "float32", "float64"):
            raise TypeError(f"Resize takes uint8, uint16, float32 or float64, not {given.dtype}")
        if given.layout not in ("", "HWC"):
            raise ValueError(f"Resize takes the layout 'HWC', not {given.layout!r}")
        for shape in given.shapes:
            if len(shape) != 3 or 0 in shape:
                raise ValueError(f"Resize needs a height, a width and channels, not {shape}")
        shapes = [(self.height, self.width, shape[2]) for shape in given.shapes]
        batch = stage.pools[self.name].take(shapes, given.dtype, "HWC")
        options = self.antialias, 0.5 * (given.dtype.kind == "u")
        with finishing() as spaces:
            spaces.add(stage.space)
            for dst, src in zip(batch.samples, given.samples, strict=True):
                read = src.nbytes if self.antialias else min(src.nbytes, 4 * dst.nbytes)
                args, moved = (dst, src, *options), read + dst.nbytes
                kprof.parallel_for(
                    "resample", dst.shape, resample, *args, space=stage.space, bytes=moved
                )
        return [batch]
