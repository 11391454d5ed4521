"""Kernels that the GPU tests share, so that each is compiled once.

Import this only after the stub driver, if any, is installed.
"""

from ctypes import c_int64, c_uint64

from numba import cuda

import kprof.spaces.gpu.package  # noqa: F401  (lets numba-cuda compile under NumPy 2.5)


@cuda.jit
def spin(steps, out):
    value = out[0]
    for _ in range(steps):
        value = value * 0.999 + 1.0
    out[0] = value


@cuda.jit
def scale(x, factor):
    i = cuda.grid(1)
    if i < x.size:
        x[i] *= factor


def stub_ns(name, parameters):
    """Return a kernel's duration on the stub: 1 ns for each step of `spin`, or else 100 us."""
    first = c_uint64.from_address(parameters).value
    return c_int64.from_address(first).value if "spin" in name else 100_000


def warmed_up():
    """Compile and load the kernels, and return an array for them."""
    array = cuda.to_device([1.0] * 128)
    spin[1, 1](1, array)
    scale[1, 128](array, 1.0)
    cuda.synchronize()
    return array
