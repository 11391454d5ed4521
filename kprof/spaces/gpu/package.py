"""Chooses the CUDA package behind the Cuda space, and hides the differences between packages.

The rest of kprof describes values with numba's types. numba-cuda-mlir has its own classes for the
same types, so `package_type` and `numba_type` convert between the two.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numba
import numpy as np

from kprof.integrations.cuda.adapter import MLIR, NUMBA, imported_packages


def _choose() -> str:
    """Return the package that the program uses, so that its streams and arrays work with views.

    If it has imported both or neither, prefer numba-cuda, then numba-cuda-mlir, then numba's own.
    """
    if numba.config.ENABLE_CUDASIM:
        return NUMBA
    if len(imported := imported_packages()) == 1:
        return imported[0]
    return MLIR if find_spec("numba_cuda_mlir") and not find_spec("numba_cuda") else NUMBA


IS_MLIR = _choose() == MLIR
cuda: Any = import_module(MLIR if IS_MLIR else NUMBA)
driver: Any = import_module(f"{cuda.__name__}.cudadrv.driver")
devicearray: Any = import_module(f"{cuda.__name__}.cudadrv.devicearray")

_IS_NUMBA_CUDA = not IS_MLIR and getattr(cuda, "implementation", "") == "NVIDIA"
#: The package's name, for messages.
NAME = "numba-cuda-mlir" if IS_MLIR else "numba-cuda" if _IS_NUMBA_CUDA else "numba's own target"


def _import_despite_row_stack() -> bool:
    """Let numba-cuda compile under NumPy 2.5. Return whether NumPy lacked the alias that it needs.

    Its first compilation imports a module that refers to `np.row_stack`, which NumPy 2.5 removed.
    So this imports that module now, with the alias restored for only that long.
    """
    if not _IS_NUMBA_CUDA or numba.config.ENABLE_CUDASIM or hasattr(np, "row_stack"):
        return False
    vars(np)["row_stack"] = lambda tup: np.vstack(tup)
    try:
        import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]
    return True


LACKED_ROW_STACK = _import_despite_row_stack()


def prepare_compiler() -> None:
    """Call this before compiling a device function: numba-cuda-mlir sets up only for kernels."""
    if IS_MLIR:
        import_module("numba_cuda_mlir.descriptor").mlir_target.ensure_initialized()


def overload(function: Callable[..., Any], choose: Callable[..., Any]) -> None:
    """Let kernels call `function`. `choose` takes the argument types, and returns its code."""
    if IS_MLIR:
        extending = import_module("numba_cuda_mlir.extending")
        extending.overload(function, typing_registry=extending.typing_registry)(choose)
        extending.refresh_registries()
    else:
        extending = import_module("numba.cuda.extending" if _IS_NUMBA_CUDA else "numba.extending")
        extending.overload(function, target="cuda")(choose)


def typeof(value: Any) -> Any:
    """Return numba's type for a number or a device array."""
    if IS_MLIR and isinstance(value, devicearray.DeviceNDArrayBase):
        return numba_type(value._numba_type_)
    return numba.typeof(value)


def package_type(numba_type: Any) -> Any:
    """Return the package's equivalent of one of numba's types."""
    return _convert(numba_type, numba.types, cuda.types) if IS_MLIR else numba_type


def numba_type(package_type: Any) -> Any:
    """Return numba's equivalent of one of the package's types."""
    return _convert(package_type, cuda.types, numba.types) if IS_MLIR else package_type


def _convert(value_type: Any, source: Any, target: Any) -> Any:
    """Return a type of the module `source` as one of `target`, or unchanged if that has none."""

    def convert(part: Any) -> Any:
        return _convert(part, source, target)

    if isinstance(value_type, source.Array):
        dtype, readonly = convert(value_type.dtype), not value_type.mutable
        return target.Array(dtype, value_type.ndim, value_type.layout, readonly=readonly)
    if isinstance(value_type, source.BaseTuple):
        named = getattr(value_type, "instance_class", None)
        return target.BaseTuple.from_types([convert(item) for item in value_type], named)
    if isinstance(value_type, source.Optional):
        return target.Optional(convert(value_type.type))
    if isinstance(value_type, source.Record):
        support = numba.np.numpy_support if target is numba.types else cuda.np.numpy_support
        return support.from_dtype(value_type.dtype)
    name = str(source.unliteral(value_type))
    converted = getattr(target, "boolean" if name == "bool" else name, None)
    return converted if isinstance(converted, target.Type) else value_type
