"""`Operator`, which checks the arguments, then infers, allocates and computes the outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import kprof
from kprof.workloads.shapes.context import InferContext
from kprof.workloads.shapes.formats import storage_shape
from kprof.workloads.shapes.tensor import UINT_BY_SIZE, Tensor

MAX_CACHE_ENTRIES = 64  # for each operator


class Kind(Enum):
    """The kind of a declared input. Each value describes it, for error messages."""

    REQUIRED = "a tensor"
    OPTIONAL = "a tensor or None"
    DYNAMIC = "a list of one or more tensors"

    def accepts(self, given: object) -> bool:
        """Return whether `given` is a valid argument for an input of this kind."""
        if self is Kind.DYNAMIC:
            items = given if isinstance(given, list | tuple) else ()
            return bool(items) and all(isinstance(item, Tensor) for item in items)
        return isinstance(given, Tensor) or (given is None and self is Kind.OPTIONAL)


@dataclass(frozen=True)
class Operator:
    """A function of tensors. Call it with its inputs and then its attributes, all by position.

    `describe` returns the output tensors, without data, and may store a `plan` in the context.
    `compute` fills the outputs after they have been allocated. The result of `describe` is cached:
    a call whose arguments have the same descriptions as an earlier one's skips it, and the checks.
    """

    name: str
    inputs: Mapping[str, Kind]
    attributes: Sequence[str]
    outputs: Sequence[str]
    describe: Callable[[InferContext], Sequence[Tensor]]
    compute: Callable[[InferContext], None]
    # The cache of `describe`: {the arguments' keys: (outputs, plan, the outputs' labels)}
    _remembered: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def infer(self, *arguments: Any) -> InferContext:
        """Return a context with the outputs' descriptions. It needs no data, and allocates none."""
        try:
            context = self._bind(arguments)
            context.outputs = tuple(self.describe(context))
        except (TypeError, ValueError) as error:
            error.args = (f"{self.name}: {error}",)
            raise
        return context

    def run(self, *arguments: Any) -> tuple[Tensor, ...]:
        """Compute and return all the outputs. On a device, the kernels may still be running."""
        with kprof.region(self.name):
            key = tuple(map(_cache_key, arguments))
            if (entry := self._remembered.get(key)) is None:
                entry = self._add_to_cache(key, self.infer(*arguments))
            outputs, plan, labels = entry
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
        """Run the operator, and return only its first output."""
        return self.run(*arguments)[0]

    def _add_to_cache(self, key: Any, context: InferContext) -> Any:
        if len(self._remembered) >= MAX_CACHE_ENTRIES:
            self._remembered.clear()
        labels = [f"{self.name}.{output}" for output in self.outputs]
        entry = (context.outputs, context.plan, labels)
        self._remembered[key] = entry
        return entry

    def _bind(self, arguments: Sequence[Any]) -> InferContext:
        """Check the arguments against the declared inputs, and return a context for them."""
        count = len(self.inputs)
        inputs = list(arguments[:count])
        inputs += [None] * (count - len(inputs))  # trailing optional inputs may be left out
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
            if x.dtype.itemsize not in UINT_BY_SIZE:
                raise TypeError(f"elements must have 1, 2, 4 or 8 bytes, unlike {x.dtype}")
            stored = storage_shape(x.origin_shape, x.origin_format, x.storage_format)
            if x.storage_shape != stored:
                raise ValueError(
                    f"{x.origin_shape} in {x.storage_format.name} is stored as {stored}, not "
                    f"{x.storage_shape}"
                )
        return context


def _cache_key(argument: object) -> Any:
    """Return a key that is equal for arguments that give the same outputs. It holds no data."""
    if type(argument) is Tensor:
        return argument.form
    if isinstance(argument, list | tuple):
        return list, *map(_cache_key, argument)
    if argument is None or isinstance(argument, int | str | Enum):
        return type(argument), argument
    return object()  # equal to nothing else, so such a call never hits the cache
