"""Views and copies, on every space."""

import gc
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof
from kprof import Serial, View, deep_copy
from kprof.events import AllocateDataEvent, BeginDeepCopyEvent, DataEvent, DeallocateDataEvent
from support.helpers import kinds, next_line, recorded
from support.spaces_helpers import (  # noqa: F401
    assert_same,
    contents,
    fewer_examples,
    frozen_heap,
    space,
    view_of,
)

# ruff: noqa: F811
DTYPES = ["?", "i1", "f2", "f4", "f8", "c16"]


@st.composite
def copies(draw):
    """Generate an array of random bits, and four orders for its axes."""
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    orders = [tuple(draw(st.permutations(range(len(shape))))) for _ in range(4)]
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    bits = rng.integers(0, 2 if dtype.kind == "b" else 256, int(np.prod(shape)) * dtype.itemsize)
    return bits.astype(np.uint8).view(dtype).reshape(shape), orders


@fewer_examples
@given(copies())
def test_every_bit_survives_any_chain_of_spaces_and_layouts(space, case):
    array, orders = case
    first = last = view_of(array, Serial(), orders[0])
    events = []
    with kprof.register(events.append, BeginDeepCopyEvent):
        for order, destination in zip(orders[1:], (space, space, Serial()), strict=True):
            source, last = last, View("next", first.shape, first.dtype, destination, order)
            deep_copy(last, source, space=destination if destination is space else None)
    assert last.array.tobytes() == array.tobytes()
    assert [event.src.size for event in events] == [array.nbytes] * 3


@pytest.mark.parametrize(
    ("layout", "strides"), [("C", (48, 16, 4)), ("F", (4, 8, 24)), ((1, 2, 0), (4, 32, 8))]
)
def test_a_view_is_zeros_in_its_layout(space, layout, strides):
    view = View("v", (2, 3, 4), np.float32, space, layout)
    assert (view.label, view.space, view.layout, view.nbytes) == ("v", space, layout, 96)
    assert tuple(view.array.strides) == strides
    assert_same(np.asarray(view), np.zeros((2, 3, 4), np.float32))
    mirror = view.mirror()
    assert (mirror.label, mirror.space.memory, mirror.array.strides) == (
        "v_mirror",
        "Host",
        strides,
    )


def test_map_shows_a_queued_copy_into_another_layout_after_a_fence(space):
    source = View("source", (2, 3, 4, 5), np.float32, space)
    reordered = View("reordered", source.shape, np.float32, space, layout=(0, 2, 3, 1))
    expected = np.arange(1, 121, dtype=np.float32).reshape(source.shape)
    with source.map() as array:
        array[...] = expected
    deep_copy(reordered, source, space=space)
    space.fence()
    with reordered.map() as array:
        assert_same(array, expected)
        assert array.transpose(0, 2, 3, 1).flags.c_contiguous


def test_a_view_with_no_storage_maps_to_none_and_cannot_be_copied_or_launched(space, received):
    view = View("nothing", (2, 3, 4, 5), np.float32, space, allocate=False)
    with view.map() as array:
        assert array is None
    assert received == [] and view.mirror().array is None
    with pytest.raises(ValueError, match="'nothing' has no storage"):
        deep_copy(view, 0)
    with pytest.raises(ValueError, match="'nothing' has no storage"):
        kprof.parallel_for("k", 1, lambda i, x: None, view)


def test_map_writes_back_after_an_exception_too_unless_it_is_for_reading(space):
    view = View("v", 3, space=space)
    with pytest.raises(KeyError), view.map() as array:
        array[0] = 5
        raise KeyError
    with view.map(write=False) as array, pytest.raises(ValueError, match="read-only"):
        array[1] = 6
    assert contents(view).tolist() == [5, 0, 0]
    deep_copy(view, 1)  # and the view itself can still be written


def test_memory_is_reported_for_as_long_as_it_lives(space, frozen_heap):
    events = []
    with kprof.register(events.append, DataEvent):
        view = View("field", (3, 5), np.int16, space)
        row = view.array[1]
        del view
        assert kinds(events) == ["AllocateData"]
        del row
        gc.collect()
    block = events[0].alloc
    assert events == [AllocateDataEvent(block), DeallocateDataEvent(block)]
    assert (block.space, block.name, block.size) == (space.memory, "field", 30)


def test_a_copy_keeps_no_memory_alive(space, received, frozen_heap):
    gc.disable()
    try:
        received.clear()
        x, y = View("x", (2, 3), space=space), View("y", (2, 3), space=space, layout="F")
        deep_copy(x, 0)
        deep_copy(x, np.ones((2, 6))[:, ::2])
        deep_copy(y, x, space=space)
        with y.map() as array:
            assert array.all()
        del x, y, array
        space.fence()
        made, freed = (
            sorted(event.alloc.name for event in received if isinstance(event, kind))
            for kind in (AllocateDataEvent, DeallocateDataEvent)
        )
    finally:
        gc.enable()
    assert freed == made and {"x", "y"} <= set(made)


def test_wrap_shares_memory_and_allocates_nothing(space, received):
    owner = View("owner", (4, 6), space=space)
    received.clear()
    part = View.wrap("part", owner.array[1:3, ::2], space)
    assert received == []
    deep_copy(part, np.arange(6.0).reshape(2, 3))
    expected = np.zeros((4, 6))
    expected[1:3, ::2] = np.arange(6).reshape(2, 3)
    assert_same(contents(owner), expected)
    deep_copy(part, 7)
    strided = np.zeros((4, 6))
    deep_copy(strided[1:3, ::-2], part)
    deep_copy(owner, strided[::-1, ::-1], space=space)
    expected[1:3, ::2] = 7
    assert_same(contents(owner), expected)


