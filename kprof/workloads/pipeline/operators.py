"""What every operator has, and the one that moves data.

An operator is a frozen description. Its results depend only on its inputs, the seed and the number
of samples before the batch, so a checkpoint need not know how far prefetching has run.
"""

from collections import deque
from typing import Any, ClassVar

import attrs
import numpy as np
from attrs import validators

from kprof import Space
from kprof.workloads.pipeline.batches import Batch, copy_batch
from kprof.workloads.pipeline.pools import Pool

TEXT = validators.instance_of(str)
FLAG = validators.instance_of(bool)


def whole(least: int) -> Any:
    """Return a validator of ints from `least` up."""

    def check(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if type(value) is not int or value < least:
            raise ValueError(f"{field.name} must be an int of at least {least}, not {value!r}")

    return check


def dtype_name(dtype: Any) -> str:
    if np.dtype(dtype).kind not in "biufc":
        raise ValueError(f"a pipeline carries numbers, not {np.dtype(dtype)}")
    return str(np.dtype(dtype).name)


@attrs.define(eq=False)
class Step:
    """One batch on its way through the stages."""

    number: int
    first: int  # how many samples came before it
    size: int  # the largest, until an external input says otherwise
    data: dict[str, Batch] = attrs.Factory(dict)


@attrs.define(eq=False)
class Stage:
    """An operator, with what one pipeline keeps for it."""

    operator: "Operator"
    space: Space  # of its kernels and its outputs
    seed: tuple[int, ...]
    prepared: Any
    pools: dict[str, Pool]
    fed: deque[Batch] | None  # for an external input


@attrs.frozen
class Operator:
    """`name` is also that of its first output. A "mixed" one reads the host and writes a GPU."""

    DEVICES: ClassVar[tuple[str, ...]] = ("cpu",)

    name: str = attrs.field(validator=TEXT)
    device: str = attrs.field(default="cpu", kw_only=True)

    @device.validator
    def _check_device(self, _: object, device: object) -> None:
        if device not in self.DEVICES:
            allowed = " or ".join(map(repr, self.DEVICES))
            raise ValueError(f"{self.name!r} runs on {allowed}, not {device!r}")

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.name,)

    def prepare(self) -> Any:
        """Return the plain data that `run` needs from outside. A checkpoint depends on it."""
        return None

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        raise NotImplementedError


@attrs.frozen
class Transform(Operator):
    """An operator that reads the output named `source`."""

    source: str = attrs.field(validator=TEXT)


@attrs.frozen
class Contiguous(Transform):
    """Gives a batch in one buffer. It copies only to gather samples, or to reach the GPU."""

    DEVICES = ("cpu", "gpu", "mixed")

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        given = step.data[self.source]
        if given.whole is not None and self.device != "mixed":
            return [given]
        batch = stage.pools[self.name].take(given.shapes, given.dtype, given.layout)
        copy_batch(batch, given)
        return [batch]
