"""The parallel patterns give NumPy's results, on every space."""

import itertools
import math
import platform

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import kprof
from kprof import View, parallel_for, parallel_reduce, parallel_scan
from kprof.spaces.cpu import kernels
from support.spaces_helpers import (  # noqa: F401
    SIMULATED,
    assert_same,
    contents,
    fewer_examples,
    optimised_on_one_engine,
    results_on_one_engine,
    space,
    unoptimised,
    view_of,
)

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("optimised_on_one_engine")
SIDE = 9
ALL_OPS = ("sum", "product", "min", "max")
seeds = st.integers(0, 2**32)
sizes = st.integers(0, 70 if SIMULATED else 3000)
ranges = st.builds(
    range,
    st.integers(-SIDE, SIDE - 1),
    st.integers(-SIDE, SIDE),
    st.sampled_from([1, 1, 2, -1, -3]),
)
inner_ranges = st.builds(range, st.integers(0, 2), st.integers(3, SIDE), st.sampled_from([1, 1, 2]))


def element(i, x):
    return x[i]


def element_four_times(i, x):
    return x[i], x[i], x[i], x[i]


def triad(i, a, b, c, s):
    a[i] = b[i] + s * c[i]


def visit_1(i, seen):
    seen[i + SIDE] += 1


def visit_2(i, j, seen):
    seen[i + SIDE, j + SIDE] += 1


def visit_3(i, j, k, seen):
    seen[i + SIDE, j + SIDE, k + SIDE] += 1


@fewer_examples
@given(sizes, seeds)
@example(0, 0)
@example(1025, 0)
def test_for_gives_numpys_triad_at_any_size(space, n, seed):
    b, c = np.random.default_rng(seed).integers(-99, 99, (2, n)) / 4
    a = View("a", n, space=space)
    parallel_for("triad", n, triad, a, view_of(b, space), view_of(c, space), 0.5)
    assert_same(contents(a), b + 0.5 * c)


@fewer_examples
@given(st.lists(ranges, min_size=1, max_size=3))
@example([range(1), range(-SIDE, SIDE)])
@example([range(3), range(0), range(3)])
@example([range(-2, 3), range(5, 0, -2), range(2, 7)])
@example([range(-SIDE, SIDE)])
def test_for_visits_each_index_of_any_ranges_once(space, extent):
    seen = View("seen", [2 * SIDE] * len(extent), np.int32, space)
    parallel_for("visit", tuple(extent), (visit_1, visit_2, visit_3)[len(extent) - 1], seen)
    expected = np.zeros(seen.shape, np.int32)
    for index in itertools.product(*extent):
        expected[tuple(i + SIDE for i in index)] += 1
    assert_same(contents(seen), expected)


def test_a_kernel_that_was_compiled_for_one_extent_is_right_for_others(space):
    def left(i, j):
        return x[i, j - 2] * j

    values = np.arange(2 * SIDE).reshape(2, SIDE)
    x = view_of(values, space)
    for row in (range(1, SIDE), range(-3, SIDE), range(1), range(5, SIDE)):
        expected = sum(values[i, j - 2] * j for i in range(2) for j in row)
        assert parallel_reduce("left", (2, row), left) == expected


def test_indices_have_64_bits(space):
    far = range(2**40, 2**40 + 33 * 2**33, 2**33)
    assert parallel_reduce("far", far, lambda i: i, space=space) == sum(far)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.float32])
@fewer_examples
@given(n=sizes.filter(bool), seed=seeds)
def test_reduce_has_numpys_value_and_dtype(space, dtype, n, seed):
    rng = np.random.default_rng(seed)
    if dtype is np.float32:  # use values whose sums and products are exact in any order
        x = rng.choice([-1, 1], n).astype(dtype)
        x[:3] = [0.5, -4, 8][:n]
    else:
        x = (rng.integers(-128, 128, n) | (seed % 2)).astype(dtype)
    results = parallel_reduce("all", n, element_four_times, view_of(x, space), op=ALL_OPS)
    for result, expected in zip(results, (x.sum(), x.prod(), x.min(), x.max()), strict=True):
        assert (type(result), result) == (type(expected), expected)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(np.float32, (0, 1, np.inf, -np.inf)), (np.int8, (0, 1, 127, -128)), (bool, (0, 1, 1, 0))],
)
def test_an_empty_range_gives_the_identity(space, dtype, expected):
    x = View("x", 3, dtype, space)
    assert parallel_reduce("none", 0, element_four_times, x, op=ALL_OPS) == expected
    assert parallel_reduce("none", range(2, 1), element_four_times, x, op=ALL_OPS) == expected


