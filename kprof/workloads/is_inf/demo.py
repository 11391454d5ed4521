"""Find the infinities in gradients of three dtypes, and time `numpy.isinf` for comparison."""

import time

import ml_dtypes
import numba
import numpy as np

import kprof
from kprof.workloads.is_inf import any_inf, is_inf
from kprof.workloads.shapes import Tensor

SECONDS = 2.0
DTYPES = (np.float16, np.float32, ml_dtypes.bfloat16)


def main(space: kprof.Space) -> None:
    """Run the demo on `space` for about `SECONDS`, and check each result against NumPy's."""
    simulated = space.memory == "Cuda" and numba.config.ENABLE_CUDASIM
    shape = (7, 33) if simulated else (2001, 2049)  # so that the last block is a partial one
    with kprof.region("make input"):
        random = np.random.default_rng(0)
        values = random.standard_normal(shape, np.float32)
        values.flat[random.choice(values.size, 30, replace=False)] = [np.inf, -np.inf, np.nan] * 10
        arrays = [values.astype(dtype) for dtype in DTYPES]
        tensors = [Tensor.upload(f"{array.dtype} gradient", array, space) for array in arrays]

    def step() -> None:
        for x, array in zip(tensors, arrays, strict=True):
            y, workspace = is_inf.run(x)
            overflowed = any_inf(workspace)
            with kprof.kernel(f"numpy.isinf {array.dtype}", bytes=array.nbytes + array.size):
                expected = np.isinf(array)
            with kprof.region("check"):
                if not (overflowed and np.array_equal(y.data, expected)):
                    raise SystemExit(f"is_inf: the result for {array.dtype} differs from NumPy's")

    step()  # the first step compiles the kernels, so it does not count towards `SECONDS`
    steps = 1
    deadline = time.monotonic() + SECONDS
    while not simulated and time.monotonic() < deadline:
        step()
        steps += 1
    inf_count = np.isinf(values).sum()
    dtypes = "float16, float32 and bfloat16"
    print(f"is_inf: {inf_count} infinities in {values.size:,} values of {dtypes}")
    noun = "step" if steps == 1 else "steps"
    print(f"{steps} {noun} on {type(space).__name__}; each mask matches NumPy's")
