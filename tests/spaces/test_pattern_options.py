"""Schedules, fastmath, minloc, maxloc and reductions to an array, on every space."""

import platform

import numba
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import kprof
from kprof import View, parallel_for, parallel_reduce, parallel_scan
from kprof.spaces import plans
from support.spaces_helpers import (  # noqa: F401
    SIMULATED,
    assert_same,
    contents,
    fewer_examples,
    results_on_one_engine,
    space,
    unoptimised,
    view_of,
)

# ruff: noqa: F811
SIZE = 30 if SIMULATED else 5000  # more than a reduction's greatest number of chunks
seeds = st.integers(0, 2**32)
sizes = st.integers(0, SIZE)
chunks = st.sampled_from([None, 1, 7, 64, 2**70])
two_threads = pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs two threads")


def element(i, x):
    return x[i]


def count_and_scan(i, j, x, seen):
    seen[i, j] += 1
    return x[i, j]


def extremes(i, x):
    return x[i], x[i], 1


def cell(i, j, x):
    return x[i, j]


def count(i, bins, x):
    bins[x[i]] += 1


def lowest_in_cell(i, lowest, rows, columns, x):
    lowest[rows[i], columns[i]] = min(lowest[rows[i], columns[i]], x[i])


def kernels_of(body):
    return [kernel for plan in plans.plans[id(body.__code__)] for kernel in plan.kernels.values()]


