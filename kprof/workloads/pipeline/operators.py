"""The base classes of operators, the state that they run with, and `Contiguous`.

An operator is an immutable description. Its results depend only on its inputs, the seed, and the
number of samples before the batch. So a checkpoint need not record how far prefetching has run.
"""

from collections import deque
from typing import Any, ClassVar

import attrs
import numpy as np
from attrs import validators

from kprof import Space
from kprof.workloads.pipeline.batches import Batch, copy_batch
from kprof.workloads.pipeline.pools import Pool

IS_STR = validators.instance_of(str)
IS_BOOL = validators.instance_of(bool)


def int_at_least(minimum: int) -> Any:
    """Return an attrs validator that accepts only ints of at least `minimum`."""

    def check(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if type(value) is not int or value < minimum:
            raise ValueError(f"{field.name} must be an int of at least {minimum}, not {value!r}")

    return check


def dtype_name(dtype: Any) -> str:
    """Return the name of a dtype, or raise ValueError if it is not numeric."""
    if np.dtype(dtype).kind not in "biufc":
        raise ValueError(f"a pipeline carries numbers, not {np.dtype(dtype)}")
    return str(np.dtype(dtype).name)


@attrs.define(eq=False)
class Step:
    """One batch's state as it goes through the stages."""

    number: int
    first_sample: int  # the number of samples in all earlier batches
    size: int  # the number of samples: the graph's maximum, unless an external input sets it
    data: dict[str, Batch] = attrs.Factory(dict)  # the outputs so far, by name


@attrs.define(eq=False)
class Stage:
    """An operator, together with the state that one pipeline keeps for it."""

    operator: "Operator"
    space: Space  # where its kernels run and its outputs are allocated
    seed: tuple[int, ...]
    prepared: Any  # the result of `Operator.prepare`
    pools: dict[str, Pool]  # by output name
    input_queue: deque[Batch] | None  # for an external input, the batches that have been fed


@attrs.frozen
class Operator:
    """The base class of operators. `name` is also the name of its first output.

    `device` is "cpu", "gpu", or "mixed" for one that reads from the host and writes to a GPU.
    `DEVICES` lists those that a subclass supports.
    """

    DEVICES: ClassVar[tuple[str, ...]] = ("cpu",)

    name: str = attrs.field(validator=IS_STR)
    device: str = attrs.field(default="cpu", kw_only=True)

    @device.validator
    def _check_device(self, _: object, device: object) -> None:
        if device not in self.DEVICES:
            allowed = " or ".join(map(repr, self.DEVICES))
            raise ValueError(f"{self.name!r} runs on {allowed}, not {device!r}")

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the batches that `run` returns."""
        return (self.name,)

    def prepare(self) -> Any:
        """Return any outside data that `run` needs, such as a list of files.

        It is called once for each pipeline. The result becomes `Stage.prepared`, and is part of a
        checkpoint's fingerprint.
        """
        return None

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        """Process one batch, and return a `Batch` for each of `outputs`."""
        raise NotImplementedError


@attrs.frozen
class Transform(Operator):
    """An operator that reads the output named `source`."""

    source: str = attrs.field(validator=IS_STR)


@attrs.frozen
class Contiguous(Transform):
    """Outputs its input in one buffer. It copies only to gather samples, or to upload them."""

    DEVICES = ("cpu", "gpu", "mixed")

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        inputs = step.data[self.source]
        if inputs.whole is not None and self.device != "mixed":
            return [inputs]
        batch = stage.pools[self.name].take(inputs.shapes, inputs.dtype, inputs.layout)
        copy_batch(batch, inputs)
        return [batch]
