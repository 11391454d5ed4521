"""Graphs and checkpoints as JSON. Loading runs nothing that the bytes name, and opens no file."""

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
from kprof.workloads.pipeline.operators import TEXT, Contiguous, whole
from kprof.workloads.pipeline.sources import FileReader, Uniform

_VERSION = 1
_KINDS = {
    kind.__name__: kind
    for kind in (Contiguous, Decoder, ExternalInput, FileReader, Resize, Uniform)
}


def dumps(graph: Graph) -> bytes:
    for operator in graph.operators:
        if type(operator) not in _KINDS.values():
            raise TypeError(f"{operator.name!r} cannot be saved: it is none of {list(_KINDS)}")
    return _wrapped("pipeline", attrs.asdict(graph) | {"operators": _operators(graph)})


def loads(data: bytes) -> Graph:
    """Raise ValueError unless `data` is a whole, valid graph."""
    with _unwrapped("pipeline", data) as fields:
        operators = [_KINDS[kind](**options) for kind, options in fields.pop("operators")]
        outputs = [Output(**options) for options in fields.pop("outputs")]
        return Graph(operators, outputs, **fields)


def is_loadable(data: bytes) -> bool:
    try:
        loads(data)
    except ValueError:
        return False
    return True


def fingerprint(graph: Graph, prepared: list[Any]) -> str:
    """Digest what decides the sequence. The depth does not, nor where the files are kept."""
    operators = _operators(graph)
    for _, options in operators:
        options.pop("root", None)
        options.pop("file_list", None)
    text = json.dumps([operators, graph.max_batch_size, prepared], default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


@attrs.frozen
class Checkpoint:
    fingerprint: str = attrs.field(validator=TEXT)
    seed: int = attrs.field(validator=whole(0))
    batches: int = attrs.field(validator=whole(0))
    samples: int = attrs.field(validator=whole(0))
    data: dict[str, bytes] = attrs.field(
        validator=validators.deep_mapping(TEXT, validators.instance_of(bytes))
    )

    def dumps(self) -> bytes:
        data = {key: base64.b64encode(value).decode() for key, value in self.data.items()}
        return _wrapped("checkpoint", attrs.asdict(self) | {"data": data})

    @classmethod
    def loads(cls, saved: bytes) -> Self:
        with _unwrapped("checkpoint", saved) as fields:
            encoded = fields.pop("data").items()
            data = {key: base64.b64decode(value, validate=True) for key, value in encoded}
            return cls(**fields, data=data)


def _operators(graph: Graph) -> list[tuple[str, dict[str, Any]]]:
    return [(type(each).__name__, attrs.asdict(each)) for each in graph.operators]


def _wrapped(kind: str, fields: dict[str, Any]) -> bytes:
    return json.dumps({"kind": kind, "version": _VERSION, **fields}).encode()


@contextlib.contextmanager
def _unwrapped(kind: str, data: bytes) -> Iterator[dict[str, Any]]:
    """Yield the fields. Whatever they make go wrong, in the block too, is one ValueError."""
    try:
        fields = json.loads(data)
        if (found := (fields.pop("kind"), fields.pop("version"))) != (kind, _VERSION):
            raise ValueError(f"it says that it is a {found[0]!r} of version {found[1]!r}")
        yield fields
    except Exception as error:
        problem = f"{type(error).__name__}: {error.args[0] if error.args else ''}"
        raise ValueError(f"this is not a saved {kind} of version {_VERSION} ({problem})") from error
