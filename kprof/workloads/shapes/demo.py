"""Concatenate three feature maps, scale their channels, and convert between storage formats."""

import time

import numba
import numpy as np

import kprof
from kprof.workloads.shapes import Format, Tensor, concat, convert, scale

SECONDS = 2.0
#: The formats that each step converts to, in order.
ROUTE = (Format.NC1HWC0, Format.FRACTAL_Z, Format.NCHW, Format.FRACTAL_NZ, Format.NCHW)


def main(space: kprof.Space) -> None:
    """Run the demo on `space` for about `SECONDS`, and check the result against NumPy's."""
    simulated = space.memory == "Cuda" and numba.config.ENABLE_CUDASIM
    batch, channels, side = (1, (1, 2, 1), 2) if simulated else (16, (24, 32, 4), 48)
    with kprof.region("make input"):
        random = np.random.default_rng(0)
        arrays = [random.random((batch, c, side, side), np.float32) for c in channels]
        gains, biases = random.random((2, sum(channels), 1, 1), np.float32)
        maps = [Tensor.upload("features", array, space, Format.NCHW) for array in arrays]
        gain = Tensor.upload("gain", gains.ravel(), space)
        bias = Tensor.upload("bias", biases.ravel(), space)

    def step() -> Tensor:
        with kprof.region("step"):
            y = scale(concat(maps, 1), gain, bias)
            for storage in ROUTE:
                y = convert(y, storage)
            space.fence()
            return y

    y = step()  # the first step compiles the kernels, so it does not count towards `SECONDS`
    steps = 1
    deadline = time.monotonic() + SECONDS
    while not simulated and time.monotonic() < deadline:
        y = step()
        steps += 1

    with kprof.region("check"):
        # The comparison is inexact because a device may use a fused multiply-add.
        if not np.allclose(y.data, np.concatenate(arrays, 1) * gains + biases, rtol=1e-6, atol=0):
            raise SystemExit("shapes: the result differs from NumPy's")
    route = " -> ".join(storage.name for storage in (Format.NCHW, *ROUTE))
    print(f"shapes: {y.origin_shape} float32 through {route}")
    noun = "step" if steps == 1 else "steps"
    print(f"{steps} {noun} on {type(space).__name__}; the result matches NumPy's")
