"""The steps that every operator takes: check, infer, allocate, compute."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import kprof
from kprof.workloads.shapes.context import InferContext
from kprof.workloads.shapes.formats import storage_shape
from kprof.workloads.shapes.tensor import WORDS, Tensor

MOST_REMEMBERED = 64  # forms of call, for one operator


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

    `describe` returns the outputs, without data, and may leave a `plan` in the context. `compute`
    fills them once they have some. A call like an earlier one skips the checks and `describe`.
    """

    name: str
    inputs: Mapping[str, Kind]
    attributes: Sequence[str]
    outputs: Sequence[str]
    describe: Callable[[InferContext], Sequence[Tensor]]
    compute: Callable[[InferContext], None]
    _remembered: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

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
            form = tuple(map(_form_of, arguments))
            if (known := self._remembered.get(form)) is None:
                known = self._remember(form, self.infer(*arguments))
            outputs, plan, labels = known
            count = len(self.inputs)
            context = InferContext(arguments[:count], outputs, arguments[count:], plan)
            for tensor in context.inputs:
                if tensor.view is None:
                    raise ValueError(
                        f"{self.name}: an input has no data; for shapes alone, use infer"
                    )
            context.allocate(labels)
            self.compute(context)
            return context.outputs

    def __call__(self, *arguments: Any) -> Tensor:
        """Return the first output."""
        return self.run(*arguments)[0]

    def _remember(self, form: Any, context: InferContext) -> Any:
        if len(self._remembered) >= MOST_REMEMBERED:
            self._remembered.clear()
        labels = [f"{self.name}.{output}" for output in self.outputs]
        self._remembered[form] = known = (context.outputs, context.plan, labels)
        return known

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


def _form_of(argument: object) -> Any:
    """Return what is equal for arguments that infer alike. It holds no data."""
    if type(argument) is Tensor:
        return argument.form
    if isinstance(argument, list | tuple):
        return list, *map(_form_of, argument)
    if argument is None or isinstance(argument, int | str | Enum):
        return type(argument), argument
    return object()  # never seen before
