"""`InferContext`: the inputs, attributes and outputs of one call of an operator."""

from collections.abc import Sequence
from typing import Any, TypeVar

from kprof.workloads.shapes.formats import Shape
from kprof.workloads.shapes.tensor import Tensor

InputValue = Tensor | Sequence[Tensor] | None
T = TypeVar("T")


class InferContext:
    """The arguments and results of one call of an operator.

    The argument `inputs` has one entry for each input that the operator declares. An entry is a
    tensor, a list of tensors (for a dynamic input), or None (for an absent optional input). The
    attribute `inputs` is the flat tuple of the tensors that are present.

    So a tensor can be looked up in two ways: by its `index` in the flat tuple, or by its declared
    `position` and its `instance` within that position. Every look-up returns None for something
    that is absent or out of range. All shapes returned are origin shapes.
    """

    def __init__(
        self,
        inputs: Sequence[InputValue],
        outputs: Sequence[Tensor] = (),
        attributes: Sequence[Any] = (),
        plan: Any = None,
    ) -> None:
        self._inputs_by_position = inputs
        self.inputs: tuple[Tensor, ...] = ()
        for value in inputs:
            self.inputs += _instances(value)
        self.outputs = tuple(outputs)
        self.attributes = tuple(attributes)
        #: Whatever the operator's `describe` function has computed for its `compute` function.
        self.plan = plan

    def input(self, index: int) -> Any:
        """Return an argument by its flat index. The attributes are numbered after the tensors."""
        return _item_or_none(self.inputs + self.attributes, index)

    def input_shape(self, index: int) -> Shape | None:
        return _shape_or_none(_item_or_none(self.inputs, index))

    def instances(self, position: int) -> tuple[Tensor, ...]:
        """Return all the tensors that were passed at a declared position."""
        return _instances(_item_or_none(self._inputs_by_position, position))

    def dynamic_input(self, position: int, instance: int) -> Tensor | None:
        return _item_or_none(self.instances(position), instance)

    def dynamic_input_shape(self, position: int, instance: int) -> Shape | None:
        return _shape_or_none(self.dynamic_input(position, instance))

    def optional_input(self, position: int) -> Tensor | None:
        return self.dynamic_input(position, 0)

    def optional_input_shape(self, position: int) -> Shape | None:
        return self.dynamic_input_shape(position, 0)

    # The look-up is the same. `Operator` checks that a required input is present.
    required_input = optional_input
    required_input_shape = optional_input_shape

    def output(self, index: int) -> Tensor | None:
        return _item_or_none(self.outputs, index)

    def output_shape(self, index: int) -> Shape | None:
        return _shape_or_none(self.output(index))

    def allocate(self, labels: Sequence[str]) -> None:
        """Allocate memory for each output, with one of `labels` each."""
        self.outputs = tuple(map(Tensor.allocated, self.outputs, labels))

    @property
    def bytes(self) -> int:
        """The bytes moved by reading each input and writing each output once, with padding."""
        return sum(tensor.nbytes for tensor in self.inputs + self.outputs)


def _instances(value: InputValue) -> tuple[Tensor, ...]:
    if value is None:
        return ()
    return (value,) if isinstance(value, Tensor) else tuple(value)


def _item_or_none(items: Sequence[T], index: int) -> T | None:
    return items[index] if 0 <= index < len(items) else None


def _shape_or_none(tensor: Tensor | None) -> Shape | None:
    return None if tensor is None else tensor.origin_shape
