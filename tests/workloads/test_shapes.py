"""The operators' results against NumPy, and the events that they emit."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import kprof
from kprof.events import (
    AllocateDataEvent,
    AllocDescriptor,
    BeginParallelForEvent,
    EndParallelForEvent,
    PopRegionEvent,
    PushRegionEvent,
)
from kprof.testing import assert_sequence, budget
from kprof.workloads.shapes import Format, Tensor, concat, convert, demo, scale
from support.helpers import recorded
from support.spaces_helpers import (  # noqa: F401
    SIMULATED,
    assert_same,
    contents,
    results_on_one_engine,
    space,
    unoptimised,
)

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("unoptimised")
ND, NCHW, HWCN, NC1HWC0, FRACTAL_Z, FRACTAL_NZ = Format


@pytest.fixture(autouse=True)
def prefilled_memory(monkeypatch):
    """Fill each new tensor with 99, so that an element that no kernel writes is not zero."""
    allocated = Tensor.allocated

    def allocate_prefilled(self, label):
        tensor = allocated(self, label)
        if SIMULATED or tensor.placement.memory == "Host":
            tensor.data.array[...] = 99  # directly, so that no event is emitted
        return tensor

    monkeypatch.setattr(Tensor, "allocated", allocate_prefilled)


def numbered(*shape, dtype=np.float32):
    return np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def split_into_blocks(array, *axes):
    """Pad each of `axes` to a multiple of 16, and split it in two. Give the last axis first."""
    for axis in axes:
        pads = [(0, 0)] * array.ndim
        pads[axis] = (0, -array.shape[axis] % 16)
        array, shape = np.pad(array, pads), array.shape
        array = array.reshape(*shape[:axis], array.shape[axis] // 16, 16, *shape[axis + 1 :])
    return array


def expected_storage(array, origin, storage):
    """Return `array`, which is in the format `origin`, laid out in the format `storage`."""
    if storage in (origin, ND):
        return array
    if storage is FRACTAL_NZ:
        return np.einsum(
            "...MmNn->...NMmn", split_into_blocks(array, array.ndim - 1, array.ndim - 2)
        )
    nchw = np.einsum(f"{origin.name}->NCHW", array)
    if storage is NC1HWC0:
        return np.einsum("NCcHW->NCHWc", split_into_blocks(nchw, 1))
    if storage is FRACTAL_Z:
        blocked = np.einsum("NnCcHW->CHWNnc", split_into_blocks(nchw, 1, 0))
        return blocked.reshape(np.prod(blocked.shape[:3]), *blocked.shape[3:])
    return np.einsum(f"NCHW->{storage.name}", nchw)


@pytest.mark.parametrize(
    ("origin", "shape", "formats"),
    [
        (NCHW, (17, 19, 2, 3), (ND, NCHW, HWCN, NC1HWC0, FRACTAL_Z)),
        (HWCN, (2, 2, 3, 8), (ND, NCHW, HWCN, NC1HWC0, FRACTAL_Z)),
        (NCHW, (2, 0, 1, 3), (NCHW, FRACTAL_Z)),
        (HWCN, (2, 1, 3, 18), (HWCN, FRACTAL_NZ)),
        (ND, (2, 33, 17), (ND, FRACTAL_NZ)),
        (ND, (16, 32), (ND, FRACTAL_NZ)),
        (ND, (), (ND,)),
    ],
)
def test_every_pair_of_formats_converts_with_zeros_for_padding(space, origin, shape, formats):
    array = numbered(*shape)
    x = Tensor.upload("x", array, space, origin)
    for source, target in itertools.product(formats, repeat=2):
        y = convert(convert(x, source), target)
        assert (y.origin_shape, y.origin_format, y.storage_format) == (shape, origin, target)
        assert_same(contents(y.data), expected_storage(array, origin, target))


def test_an_operator_allocates_then_launches_and_declares_its_bytes(space, received):
    array = numbered(2, 3, 4, 4, dtype=np.float16)
    x = Tensor.upload("x", array, space, NCHW)
    with recorded() as result:
        y = convert(x, "NC1HWC0")
    assert_same(contents(y.data), expected_storage(array, NCHW, NC1HWC0))
    assert_sequence(
        received,
        PushRegionEvent("convert"),
        AllocateDataEvent(AllocDescriptor(space.memory, "convert.y", y.address, 1024)),
        BeginParallelForEvent("NCHW to NC1HWC0", space.dev_id),
        EndParallelForEvent,
        PopRegionEvent,
    )
    assert result.shape == {"convert": {"NCHW to NC1HWC0": {}}}  # so no copy, and no fence
    row = result.row("NCHW to NC1HWC0")
    assert row["bytes"] == 192 + 1024
    if not SIMULATED:  # the simulator has no device time, and so no rate
        assert row["gb_per_s"] == pytest.approx(1216 / (row["device_ns"] or row["total_ns"]), 0.01)


@pytest.mark.parametrize(
    ("axis", "shapes"),
    [
        (0, [(2, 2, 3, 8), (3, 2, 3, 8), (4, 2, 3, 8)]),
        (1, [(2, 1, 3), (2, 0, 3), (2, 4, 3)]),
        (-1, [(2, 3), (2, 1)]),
        (0, [(5,)]),
        (1, [(0, 2), (0, 1)]),
    ],
)
def test_concat_launches_once_for_each_instance(space, axis, shapes):
    arrays = [numbered(*shape) + 1000 * index for index, shape in enumerate(shapes)]
    xs = [Tensor.upload("x", array, space) for array in arrays]
    with recorded() as result:
        y = concat(xs, axis)
    expected = np.concatenate(arrays, axis)
    assert_same(contents(y.data), expected)
    row = result.row("concat", "for")
    assert (row["calls"], row["bytes"]) == (len(xs), 2 * expected.nbytes)
    assert result.row("concat", "region")["allocated_bytes"] == expected.nbytes


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize(("origin", "axis"), [(NCHW, 1), (HWCN, 2), (ND, 3)])
def test_scale_counts_its_optional_input_only_if_present(space, origin, axis, with_bias):
    array, gain = numbered(2, 3, 4, 5), numbered(2 + axis)
    bias = gain - 7
    factors = [gain, bias] if with_bias else [gain]
    given = [Tensor.upload("factor", each, space) for each in factors]
    x = Tensor.upload("x", array, space, origin)
    with recorded() as result:
        y = scale(x, *given)
    expected = np.moveaxis(array, axis, -1) * gain + (bias if with_bias else 0)
    assert_same(contents(y.data), np.moveaxis(expected, -1, axis))
    row = result.row("scale", "for")
    assert (row["bytes"], row["flops"]) == (960 + len(given) * gain.nbytes, 120 * len(given))


def test_a_chain_is_inferred_with_no_data_and_no_events(space):
    maps = [Tensor.describe((8, c, 224, 224), np.float32, space, NCHW) for c in (3, 14)]
    with budget(launches=0, allocations=0, copies=0, compilations=0):
        joined = concat.infer(maps, 1).output(0)
        scaled = scale.infer(joined, Tensor.describe((17,), np.float32, space), None).output(0)
        context = convert.infer(scaled, NC1HWC0)
    assert context.output_shape(0) == (8, 17, 224, 224)
    assert context.output(0).storage_shape == (8, 2, 224, 224, 16)
    assert context.bytes == 8 * (17 + 32) * 224 * 224 * 4


def test_a_wrong_call_names_the_operator_and_allocates_nothing(space):
    def make(*shape, dtype=np.float32, origin=ND, storage=None):
        return Tensor.describe(shape, dtype, space, origin, storage)

    x, gain, blocked = make(2, 3), make(3), make(1, 2, 3, 4, origin=NCHW, storage=NC1HWC0)
    elsewhere = replace(gain, placement=kprof.Threads(1))
    wide = make(2, dtype=np.complex128)
    for operator, arguments, words in [
        (scale, (x,), "gain must be a tensor, not NoneType"),
        (scale, (x, gain, [gain]), "bias must be a tensor or None, not list"),
        (scale, (x, gain, gain, gain), r"it takes \(x, gain, bias\), not 4 arguments"),
        (scale, (x, gain, make(2)), r"bias needs .* \(3,\), not \(2,\)"),
        (scale, (x, elsewhere), "copy them to one"),
        (scale, (make(3, dtype=int), make(3, dtype=int)), "float32 or float64"),
        (scale, (x, gain), "an input has no data"),
        (concat, ([], 0), "one or more tensors"),
        (concat, ([x], 2), "has no axis 2"),
        (concat, ([x, make(3, 3)], 1), "may differ on axis 1 alone"),
        (concat, ([x, gain], 0), "may differ on axis 0 alone"),
        (concat, ([x, make(2, 3, dtype=int)], 0), "one dtype"),
        (concat, ([make(1, 1, 1, 1), make(1, 1, 1, 1, origin=HWCN)], 0), "mix ND and HWCN"),
        (concat, ([blocked], 0), "convert it to NCHW first"),
        (concat, ([wide], 0), "1, 2, 4 or 8 bytes"),
        (convert, (x,), r"it takes \(x, format\)"),
        (convert, (x, "NHWC"), "not a valid Format"),
        (convert, (blocked, FRACTAL_NZ), "convert to NCHW in between"),
        (convert, (replace(x, storage_format=FRACTAL_NZ), ND), r"stored as \(1, 1, 16, 16\)"),
    ]:
        refusal = pytest.raises((TypeError, ValueError), match=f"^{operator.name}: .*{words}")
        with budget(launches=0, allocations=0), refusal:
            operator(*arguments)


def test_the_demo_shows_a_bandwidth_for_each_operator(space, monkeypatch, capsys):
    monkeypatch.setattr(demo, "SECONDS", 0)
    with recorded() as result:
        demo.main(space)
    assert "matches NumPy's" in capsys.readouterr().out
    rates = [
        row["bytes" if SIMULATED else "gb_per_s"] for row in result["rows"] if row["kind"] == "for"
    ]
    assert len(rates) == 7 and all(rates)


def test_the_demo_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr(demo, "SECONDS", 0)
    monkeypatch.setattr(demo, "ROUTE", ())
    monkeypatch.setattr(demo, "scale", lambda x, gain, bias: scale(x, gain))
    with pytest.raises(SystemExit, match="differs"):
        demo.main(kprof.Serial())
