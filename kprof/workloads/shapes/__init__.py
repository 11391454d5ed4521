"""Tensor operators that infer their outputs' shapes, allocate them, and declare their traffic."""

from kprof.workloads.shapes.concat_scale import concat, scale
from kprof.workloads.shapes.context import InferContext
from kprof.workloads.shapes.conversion import convert
from kprof.workloads.shapes.formats import Format, storage_shape
from kprof.workloads.shapes.operator import Kind, Operator
from kprof.workloads.shapes.tensor import Tensor

__all__ = [
    "Format",
    "InferContext",
    "Kind",
    "Operator",
    "Tensor",
    "concat",
    "convert",
    "scale",
    "storage_shape",
]
