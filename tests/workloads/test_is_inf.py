"""The tiled is_inf against NumPy and ml_dtypes."""

import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import kprof
from kprof.events import AllocateDataEvent, BeginParallelForEvent, DeallocateDataEvent
from kprof.testing import assert_sequence, budget
from kprof.workloads.is_inf import Key, any_inf, demo, is_inf, kernels, tile
from kprof.workloads.shapes import Format, Tensor
from support.helpers import recorded
from support.spaces_helpers import (  # noqa: F401
    SIMULATED,
    assert_same,
    contents,
    fewer_examples,
    results_on_one_engine,
    space,
)

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in isinf")


def mask_of(array, space):
    return contents(is_inf(Tensor.upload("x", array, space)).data)


@pytest.mark.parametrize(
    ("dtype", "shape", "key"),
    [(np.float16, (128, 64), 1), (np.float32, (256, 33), 2), (bfloat16, (256, 33), 3)],
)
def test_tiling_then_one_kernel_gives_numpys_mask(space, received, dtype, shape, key):
    choices = [np.inf, -np.inf, np.nan, 0.0, -0.0, 1.5, -65504.0]
    array = np.random.default_rng(key).choice(choices, shape).astype(dtype)
    x = Tensor.upload("x", array, space)
    tiling, name = tile(x), f"is_inf {array.dtype}"
    assert tiling.key == key and (tiling.blocks - 1) * tiling.length + tiling.tail == array.size
    received.clear()
    with recorded() as result:
        y = is_inf(x)
    events = list(received)
    assert_same(contents(y.data), np.isinf(array))

    blocks = [event.alloc for event in events if isinstance(event, AllocateDataEvent)]
    assert [(block.space, block.name, block.size) for block in blocks] == [
        (space.memory, "is_inf.y", array.size),
        (space.memory, "is_inf.workspace", tiling.workspace_bytes),
    ]
    launch = BeginParallelForEvent(name, space.dev_id)
    assert_sequence(events, "is_inf", launch, DeallocateDataEvent(blocks[1]))
    assert result.shape == {"is_inf": {name: {}}} and result.calls[name] == 1
    assert result.row(name)["bytes"] == array.nbytes + array.size + tiling.workspace_bytes


@pytest.mark.parametrize(("dtype", "infinity"), [(np.float16, 0x7C00), (bfloat16, 0x7F80)])
def test_two_of_all_65536_patterns_are_infinite(space, dtype, infinity):
    patterns = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    mask = mask_of(patterns, space)
    assert_same(mask, np.isinf(patterns))
    assert np.flatnonzero(mask).tolist() == [infinity, 0x8000 | infinity]


def test_a_float32_that_differs_from_infinity_in_one_bit_is_not_infinite(space):
    flips = np.array([0, *(1 << bit for bit in range(32))], np.uint32)
    patterns = (flips ^ np.array([[0x7F80_0000], [0xFF80_0000]], np.uint32)).view(np.float32)
    assert_same(mask_of(patterns, space), np.isinf(patterns))


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (31,), (129,), (1025,), (4097,), (3, 2731)])
def test_a_partial_last_block_is_tested_to_its_end_and_no_further(space, shape, monkeypatch):
    size = int(np.prod(shape))
    if space.memory == "Host":  # put True values after the mask, to detect writes past its end
        guarded, allocated = np.ones(size + 64, bool), Tensor.allocated
        mask = Tensor.of(kprof.View.wrap("y", guarded[:size].reshape(shape), space))

        def allocate_guarded(self, label):
            return mask if label == "is_inf.y" else allocated(self, label)

        monkeypatch.setattr(Tensor, "allocated", allocate_guarded)
    for fill in (np.inf, 0):
        array = np.full(shape, fill, np.float16)
        assert_same(mask_of(array, space), np.asarray(np.isinf(array)))
    assert space.memory != "Host" or guarded[size:].all()


