"""The steps that every operator takes: check, infer, allocate, compute."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import kprof
from kprof.workloads.shapes.context import InferContext
from kprof.workloads.shapes.formats import storage_shape
from kprof.workloads.shapes.tensor import WORDS, Tensor


class Kind(Enum):
    REQUIRED = "a tensor"
    OPTIONAL = "a tensor or None"
    DYNAMIC = "a list of one or more tensors"

    def accepts(self, given: object) -> bool:
        if self is Kind.DYNAMIC:
            several = given if isinstance(given, list | tuple) else ()
            return bool(several) and all(isinstance(each, Tensor) for each in several)
        return isinstance(given, Tensor) or (given is None and self is Kind.OPTIONAL)


@dataclass(frozen=True)
class Operator:
    """It takes its inputs by position, and then its attributes.

    `describe` returns the outputs, without data. `compute` fills them once they have some.
    """

    name: str
    inputs: Mapping[str, Kind]
    attributes: Sequence[str]
    outputs: Sequence[str]
    describe: Callable[[InferContext], Sequence[Tensor]]
    compute: Callable[[InferContext], None]

    def infer(self, *arguments: Any) -> InferContext:
        """Work out the outputs. This needs no data, and allocates nothing."""
        try:
            context = self._bind(arguments)
            context.outputs = tuple(self.describe(context))
        except (TypeError, ValueError) as error:
            error.args = (f"{self.name}: {error}",)
            raise
        return context

    def run(self, *arguments: Any) -> tuple[Tensor, ...]:
        """Return the outputs. On a device, their kernels are queued."""
        with kprof.region(self.name):
            context = self.infer(*arguments)
            if any(tensor.view is None for tensor in context.inputs):
                raise ValueError(f"{self.name}: an input has no data; for shapes alone, use infer")
            context.allocate([f"{self.name}.{output}" for output in self.outputs])
            self.compute(context)
            return context.outputs

    def __call__(self, *arguments: Any) -> Tensor:
        """Return the first output."""
        return self.run(*arguments)[0]

    def _bind(self, arguments: Sequence[Any]) -> InferContext:
        count = len(self.inputs)
        inputs = [*arguments[:count], *[None] * (count - len(arguments))]
        if len(arguments[count:]) != len(self.attributes):
            names = ", ".join([*self.inputs, *self.attributes])
            raise TypeError(f"it takes ({names}), not {len(arguments)} arguments")
        for (name, kind), given in zip(self.inputs.items(), inputs, strict=True):
            if not kind.accepts(given):
                raise TypeError(f"{name} must be {kind.value}, not {type(given).__name__}")
        context = InferContext(inputs, attributes=arguments[count:])
        for x in context.inputs:
            if x.placement != (first := context.inputs[0].placement):
                raise ValueError(f"inputs are on {first!r} and {x.placement!r}; copy them to one")
            if x.dtype.itemsize not in WORDS:
                raise TypeError(f"elements must have 1, 2, 4 or 8 bytes, unlike {x.dtype}")
            stored = storage_shape(x.origin_shape, x.origin_format, x.storage_format)
            if x.storage_shape != stored:
                raise ValueError(
                    f"{x.origin_shape} in {x.storage_format.name} is stored as {stored}, not "
                    f"{x.storage_shape}"
                )
        return context
