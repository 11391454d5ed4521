"""Saving graphs and checkpoints as JSON. Loading runs no code from the data, and opens no file."""

import base64
import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any, Self

import attrs
from attrs import validators

from kprof.workloads.pipeline.external import ExternalInput
from kprof.workloads.pipeline.graph import Graph, Output
from kprof.workloads.pipeline.images import Decoder, Resize
from kprof.workloads.pipeline.operators import IS_STR, Contiguous, int_at_least
from kprof.workloads.pipeline.sources import FileReader, Uniform

_VERSION = 1
_OPERATOR_TYPES = {
    kind.__name__: kind
    for kind in (Contiguous, Decoder, ExternalInput, FileReader, Resize, Uniform)
}


def dumps(graph: Graph) -> bytes:
    """Serialize a graph. Raise TypeError if it has an operator of a type that is not built in."""
    for operator in graph.operators:
        if type(operator) not in _OPERATOR_TYPES.values():
            known = list(_OPERATOR_TYPES)
            raise TypeError(f"{operator.name!r} cannot be saved: its type is not one of {known}")
    return _encode("pipeline", attrs.asdict(graph) | {"operators": _operator_fields(graph)})


def loads(data: bytes) -> Graph:
    """Return the graph that `dumps` saved. Raise ValueError unless `data` is complete and valid."""
    with _decoding("pipeline", data) as fields:
        operators = [_OPERATOR_TYPES[kind](**options) for kind, options in fields.pop("operators")]
        outputs = [Output(**options) for options in fields.pop("outputs")]
        return Graph(operators, outputs, **fields)


def is_loadable(data: bytes) -> bool:
    """Return whether `loads(data)` would succeed."""
    try:
        loads(data)
    except ValueError:
        return False
    return True


def fingerprint(graph: Graph, prepared: list[Any]) -> str:
    """Return a hash of what determines the sequence of batches, apart from the seed.

    `prepared` has each stage's `Stage.prepared`. The depth and the files' location are left out.
    """
    operators = _operator_fields(graph)
    for _, options in operators:
        options.pop("root", None)
        options.pop("file_list", None)
    text = json.dumps([operators, graph.max_batch_size, prepared], default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


@attrs.frozen
class Checkpoint:
    """A pipeline's position: the batches and samples delivered, with the caller's own `data`."""

    fingerprint: str = attrs.field(validator=IS_STR)
    seed: int = attrs.field(validator=int_at_least(0))
    batches: int = attrs.field(validator=int_at_least(0))
    samples: int = attrs.field(validator=int_at_least(0))
    data: dict[str, bytes] = attrs.field(
        validator=validators.deep_mapping(IS_STR, validators.instance_of(bytes))
    )

    def dumps(self) -> bytes:
        data = {key: base64.b64encode(value).decode() for key, value in self.data.items()}
        return _encode("checkpoint", attrs.asdict(self) | {"data": data})

    @classmethod
    def loads(cls, saved: bytes) -> Self:
        with _decoding("checkpoint", saved) as fields:
            encoded = fields.pop("data").items()
            data = {key: base64.b64decode(value, validate=True) for key, value in encoded}
            return cls(**fields, data=data)


def _operator_fields(graph: Graph) -> list[tuple[str, dict[str, Any]]]:
    return [(type(operator).__name__, attrs.asdict(operator)) for operator in graph.operators]


def _encode(kind: str, fields: dict[str, Any]) -> bytes:
    return json.dumps({"kind": kind, "version": _VERSION, **fields}).encode()


@contextlib.contextmanager
def _decoding(kind: str, data: bytes) -> Iterator[dict[str, Any]]:
    """Yield the saved fields. Any exception, including one from the block, becomes ValueError."""
    try:
        fields = json.loads(data)
        saved_kind, version = fields.pop("kind"), fields.pop("version")
        if (saved_kind, version) != (kind, _VERSION):
            raise ValueError(f"it is a {saved_kind!r} of version {version!r}")
        yield fields
    except Exception as error:
        problem = f"{type(error).__name__}: {error.args[0] if error.args else ''}"
        raise ValueError(f"this is not a saved {kind} of version {_VERSION} ({problem})") from error