def test_any_inf_finds_a_single_infinity_at_any_index(space):
    for index in [None, 0, 1100, 2100, 3100, 4095, 4096, 4200]:
        array = np.full(4201, np.nan, np.float16)
        array[[] if index is None else index] = -np.inf
        y, workspace = is_inf.run(Tensor.upload("x", array, space))
        assert any_inf(workspace) is (index is not None)
        assert_same(contents(y.data), np.isinf(array))
    assert not any_inf(is_inf.run(Tensor.upload("x", array[:0], space))[1])


def test_the_mask_keeps_a_blocked_format(space):
    x = Tensor.describe((1, 3, 2, 2), np.float16, space, Format.NCHW, Format.NC1HWC0).allocated("x")
    array = np.zeros(x.storage_shape, np.float16)
    array[..., 2] = np.inf
    kprof.deep_copy(x.data, array)
    y = is_inf(x)
    assert (y.origin_shape, y.storage_format) == ((1, 3, 2, 2), Format.NC1HWC0)
    assert_same(contents(y.data), np.isinf(array))


def test_blocks_are_aligned_and_cover_every_element_once(space):
    @fewer_examples
    @given(st.integers(0, 10_000) | st.integers(0, 1 << 40))
    def check(size):
        tiling = tile(Tensor.describe((size,), bfloat16, space))
        assert tiling.key is Key.bfloat16
        assert tiling.length % 32 == tiling.workspace[1] % 32 == 0
        assert tiling.workspace[0] == tiling.blocks and tiling.workspace[1] >= tiling.lanes
        if size:
            assert 0 < tiling.tail <= tiling.length
            assert (tiling.blocks - 1) * tiling.length + tiling.tail == size
        else:
            assert tiling.blocks == tiling.tail == tiling.workspace_bytes == 0

    check()


def test_each_thread_gets_a_block():
    for host, workers in [(kprof.Serial(), 1), (kprof.Threads(), kprof.Threads().n)]:
        assert tile(Tensor.describe((workers, 4096), np.float32, host)).blocks == workers


@pytest.mark.parametrize("dtype", [np.float64, np.uint16, np.dtype("f4").newbyteorder()])
def test_other_dtypes_are_refused(dtype):
    x = Tensor.upload("x", np.zeros(4, dtype), kprof.Serial())
    refusal = pytest.raises(TypeError, match="is_inf: x must be float16, float32 or bfloat16")
    with budget(launches=0, allocations=0), refusal:
        is_inf(x)


def test_the_demo_shows_each_dtype_beside_numpy(space, monkeypatch, capsys):
    monkeypatch.setattr(demo, "SECONDS", 0)
    with recorded() as result:
        demo.main(space)
    assert "20 infinities" in capsys.readouterr().out
    for dtype in Key.__members__:
        assert result.row(f"is_inf {dtype}")["bytes" if SIMULATED else "gb_per_s"] > 0
        assert result.row(f"numpy.isinf {dtype}")["gb_per_s"] > 0


def test_the_demo_notices_a_wrong_result(monkeypatch):
    monkeypatch.setitem(kernels.BITS, Key.float16, (np.uint16(0),) * 2)
    with pytest.raises(SystemExit, match="float16 differs"):
        demo.main(kprof.Serial())


def test_a_repeated_call_is_tiled_once_and_keeps_no_data(space, monkeypatch):
    tiled = []
    monkeypatch.setattr(kernels, "tile", lambda x: tiled.append(x.origin_shape) or tile(x))
    for shape, fill in [((5,), np.inf), ((5,), 0), ((5, 1), np.inf), ((5,), -np.inf)]:
        array = np.full(shape, fill, np.float16)
        x = Tensor.upload("x", array, space)
        assert_same(contents(is_inf(x).data), np.isinf(array))
        view = weakref.ref(x.data)
        del x
        assert view() is None
    assert tiled == [(5,), (5, 1)]
    with pytest.raises(ValueError, match="has no data"):
        is_inf(Tensor.describe((5,), np.float16, space))
