"""The tiled is_inf beside numpy.isinf. Both allocate their result in each call."""

import ml_dtypes
import numpy as np

import kprof
from benchmarks.harness import Result, medians, seconds_of
from kprof.workloads.is_inf import is_inf
from kprof.workloads.shapes import Tensor

SIZES = (1 << 22, 1 << 24, 1 << 26)
GOALS = {np.float16: 2, np.float32: 1, ml_dtypes.bfloat16: 1}  # times as fast
ROUNDS = 21


def compare(array, goal):
    spaces = {"Serial": kprof.Serial(), "Threads": kprof.Threads()}
    for name, space in spaces.items():
        x = Tensor.of(kprof.View.wrap("x", array, space))
        assert np.array_equal(is_inf(x).data, np.isinf(array))
        contenders = {
            "ours": lambda x=x: seconds_of(is_inf, x),
            "peer": lambda: seconds_of(np.isinf, array),
        }
        ours, peer = medians(contenders, ROUNDS).values()
        yield Result(
            f"is_inf of {array.size:,} {array.dtype} on {name}",
            f"{ours * 1e3:.2f} ms",
            f"numpy.isinf: {peer * 1e3:.2f} ms",
            f"{peer / ours:.2f} times as fast",
            f"{goal}",
            ours * goal <= peer,
        )


def run():
    some = np.random.default_rng(0).standard_normal(1 << 16, np.float32)
    some[::1000], some[1::1000], some[2::1000] = np.inf, -np.inf, np.nan
    for size in SIZES:
        for dtype, goal in GOALS.items():
            yield from compare(np.resize(some.astype(dtype), size + 33), goal)
