"""`View.reinterpret`: views of the same bytes with another dtype, shape or start."""

import gc

import ml_dtypes
import numpy as np
import pytest

import kprof
from kprof import View, parallel_for
from kprof.events import DataEvent
from support.helpers import kinds
from support.spaces_helpers import assert_same, contents, frozen_heap, space, unoptimised, view_of  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("unoptimised")


def negate(i, bits):
    bits[i] ^= 0x8000


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_kernel_can_use_16_bit_floats_as_uint16(space, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    x = view_of(values, space)
    if space.memory == "Host":
        with pytest.raises(TypeError, match=rf"holds {np.dtype(dtype)}.*reinterpret\(np.uint16\)"):
            parallel_for("negate", 6, negate, x)
    parallel_for("negate", 6, negate, x.reinterpret(np.uint16, 6))
    assert_same(contents(x).astype(float), -values.astype(float))


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "new_shape"),
    [
        ((2, 3), "F", np.int32, None),
        ((2, 3, 4), (1, 2, 0), np.uint32, None),
        ((2, 3), "C", None, (3, 2)),
        ((2, 3), "C", np.uint8, (4, 6)),
        ((2, 3), "C", np.uint64, (3,)),
        ((1, 3), "F", None, (3,)),
        ((), "C", np.uint16, (2,)),
        ((1,), "C", np.int32, ()),
        ((0, 3), "F", np.uint64, (5, 0)),
    ],
)
def test_reinterpreting_keeps_every_byte(space, shape, layout, dtype, new_shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    x = view_of(values, space, layout)
    alias = x.reinterpret(dtype, new_shape)
    expected = np.frombuffer(values.tobytes(), dtype or np.float32)
    assert_same(contents(alias), expected.reshape(shape if new_shape is None else new_shape))
    assert (alias.label, alias.space) == ("x", space)
    assert alias.layout == (x.layout if new_shape is None else "C")


def test_reinterpreting_refuses_what_would_need_a_copy():
    square = np.zeros((4, 4), np.float32)
    for array, dtype, shape, message in [
        (square, np.uint16, None, "give a shape too"),
        (square, None, 15, "takes 60 bytes, and it has 64"),
        (square.T, None, 16, "not contiguous in C order"),
        (square[:, ::2], None, 8, "not contiguous in C order"),
        (square.reshape(-1)[1:3], np.uint64, 1, "not aligned to 8 bytes"),
    ]:
        with pytest.raises(ValueError, match=f"view 'x' cannot be read as .*{message}"):
            View.wrap("x", array).reinterpret(dtype, shape)
    with pytest.raises(TypeError, match="cannot hold dtype object"):
        View("x", 2).reinterpret(object)
    square.flags.writeable = False
    assert not View.wrap("x", square).reinterpret(np.uint8, 64).array.flags.writeable
    empty = View("x", 4, allocate=False).reinterpret(np.int32, (2, 4))
    assert (empty.array, empty.shape, empty.dtype) == (None, (2, 4), np.int32)


def check_parts(space):
    expected = np.arange(24, dtype=np.int16)
    whole = view_of(expected.reshape(4, 6), space)
    for start, shape in [(0, (24,)), (5, (2, 3)), (23, ()), (24, (0, 3))]:
        part = whole.reinterpret(shape=shape, start=start)
        assert_same(contents(part), expected[start:][: part.size].reshape(shape))
        assert (part.label, part.space) == ("x", space)
    assert_same(contents(whole.reinterpret(np.int32, 2, start=6)), expected[6:10].view(np.int32))
    inner = whole.reinterpret(shape=(2, 4), start=4).reinterpret(shape=3, start=np.int8(2))
    kprof.deep_copy(inner, np.int16([-1, -2, -3]))
    expected[6:9] = -1, -2, -3
    assert_same(contents(whole), expected.reshape(4, 6))


def check_lifetime(space):
    events = []
    with kprof.register(lambda e: e.alloc.name == "kept" and events.append(e), DataEvent):
        part = View("kept", (2, 3), np.float16, space, zeroed=False).reinterpret("u1", 3, start=2)
        gc.collect()
        assert kinds(events) == ["AllocateData"]
        del part
        gc.collect()
    assert kinds(events) == ["AllocateData", "DeallocateData"]
    assert events[0].alloc == events[1].alloc and events[0].alloc.size == 12


def test_a_part_shares_the_elements_that_it_covers(space):
    check_parts(space)


def test_a_part_emits_nothing_and_keeps_the_memory_alive(space, frozen_heap):
    check_lifetime(space)


@pytest.mark.cuda
def test_parts_of_a_view_work_on_the_stub_driver(stub):
    check_parts(kprof.Cuda())
    check_lifetime(kprof.Cuda())


def test_a_part_that_cannot_be_made_says_why(space):
    x = View("x", (2, 3), np.int16, space)
    for start in (-1, 3):
        with pytest.raises(ValueError, match=f"has 6 elements.*cannot start at {start}"):
            x.reinterpret(shape=4, start=start)
    for options in ({"shape": 1, "start": 1.0}, {"start": 0}):
        with pytest.raises(TypeError, match="start needs an int, and a shape"):
            x.reinterpret(**options)
    with pytest.raises(ValueError, match="not aligned to 4 bytes"):
        x.reinterpret(np.int32, 1, start=1)
    with pytest.raises(ValueError, match="not contiguous in C order"):
        View("f", (2, 3), space=space, layout="F").reinterpret(shape=1, start=0)
