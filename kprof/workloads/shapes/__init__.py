"""Operators that infer their outputs' shapes, then allocate those and declare their bytes."""

from kprof.workloads.shapes.context import InferContext
from kprof.workloads.shapes.formats import Format, storage_shape
from kprof.workloads.shapes.layout import convert
from kprof.workloads.shapes.operator import Kind, Operator
from kprof.workloads.shapes.plain import concat, scale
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
