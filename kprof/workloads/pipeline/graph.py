"""What a pipeline is to do, checked and planned. A graph needs no device, and opens no file."""

from collections.abc import Iterable

import attrs
from attrs import converters, validators

from kprof.workloads.pipeline.batches import Batch
from kprof.workloads.pipeline.external import ExternalInput
from kprof.workloads.pipeline.operators import (
    TEXT,
    Contiguous,
    Operator,
    Transform,
    dtype_name,
    whole,
)


@attrs.frozen
class Output:
    """Data for the consumer. A declared `dtype` or `ndim` is checked for each batch."""

    name: str = attrs.field(validator=TEXT)
    device: str = attrs.field(default="cpu", validator=validators.in_(("cpu", "gpu")))
    dtype: str | None = attrs.field(default=None, converter=converters.optional(dtype_name))
    ndim: int | None = attrs.field(default=None, validator=validators.optional(whole(0)))

    @property
    def stage(self) -> str:
        return f"output {self.name}"

    def check(self, batch: Batch) -> None:
        for key, found in (("dtype", batch.dtype.name), ("ndim", batch.ndim)):
            if (declared := getattr(self, key)) not in (None, found):
                raise ValueError(f"output {self.name!r} declares {key} {declared}, but has {found}")


def _operators(operators: Iterable[Operator]) -> tuple[Operator, ...]:
    return tuple(operators)


def _outputs(outputs: Iterable[Output | str]) -> tuple[Output, ...]:
    return tuple(each if isinstance(each, Output) else Output(each) for each in outputs)


@attrs.frozen
class Graph:
    """Operators, each after the one that it reads, and outputs.

    Up to `depth` batches are made ahead of the consumer; with 0, it makes each itself. With no
    `seed`, each pipeline draws its own.
    """

    operators: tuple[Operator, ...] = attrs.field(
        default=(),
        converter=_operators,
        validator=validators.deep_iterable(validators.instance_of(Operator)),
    )
    outputs: tuple[Output, ...] = attrs.field(default=(), converter=_outputs)
    max_batch_size: int = attrs.field(default=1, validator=whole(1))
    depth: int = attrs.field(default=2, validator=whole(0))
    seed: int | None = attrs.field(default=None, validator=validators.optional(whole(0)))

    def __attrs_post_init__(self) -> None:
        self.plan()

    @property
    def inputs(self) -> dict[str, ExternalInput]:
        """The external inputs, in the order of their names."""
        ordered = sorted(self.operators, key=lambda each: each.name)
        return {each.name: each for each in ordered if isinstance(each, ExternalInput)}

    def backend(self, name: str) -> str:
        """Return where an operator runs: "cpu", "gpu" or "mixed"."""
        devices = {each.name: each.device for each in self.plan()}
        if name not in devices:
            raise KeyError(f"there is no operator {name!r}, only {list(devices)}")
        return devices[name]

    def plan(self) -> list[Operator]:
        """Return the stages: inputs first, with the uploads and the outputs' own put in."""
        plan: list[Operator] = []
        places: dict[str, str] = {}

        def add(operator: Operator) -> None:
            for name in operator.outputs:
                if name in places:
                    raise ValueError(f"the name {name!r} is used twice")
                places[name] = "cpu" if operator.device == "cpu" else "gpu"
            plan.append(operator)

        def place_of(source: str, reader: str, device: str) -> str:
            if source not in places:
                raise ValueError(f"{reader!r} reads {source!r}, which no earlier operator gives")
            if places[source] == "gpu" != device:
                raise ValueError(f"{reader!r} needs device='gpu', since {source!r} is on the GPU")
            return places[source]

        for each in sorted(self.operators, key=lambda each: not isinstance(each, ExternalInput)):
            if isinstance(each, Transform):
                place = place_of(each.source, each.name, each.device)
                if (place, each.device) == ("cpu", "gpu"):
                    upload = Contiguous(f"upload {each.source}", each.source, device="mixed")
                    if upload not in plan:
                        add(upload)
                    each = attrs.evolve(each, source=upload.name)
            add(each)
        for output in self.outputs:
            stays = place_of(output.name, output.stage, output.device) == output.device
            add(Contiguous(output.stage, output.name, device=output.device if stays else "mixed"))
        return plan
