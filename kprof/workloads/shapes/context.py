"""What an operator knows of one call: its inputs, attributes and outputs."""

from collections.abc import Sequence
from typing import Any, TypeVar

from kprof.workloads.shapes.formats import Shape
from kprof.workloads.shapes.tensor import Tensor

Given = Tensor | Sequence[Tensor] | None
T = TypeVar("T")


class InferContext:
    """`inputs` has an entry for each declared position: a tensor, several, or None.

    So an input has two addresses: its position and instance, and its index among those that are
    present. Each look-up gives None for what is absent or out of range. Shapes are origin shapes.
    """

    def __init__(
        self,
        inputs: Sequence[Given],
        outputs: Sequence[Tensor] = (),
        attributes: Sequence[Any] = (),
        plan: Any = None,
    ) -> None:
        self._given = inputs
        self.inputs: tuple[Tensor, ...] = ()
        for given in inputs:
            self.inputs += _instances(given)
        self.outputs = tuple(outputs)
        self.attributes = tuple(attributes)
        #: What an operator has worked out from the shapes, for its kernel.
        self.plan = plan

    def input(self, index: int) -> Any:
        """Return a value of the call by its index. The attributes come after the tensors."""
        return _at(self.inputs + self.attributes, index)

    def input_shape(self, index: int) -> Shape | None:
        return _shape(_at(self.inputs, index))

    def instances(self, position: int) -> tuple[Tensor, ...]:
        return _instances(_at(self._given, position))

    def dynamic_input(self, position: int, instance: int) -> Tensor | None:
        return _at(self.instances(position), instance)

    def dynamic_input_shape(self, position: int, instance: int) -> Shape | None:
        return _shape(self.dynamic_input(position, instance))

    def optional_input(self, position: int) -> Tensor | None:
        return self.dynamic_input(position, 0)

    def optional_input_shape(self, position: int) -> Shape | None:
        return self.dynamic_input_shape(position, 0)

    # They are found alike. It is the operator that refuses a call without a required input.
    required_input = optional_input
    required_input_shape = optional_input_shape

    def output(self, index: int) -> Tensor | None:
        return _at(self.outputs, index)

    def output_shape(self, index: int) -> Shape | None:
        return _shape(self.output(index))

    def allocate(self, labels: Sequence[str]) -> None:
        """Give each output a view."""
        self.outputs = tuple(map(Tensor.allocated, self.outputs, labels))

    @property
    def bytes(self) -> int:
        """The traffic of reading each input and writing each output once, padding included."""
        return sum(tensor.nbytes for tensor in self.inputs + self.outputs)


def _instances(given: Given) -> tuple[Tensor, ...]:
    return (given,) if isinstance(given, Tensor) else tuple(given or ())


def _at(items: Sequence[T], index: int) -> T | None:
    return items[index] if 0 <= index < len(items) else None


def _shape(tensor: Tensor | None) -> Shape | None:
    return None if tensor is None else tensor.origin_shape