@pytest.mark.usefixtures("unoptimised")
@fewer_examples
@given(st.sampled_from(["static", "dynamic"]), sizes, chunks, seeds)
@example("dynamic", 0, 1, 0)
@example("dynamic", SIZE, 1, 0)
@example("static", SIZE, 7, 0)
def test_a_scan_in_chunks_runs_each_index_once_and_keeps_the_order(space, schedule, n, chunk, seed):
    x = np.random.default_rng(seed).integers(-9, 9, (n // 3, 3))
    seen, out = (View(label, x.shape, np.int64, space) for label in ("seen", "out"))
    if space.memory == "Cuda":  # it has no schedules, so a second kernel would show nothing new
        schedule = "dynamic"
    options = {"schedule": schedule, "chunk": chunk or (5 if schedule == "static" else None)}
    arguments = count_and_scan, view_of(x, space), seen
    assert parallel_scan("scan", x.shape, *arguments, out=out, **options) == x.sum()
    assert_same(contents(seen), np.ones_like(x))
    assert_same(contents(out), x.cumsum().reshape(x.shape) - x)


@two_threads
def test_a_free_thread_takes_all_the_chunks_that_a_busy_one_cannot():
    def body(i, done, waited):
        # Index 0 ends only after all the others, which a static schedule would put behind it.
        while i == 0 and kprof.atomic_add(done, 0, 0) < 99 and not kprof.atomic_add(done, 1, 0):
            waited[0] += 1
            if waited[0] > 10**10:
                done[1] = 1
        kprof.atomic_add(done, 0, 1)

    space = kprof.Threads(2)
    for chunk in (1, None):
        done, waited = np.zeros(2, np.int64), np.zeros(1, np.int64)
        parallel_for("wait", 100, body, done, waited, space=space, schedule="dynamic", chunk=chunk)
        assert done.tolist() == [100, 0]
    assert len(kernels_of(body)) == 1  # the size of a chunk is not compiled in


@two_threads
@pytest.mark.usefixtures("unoptimised")
def test_a_dynamic_sum_is_the_same_in_every_run():
    x = np.random.default_rng(0).standard_normal(100_000) * 10.0 ** (np.arange(100_000) % 13)
    options = {"space": kprof.Threads(2), "schedule": "dynamic", "chunk": 100}
    expected = np.cumsum(x.reshape(-1, 100).cumsum(axis=1)[:, -1])[-1]
    assert {parallel_reduce("sum", len(x), element, x, **options) for _ in range(20)} == {expected}


@fewer_examples
@given(sizes, st.sampled_from([1, 2, -1, -3]), st.sampled_from([0, np.nan, np.inf]), chunks, seeds)
@example(SIZE, -1, np.nan, 7, 0)
@example(SIZE, 1, 0, None, 0)
@example(1, 1, np.inf, None, 0)
def test_minloc_and_maxloc_are_numpys_with_ties_and_nans(space, n, step, special, chunk, seed):
    x = np.random.default_rng(seed).choice([1.0, 2.0, 3.0, special], n + 1)
    extent = range(n + 1)[::step]
    options = {"op": ("minloc", "maxloc", "sum"), "schedule": "dynamic", "chunk": chunk}
    result = parallel_reduce("extremes", extent, extremes, view_of(x, space), **options)
    indices = np.array(sorted(extent))
    for (value, index), find in zip(result, (np.argmin, np.argmax), strict=False):
        assert_same(index, indices[find(x[indices])])
        assert_same(value, x[index])
    assert result[2] == len(extent)


@pytest.mark.usefixtures("unoptimised")
def test_minloc_in_two_dimensions_with_identities_empty_ranges_and_out(space):
    def minloc(x, extent, **options):
        return parallel_reduce("least", extent, cell, view_of(x, space), op="minloc", **options)

    x = np.full((4, 5), 127, np.int8)
    assert minloc(x, x.shape) == (127, (0, 0))
    assert minloc(x, (4, 0)) == (127, (-1, -1))
    x[1, 4] = x[2, 0] = x[1, 3] = -5
    value, index = minloc(x, (range(3, -1, -1), range(4, -1, -1)))
    assert (value, index, type(value), type(index[0])) == (-5, (1, 3), np.int8, np.int64)
    out = [View("out", 1, dtype, space) for dtype in (np.int8, np.int64, np.int64)]
    assert minloc(x, x.shape, out=out) is None
    assert [contents(each)[0] for each in out] == [-5, 1, 3]


@fewer_examples
@given(sizes, st.integers(1, 12), seeds)
@example(0, 1, 0)
@example(SIZE, 3 if SIMULATED else 130, 0)
def test_a_histogram_is_numpys(space, n, bins, seed):
    x = np.random.default_rng(seed).integers(0, bins, n)
    result = parallel_reduce("histogram", n, count, view_of(x, space), shape=bins, dtype=np.int32)
    assert_same(result, np.bincount(x, minlength=bins).astype(np.int32))


@pytest.mark.usefixtures("unoptimised")
def test_a_reduction_to_an_array_starts_from_the_identity_and_overwrites_out(space):
    random = np.random.default_rng(0)
    rows, columns, x = random.integers(0, 2, 40), random.integers(0, 4, 40), random.random(40)
    expected = np.full((3, 4), np.inf)
    np.minimum.at(expected, (rows, columns), x)
    out = View("out", (3, 4), np.float32, space, layout="F")
    views = [view_of(each, space) for each in (rows, columns, x)]
    options = {"op": "min", "shape": (3, 4), "out": out, "schedule": "dynamic", "chunk": 3}
    for _ in range(2):  # the second launch takes a shortcut
        kprof.deep_copy(out, -1.0)
        assert parallel_reduce("lowest", 40, lowest_in_cell, *views, **options) is None
        assert_same(contents(out), expected.astype(np.float32))
    options["out"] = View("small", (2, 4), np.float32, space, layout="F")
    with pytest.raises(ValueError, match=r"out must have shape \(3, 4\), not shape \(2, 4\)"):
        parallel_reduce("lowest", 40, lowest_in_cell, *views, **options)


def test_fastmath_gives_the_same_results_where_arithmetic_is_exact(space):
    x = np.random.default_rng(0).integers(-99, 99, SIZE) / 4
    options = {"op": ("max", "minloc", "sum"), "fastmath": True}
    result = parallel_reduce(
        "fast", SIZE, lambda i, x: (x[i], x[i], x[i]), view_of(x, space), **options
    )
    assert result == (x.max(), (x.min(), x.argmin()), x.sum())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads what LLVM makes for x86")
def test_fastmath_reaches_helpers_and_vectorises_a_sum_and_is_off_by_default():
    def third(value):
        return value / 3

    def body(i, x):
        return third(x[i])

    for fastmath in (True, False):
        parallel_reduce("sum", 9, body, np.ones(9), space=kprof.Serial(), fastmath=fastmath)
    fast, exact = (
        "".join(kernel._compiled.owners.tasks[0].inspect_llvm().values())
        for kernel in kernels_of(body)
    )
    assert "vector.reduce.fadd" in fast and "fdiv" not in fast
    assert "vector.reduce.fadd" not in exact and "fdiv double" in exact


def test_a_helper_that_turns_fastmath_off_keeps_it_off():
    @numba.njit(fastmath=False)
    def is_nan(value):
        return value != value

    x = np.array([1.0, np.nan])
    options = {"space": kprof.Serial(), "fastmath": True}
    assert parallel_reduce("count", 2, lambda i: is_nan(x[i]), **options) == 1


@pytest.mark.usefixtures("unoptimised")
def test_one_helper_under_other_numba_options_is_compiled_again():
    def half(i):
        result = i / 2
        return result  # noqa: RET504  (`locals` names it)

    def total(**options):
        helper = numba.njit(half, **options)
        return parallel_reduce("sum", 2, lambda i: helper(i), space=kprof.Serial())

    assert [total(), total(locals={"result": numba.int64}), total()] == [0.5, 0, 0.5]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"schedule": "guided"}, ValueError, "'static' or 'dynamic', not 'guided'"),
        ({"chunk": 0}, ValueError, "chunk must be at least 1"),
        ({"chunk": 2.0}, TypeError, "whole number"),
        ({"fastmath": {"quick"}}, ValueError, "'reassoc'"),
        ({"cache": "folder"}, TypeError, "True or False"),
        ({"shape": 0}, ValueError, "none empty"),
        ({"shape": 2.5}, TypeError, "a count or a tuple"),
        ({"shape": 2, "op": "minloc"}, ValueError, "with shape, op must be"),
        ({"shape": 2, "dtype": (int, int)}, ValueError, "cannot be tuples"),
        ({"shape": 2}, kprof.CompileError, r"takes \(i, x\), but is given 3"),
        ({"op": "minloc", "out": np.zeros(2)}, kprof.CompileError, r"\(value, index\)"),
        ({"op": "minloc", "out": [np.zeros(1)] * 2}, kprof.CompileError, "index is an int64"),
    ],
)
@pytest.mark.usefixtures("unoptimised")
def test_a_wrong_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        parallel_reduce("wrong", 3, element, np.ones(3), **options)


@pytest.mark.usefixtures("unoptimised")
def test_a_scan_has_no_minloc_and_a_body_that_updates_an_array_returns_nothing():
    with pytest.raises(ValueError, match="a scan cannot compute minloc; use op='min'"):
        parallel_scan("wrong", 3, element, np.ones(3), out=np.ones(3), op="minloc")
    with pytest.raises(kprof.CompileError, match="return nothing, but it returns int64"):
        parallel_reduce("wrong", 3, lambda i, bins: i, shape=2)