def test_a_copy_onto_an_overlapping_part_reads_before_it_writes(space):
    view = view_of(np.arange(40), space)
    deep_copy(View.wrap("late", view.array[1:], space), View.wrap("early", view.array[:-1], space))
    assert contents(view).tolist() == [0, *range(39)]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("f8", -0.0), ("f2", 1.5), ("i1", -1), ("?", True), ("c16", 2j), ("i8", 3.0)],
)
def test_a_scalar_fills(space, dtype, value):
    view = View("v", (3, 2), dtype, space, "F")
    deep_copy(view, value)
    assert contents(view).tobytes() == np.full((3, 2), value, dtype).tobytes()


def test_a_wrong_copy_names_both_labels_and_writes_nothing(space, received):
    dst = view_of(np.int8([1, 2, 3]), space, label="to")
    for src, error, message in [
        (View("from", 4, np.int8), ValueError, "shapes differ"),
        (View("from", (3, 1), np.int8, space), ValueError, "shapes differ"),
        (View("from", 3, np.uint8, space), TypeError, "dtypes differ"),
    ]:
        with pytest.raises(error, match=f"'from' into 'to': their {message}"):
            deep_copy(dst, src)
    for value in (1.5, 300, np.nan, 1j, "7", 10**30):
        with pytest.raises(TypeError, match="into 'to': int8 cannot hold"):
            deep_copy(dst, value)
    with pytest.raises(TypeError, match="not a list"):
        deep_copy(dst, [4, 5, 6])
    assert kinds(received).count("BeginDeepCopy") == 1
    assert contents(dst).tolist() == [1, 2, 3]


def test_a_copy_is_a_row_with_its_bytes_spaces_and_line(space):
    host, on_space = View("host", 100), View("there", 100, space=space)
    with recorded(auto=True) as result:
        line = next_line()
        deep_copy(on_space, host)
    (row,) = [row for row in result["rows"] if row["kind"] == "copy"]
    assert (row["name"], row["bytes"], row["calls"]) == ("host -> there", 800, 1)
    assert (row["src_space"], row["dst_space"]) == ("Host", space.memory)
    assert (row["file"], row["line"]) == (__file__, line)


def test_a_view_shares_memory_only_through_the_array_protocol_of_its_space(space):
    view = View("v", (2, 3), np.float32, space, "F")
    if space.memory == "Host":
        np.asarray(view)[0, 0] = view[1, 1] = 4
        assert not hasattr(view, "__cuda_array_interface__")
        assert pickle.loads(pickle.dumps(view))[0, 0] == 4 == view.array[1, 1]
        assert not np.shares_memory(np.array(view), view.array)
        return
    np.asarray(view)[0, 0] = 4
    assert not contents(view).any()
    described = view.__cuda_array_interface__
    assert [described[key] for key in ("shape", "strides", "typestr")] == [(2, 3), (4, 8), "<f4"]
    with pytest.raises(TypeError, match=r"view\.map\(\)"):
        view[0, 0]


def test_memory_that_a_space_cannot_reach_is_an_error(space):
    def body(i, *arrays):
        pass

    on_space, host = View("there", 3, space=space), View("host", 3, space=Serial())
    if space.memory == "Host":
        other = View("other", 3, space=kprof.Threads(1))
        with pytest.raises(ValueError, match=r"'there' is on .* 'other' is on .*space="):
            kprof.parallel_for("k", 3, body, on_space, other)
        return
    captured = np.zeros(3)
    for launch, message in [
        (lambda: kprof.parallel_for("k", 3, body, on_space, host), "'there' is on .* 'host' is on"),
        (lambda: kprof.parallel_for("k", 3, body, host, space=space), "'host' is in host memory"),
        (lambda: kprof.parallel_for("k", 3, body, on_space, captured), "argument 2 is in host"),
        (lambda: kprof.parallel_reduce("k", 3, lambda i: captured[i], space=space), "captured"),
        (
            lambda: kprof.parallel_reduce("k", 3, lambda i: on_space[i], out=captured),
            "out is in host",
        ),
        (lambda: kprof.parallel_for("k", 3, body, on_space, space=Serial()), "Cuda device 0"),
        (lambda: kprof.parallel_for("k", 3, body, on_space.array), "device memory"),
        (lambda: deep_copy(on_space, host, space=Serial()), "'host' into 'there' on Serial"),
        (lambda: View.wrap("w", captured, space), "in host memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            launch()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: View((3, 4), float), TypeError, "label first"),
        (lambda: View("v", np.zeros(3)), TypeError, "View.wrap"),
        (lambda: View("v", (2, -1)), ValueError, "negative"),
        (lambda: View("v", (2, 2), layout=(0, 0)), ValueError, "slowest to fastest"),
        (lambda: View("v", 2, object), TypeError, "cannot hold dtype object"),
        (lambda: View("v", 2, space=Serial), TypeError, r"write kprof.Serial\(\)"),
        (lambda: View.wrap("v", [1, 2]), TypeError, "not a list"),
        (lambda: deep_copy(np.broadcast_to(0.0, 3), 1), ValueError, "read-only"),
    ],
)
def test_a_bad_view_says_what_is_wrong(make, error, message):
    with pytest.raises(error, match=message):
        make()
