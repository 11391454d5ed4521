"""The operators that decode images and resize them."""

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
from kprof.workloads.pipeline.batches import Batch, copy_views, fence_on_exit
from kprof.workloads.pipeline.operators import IS_BOOL, Stage, Step, Transform, int_at_least


@attrs.frozen
class Decoder(Transform):
    """Decodes image files with Pillow, to uint8 in HWC layout. `mode` is "RGB", or "L" for grey."""

    DEVICES = ("cpu", "mixed")

    mode: str = attrs.field(default="RGB", validator=validators.in_(("RGB", "L")))

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        inputs = step.data[self.source]
        decoded = []
        for index, sample in enumerate(inputs.samples):
            origin = (
                inputs.origins[index] if inputs.origins else f"sample {index} of {self.source!r}"
            )
            with _as_decode_error(origin), Image.open(io.BytesIO(sample.array.tobytes())) as image:
                pixels = np.asarray(image if image.mode == self.mode else image.convert(self.mode))
            decoded.append(View.wrap("Pillow", np.atleast_3d(pixels)))
        batch = stage.pools[self.name].take([view.shape for view in decoded], np.uint8, "HWC")
        copy_views(list(zip(batch.samples, decoded, strict=True)))
        return [batch]


@contextlib.contextmanager
def _as_decode_error(origin: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError) as error:  # Pillow raises either for a damaged file
        raise ValueError(f"{origin} cannot be decoded: {error}") from error


def resample(
    y: int, x: int, channel: int, dst: Any, src: Any, antialias: bool, rounding: float
) -> None:
    """Compute one element of `dst`, as a mean of nearby elements of `src` with triangular weights.

    `rounding` is added before the store. It is 0.5 for an integer `dst`, since the store truncates.
    """
    top, bottom, centre_y, slope_y = _filter_window(y, dst.shape[0], src.shape[0], antialias)
    left, right, centre_x, slope_x = _filter_window(x, dst.shape[1], src.shape[1], antialias)
    total = total_weight = 0.0
    for row in range(top, bottom):
        weight_y = max(1.0 - abs(row - centre_y) * slope_y, 0.0)
        for column in range(left, right):
            weight = weight_y * max(1.0 - abs(column - centre_x) * slope_x, 0.0)
            total += weight * src[row, column, channel]
            total_weight += weight
    dst[y, x, channel] = total / total_weight + rounding


def _filter_window(
    index: int, new: int, old: int, antialias: bool
) -> tuple[int, int, float, float]:
    """Return the filter's start, stop, centre and slope along one axis, in source coordinates.

    `index` is a position in the output. `new` and `old` are the output's and the source's sizes.
    """
    scale = old / new
    radius = max(scale, 1.0) if antialias else 1.0
    centre = (index + 0.5) * scale - 0.5
    start = max(int(centre - radius + 1.0), 0)
    stop = min(int(centre + radius + 1.0), old)
    return start, stop, centre, 1.0 / radius


@attrs.frozen
class Resize(Transform):
    """Resizes HWC images bilinearly. Without `antialias`, each element reads four neighbours."""

    DEVICES = ("cpu", "gpu")

    height: int = attrs.field(validator=int_at_least(1))
    width: int = attrs.field(validator=int_at_least(1))
    antialias: bool = attrs.field(default=True, validator=IS_BOOL)

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        inputs = step.data[self.source]
        if inputs.dtype.name not in ("uint8", "uint16", "float32", "float64"):
            raise TypeError(f"Resize takes uint8, uint16, float32 or float64, not {inputs.dtype}")
        if inputs.layout not in ("", "HWC"):
            raise ValueError(f"Resize takes the layout 'HWC', not {inputs.layout!r}")
        for shape in inputs.shapes:
            if len(shape) != 3 or 0 in shape:
                raise ValueError(f"Resize needs a height, a width and channels, not {shape}")
        shapes = [(self.height, self.width, shape[2]) for shape in inputs.shapes]
        batch = stage.pools[self.name].take(shapes, inputs.dtype, "HWC")
        rounding = 0.5 if inputs.dtype.kind == "u" else 0.0
        with fence_on_exit() as spaces:
            spaces.add(stage.space)
            for dst, src in zip(batch.samples, inputs.samples, strict=True):
                bytes_read = src.nbytes if self.antialias else min(src.nbytes, 4 * dst.nbytes)
                traffic = bytes_read + dst.nbytes
                args = dst, src, self.antialias, rounding
                kprof.parallel_for(
                    "resample", dst.shape, resample, *args, space=stage.space, bytes=traffic
                )
        return [batch]