@pytest.mark.parametrize("position", [0, 13, 28])
def test_a_nan_at_any_position_makes_every_reduction_nan(space, position):
    x = np.arange(29, dtype=np.float32)
    x[position] = np.nan
    assert np.isnan(
        parallel_reduce("nan", 29, element_four_times, view_of(x, space), op=ALL_OPS)
    ).all()


def test_a_float32_sum_keeps_small_terms(space):
    x = np.float32([2**24] + [1] * 100)  # adding 1 to a float32 this large has no effect
    assert (
        parallel_reduce("long", 101, element_four_times, view_of(x, space), op=ALL_OPS)[0]
        == 2**24 + 100
    )


def test_dtype_sets_the_arithmetic(space):
    x = np.full(37, 100)
    dtypes = (np.int8, bool, None, np.float32)
    results = parallel_reduce("as", 37, element_four_times, view_of(x, space), dtype=dtypes)
    for result, dtype in zip(results, dtypes, strict=True):
        assert_same(result, x.sum(dtype=dtype))


@fewer_examples
@given(st.tuples(inner_ranges, inner_ranges), seeds)
def test_reduce_covers_two_dimensions_and_complex_numbers(space, extent, seed):
    re, im = np.random.default_rng(seed).integers(-9, 9, (2, SIDE, SIDE))
    z = re + 1j * im
    total = parallel_reduce("z", extent, lambda i, j, z: z[i, j], view_of(z, space, "F"))
    assert_same(total, z[np.ix_(*extent)].sum())


def test_out_takes_the_results_in_one_view_or_several(space):
    x = view_of(np.arange(1, 6, dtype=np.float32), space)
    together = View("together", 4, space=space)
    assert parallel_reduce("all", 5, element_four_times, x, op=ALL_OPS, out=together) is None
    assert_same(contents(together), np.float64([15, 120, 1, 5]))
    apart = (View("a", (), space=space), View("b", (1, 1), np.int32, space))
    parallel_reduce("two", 5, lambda i: (x[i], i), op=("sum", "max"), out=apart)
    assert [contents(each).item() for each in apart] == [15, 4]


@pytest.mark.parametrize("inclusive", [False, True])
@fewer_examples
@given(n=sizes, seed=seeds)
@example(n=0, seed=0)
@example(n=1, seed=0)
@example(n=61, seed=0)
def test_scan_is_numpys_cumsum(space, inclusive, n, seed):
    x = np.random.default_rng(seed).integers(-128, 128, n).astype(np.int8)
    out = View("out", n, np.int64, space)
    total = parallel_scan("scan", n, element, view_of(x, space), out=out, inclusive=inclusive)
    assert_same(contents(out), x.cumsum() - (0 if inclusive else x))
    assert_same(total, x.sum())


@fewer_examples
@given(st.tuples(inner_ranges, inner_ranges, inner_ranges), seeds)
def test_a_scan_in_place_goes_in_c_order_and_leaves_the_rest(space, extent, seed):
    x = np.random.default_rng(seed).random((SIDE,) * 3)
    view, total = view_of(x, space), View("total", 1, space=space)
    options = {"out": view, "total": total, "op": "max", "inclusive": True}
    assert parallel_scan("running", extent, lambda i, j, k: view[i, j, k], **options) is None
    part = x[np.ix_(*extent)]
    x[np.ix_(*extent)] = np.maximum.accumulate(part.ravel()).reshape(part.shape)
    assert_same(contents(view), x)
    assert contents(total) == [part.max()]


