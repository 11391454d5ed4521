"""The workloads' operators on Cuda with no device: on the real compiler and the stub driver."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numba import typeof, types

import kprof
from kprof.spaces.reductions import PatternOptions
from kprof.workloads.is_inf import Key, is_inf, kernels, tile
from kprof.workloads.shapes import Format, Tensor, concat, convert, scale
from support.cuda_helpers import profiled, rows_of_kind
from support.ptx_helpers import array, pattern_ptx
from support.spaces_helpers import assert_same, view_of


@pytest.mark.cuda
@pytest.mark.parametrize("key", Key)
def test_is_inf_compiles_to_integer_ptx(stub, key):
    bits = kernels.BITS[key]
    given = [array("boolean"), array("boolean", 2), array(bits[0].dtype.name), types.int64]
    (ptx,) = pattern_ptx(
        PatternOptions("for"), 2, kernels.device_lane, [*given, *map(typeof, bits)]
    )
    width = 8 * bits[0].itemsize
    assert re.search(rf"ld\.(global\.)?(nc\.)?[ub]{width}", ptx)
    assert re.search(r"st\.(global\.)?[ub]8", ptx) and not re.search(r"\.f(16|32|64)\b", ptx)


@pytest.mark.cuda
def test_each_operator_is_queued_with_its_bytes_and_no_wait(stub):
    space = kprof.Cuda()
    x = Tensor.upload("x", np.ones((2, 3, 4, 4), np.float32), space, Format.NCHW)
    short = Tensor.upload("short", np.ones((256, 33), bfloat16), space)
    gain = Tensor.upload("gain", np.ones(6, np.float32), space)
    with profiled() as result:
        y = convert(scale(concat([x, x], 1), gain, gain), Format.FRACTAL_Z)
        mask = is_inf(short)
        space.fence()
    assert (y.storage_shape, mask.storage_shape) == ((16, 1, 16, 16), (256, 33))
    assert {row["name"]: row["bytes"] for row in rows_of_kind(result, "for")} == {
        "concat": 1536,
        "scale": 1536 + 48,
        "NCHW to FRACTAL_Z": 768 + 16384,
        "is_inf bfloat16": 3 * 256 * 33 + tile(short).workspace_bytes,
    }
    assert all(row["device_calls"] == row["calls"] for row in rows_of_kind(result, "for"))
    assert [row["name"] for row in rows_of_kind(result, "fence")] == ["Cuda.fence"]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("layout", "dtype", "shape"),
    [("F", np.uint16, None), ("C", np.uint16, (3, 4)), ("C", np.uint8, (24,))],
)
def test_a_device_view_is_reinterpreted_in_place(stub, layout, dtype, shape):
    values = np.arange(12).reshape(4, 3).astype(bfloat16, order=layout)  # the stub cannot reorder
    x = view_of(values, kprof.Cuda(), layout)
    alias = x.reinterpret(dtype, shape)
    assert alias.__cuda_array_interface__["data"] == x.__cuda_array_interface__["data"]
    del x
    assert_same(np.asarray(alias), values.view(dtype).reshape(shape or (4, 3)))
