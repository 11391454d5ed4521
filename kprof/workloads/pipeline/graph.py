"""`Graph`, the validated description of a pipeline. It needs no device, and opens no file."""

from collections.abc import Iterable

import attrs
from attrs import converters, validators

from kprof.workloads.pipeline.batches import Batch
from kprof.workloads.pipeline.external import ExternalInput
from kprof.workloads.pipeline.operators import (
    IS_STR,
    Contiguous,
    Operator,
    Transform,
    dtype_name,
    int_at_least,
)


@attrs.frozen
class Output:
    """An operator's output that the consumer gets, on `device`.

    If `dtype` or `ndim` is set, each batch is checked against it.
    """

    name: str = attrs.field(validator=IS_STR)
    device: str = attrs.field(default="cpu", validator=validators.in_(("cpu", "gpu")))
    dtype: str | None = attrs.field(default=None, converter=converters.optional(dtype_name))
    ndim: int | None = attrs.field(default=None, validator=validators.optional(int_at_least(0)))

    @property
    def stage(self) -> str:
        """The name of the stage that makes this output contiguous and moves it to its device."""
        return f"output {self.name}"

    def check(self, batch: Batch) -> None:
        """Raise ValueError if a batch does not have the declared `dtype` and `ndim`."""
        for key, actual in (("dtype", batch.dtype.name), ("ndim", batch.ndim)):
            declared = getattr(self, key)
            if declared not in (None, actual):
                raise ValueError(
                    f"output {self.name!r} declares {key} {declared}, but has {actual}"
                )


def _operator_tuple(operators: Iterable[Operator]) -> tuple[Operator, ...]:
    return tuple(operators)


def _output_tuple(outputs: Iterable[Output | str]) -> tuple[Output, ...]:
    return tuple(output if isinstance(output, Output) else Output(output) for output in outputs)


@attrs.frozen
class Graph:
    """The operators of a pipeline, and the outputs that its consumer gets.

    Each operator must come after the one that it reads. An output may be given by its name alone.
    Up to `depth` batches are prepared ahead of the consumer; with 0, the consumer's own thread
    prepares each batch. Without a `seed`, each pipeline picks a random one.
    """

    operators: tuple[Operator, ...] = attrs.field(
        default=(),
        converter=_operator_tuple,
        validator=validators.deep_iterable(validators.instance_of(Operator)),
    )
    outputs: tuple[Output, ...] = attrs.field(default=(), converter=_output_tuple)
    max_batch_size: int = attrs.field(default=1, validator=int_at_least(1))
    depth: int = attrs.field(default=2, validator=int_at_least(0))
    seed: int | None = attrs.field(default=None, validator=validators.optional(int_at_least(0)))

    def __attrs_post_init__(self) -> None:
        self.plan()  # raises if the graph is invalid

    @property
    def inputs(self) -> dict[str, ExternalInput]:
        """The external inputs, in the order of their names."""
        ordered = sorted(self.operators, key=lambda op: op.name)
        return {op.name: op for op in ordered if isinstance(op, ExternalInput)}

    def backend(self, name: str) -> str:
        """Return where an operator runs: "cpu", "gpu" or "mixed"."""
        devices = {operator.name: operator.device for operator in self.plan()}
        if name not in devices:
            raise KeyError(f"there is no operator {name!r}, only {list(devices)}")
        return devices[name]

    def plan(self) -> list[Operator]:
        """Return the operators in the order that they run, or raise ValueError for a bad graph.

        External inputs come first. An upload is inserted wherever a GPU operator reads host data,
        and a final stage is added for each output.
        """
        plan: list[Operator] = []
        locations: dict[str, str] = {}  # "cpu" or "gpu", for each output so far

        def add(operator: Operator) -> None:
            for name in operator.outputs:
                if name in locations:
                    raise ValueError(f"the name {name!r} is used twice")
                locations[name] = "cpu" if operator.device == "cpu" else "gpu"
            plan.append(operator)

        def location_of(source: str, reader: str, device: str) -> str:
            """Return where `source` is, after checking that `reader`, on `device`, can read it."""
            if source not in locations:
                raise ValueError(f"{reader!r} reads {source!r}, which no earlier operator gives")
            if locations[source] == "gpu" and device != "gpu":
                raise ValueError(f"{reader!r} needs device='gpu', since {source!r} is on the GPU")
            return locations[source]

        inputs_first = sorted(self.operators, key=lambda op: not isinstance(op, ExternalInput))
        for operator in inputs_first:
            if isinstance(operator, Transform):
                source = operator.source
                location = location_of(source, operator.name, operator.device)
                if location == "cpu" and operator.device == "gpu":
                    upload = Contiguous(f"upload {source}", source, device="mixed")
                    if upload not in plan:
                        add(upload)
                    operator = attrs.evolve(operator, source=upload.name)
            add(operator)
        for output in self.outputs:
            location = location_of(output.name, output.stage, output.device)
            device = output.device if location == output.device else "mixed"
            add(Contiguous(output.stage, output.name, device=device))
        return plan
