"""Compiling the Cuda space's kernels to PTX, which needs the CUDA compiler but no device."""

import re

from numba import types

from kprof.spaces.bodies.captures import Captures
from kprof.spaces.codegen import KernelSignature


def array(dtype, ndim=1, layout="C"):
    """Return numba's type for an array. `dtype` is the name of one of numba's types."""
    return types.Array(getattr(types, dtype), ndim, layout)


def ptx_of(function, argument_types):
    """Compile a kernel and return its PTX, after checking that every helper was inlined."""
    from numba import cuda

    ptx, _ = cuda.compile_ptx(function, types.void(*argument_types), cc=(9, 0))
    assert ".target sm_90" in ptx and ".entry" in ptx
    assert ".local" not in ptx and not re.search(r"\bcall\b", ptx), "a helper was not inlined"
    return ptx


def pattern_ptx(job, rank, body, given, outputs=()):
    """Return the PTX of each kernel of a pattern. `given` and `outputs` are numba types."""
    from numba import typeof

    from kprof.spaces.gpu.launches import KernelSources

    captures = Captures(body, rank + len(given))
    captured = [typeof(value) for value in captures.read(body)]
    shape = KernelSignature(
        job, rank, len(given), len(captured), tuple(each.ndim for each in outputs)
    )
    sources = KernelSources(shape, captures, [*outputs, *given, *captured])
    return [ptx_of(*kernel) for kernel in sources.kernels]