def test_atomic_add_loses_nothing_and_returns_the_old_value(space):
    def count(i, bins, weights, tickets):
        tickets[i] = kprof.atomic_add(bins, i % 2, 1)
        kprof.atomic_add(weights, (0, -1), 0.5)

    n = 60 if SIMULATED else 200_000
    bins, weights = View("bins", 2, np.int32, space), View("weights", (1, 2), space=space)
    tickets = View("tickets", n, np.int64, space)
    parallel_for("count", n, count, bins, weights, tickets)
    assert contents(bins).tolist() == [n // 2] * 2
    assert contents(weights).tolist() == [[0, n / 2]]
    assert_same(np.sort(contents(tickets)), np.arange(n) // 2)


def test_helpers_functions_and_division_by_zero_are_the_same_everywhere(space):
    def clamp(value, low=0.0):
        return min(max(value, low), top)

    def body(i):
        return clamp(np.sqrt(x[i]) - math.pi), np.maximum(1 / x[i], 0.0)

    top, x = 2.0, view_of(np.arange(40.0), space)
    total, largest = parallel_reduce("mixed", 40, body, op=("sum", "max"))
    assert total == pytest.approx((np.arange(40) ** 0.5 - np.pi).clip(0, 2).sum())
    assert largest == np.inf


def test_outputs_with_no_room_are_refused_with_nothing_written(space):
    x, out = View("x", 9, np.int8, space), view_of(np.full(8, 7), space)
    parallel_scan("fits", 0, element, x, out=out)
    with pytest.raises(ValueError, match=r"'scan'.*shape \(8,\).*index 8"):
        parallel_scan("scan", 9, element, x, out=out)
    with pytest.raises(ValueError, match="index -1"):
        parallel_scan("scan", range(-1, 3), element, x, out=out)
    with pytest.raises(ValueError, match="extent is 1-D"):
        parallel_scan("scan", 2, element, x, out=View("square", (2, 2), space=space))
    assert_same(contents(out), np.full(8, 7))
    with pytest.raises(ValueError, match=r"out must have shape \(4,\)"):
        short = View("short", 3, space=space)
        parallel_reduce(
            "all", 1, element_four_times, View("x", 1, "f4", space), op=ALL_OPS, out=short
        )


def test_a_body_that_cannot_compile_gets_a_short_error_with_its_line(space):
    def broken(i, x):
        x[i] = 1
        x[i] = x[i].no_such_thing

    x = View("x", 3, space=space)
    with pytest.raises(kprof.CompileError) as raised:
        parallel_for("fill", 3, broken, x)
    first, location, source = str(raised.value).splitlines()
    assert "broken of kernel 'fill'" in first and "no_such_thing" in first
    assert location == f'  File "{__file__}", line {broken.__code__.co_firstlineno + 2}'
    assert source.strip() == "x[i] = x[i].no_such_thing"
    assert not contents(x).any()


def test_each_pattern_and_fence_is_one_pair_of_events_on_its_space(space, received):
    x, y = View("x", 5, np.int8, space), View("y", 5, np.int64, space)
    a = View("a", 5, space=space)
    received.clear()
    parallel_for("for", 5, triad, a, a, a, 0.5)
    parallel_reduce("reduce", 5, element_four_times, x, op=ALL_OPS)
    parallel_scan("scan", 5, element, x, out=y)
    space.fence("fence")
    begins = [event for event in received if isinstance(event, kprof.events.BeginEvent)]
    ends = [event for event in received if isinstance(event, kprof.events.EndEvent)]
    assert [event.event_id for event in begins] == [event.event_id for event in ends]
    assert {event.dev_id for event in begins} == {space.dev_id}
    waits = [event.name for event in begins if "wait" in event.name]
    assert len(waits) == (2 if space.memory == "Cuda" else 0)
    assert [(type(e).__name__, e.name) for e in begins if e.name not in waits] == [
        ("BeginParallelForEvent", "for"),
        ("BeginParallelReduceEvent", "reduce"),
        ("BeginParallelScanEvent", "scan"),
        ("BeginFenceEvent", "fence"),
    ]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads what LLVM makes for x86")
def test_a_stencils_rows_are_vectorised_without_gathers(monkeypatch):
    functions = []
    original = kernels._partition_function

    def keep_partition_function(*args):
        functions.append(original(*args))
        return functions[-1]

    monkeypatch.setattr(kernels, "_partition_function", keep_partition_function)

    def body(i, j, new, old):
        new[i, j] = old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1]

    new, old = np.zeros((2, SIDE, SIDE))
    parallel_for("stencil", (range(1, SIDE - 1),) * 2, body, new, old, space=kprof.Serial())
    (code,) = functions[0].inspect_llvm().values()
    assert "wide.load" in code and "masked.gather" not in code
