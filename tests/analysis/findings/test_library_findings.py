"""Findings about how a program uses pandas, SciPy and PyTorch, from forged samples."""

import pytest

import kprof
from support.forged import MS
from support.forged_samples import SITE_PACKAGES, SampledFile, importing, library, native, own

HEADER = "import numpy as np, pandas as pd, torch; from scipy import stats\n"
ADD = native("DOUBLE_add", f"{SITE_PACKAGES}/numpy/_core/_multiarray_umath.so")
TORCH = f"{SITE_PACKAGES}/torch/lib/libtorch_cpu.so"
IN_GROUP = 0  # in place of a line's number: on line 3, which `apply` calls from line 4


def findings(source, *groups):
    """Return the findings for a program.

    Each group is a line's number, the frames that it called, its native frames and a sample count.
    """
    file = SampledFile("t")
    file.source("app.py", HEADER + source)
    for number, python_frames, native_frames, count in groups:
        file.sample([own("<module>", number), *python_frames], native_frames, count=count)
    file.end()
    return kprof.load("t").summary().to_dict()["findings"]


def calls(number, function, python_samples):
    """Return 250 samples in a library's function, of which the rest are in NumPy."""
    package = "scipy" if function.startswith("rv_") else "pandas"
    frames = [library(function, f"{package}/core.py")]
    if number == IN_GROUP:
        number, frames = 4, [library("GroupBy.apply", "pandas/groupby.py"), own("f", 3), *frames]
    return (number, frames, [], python_samples), (number, frames, [ADD], 250 - python_samples)


GROUPS = "def f(g):\n  return g.v.sum() / 2\nr = t.groupby('k').apply(f)"
SMALL_CALLS = [  # the source, its hot line, the function called there, the line to change, advice
    (GROUPS, IN_GROUP, "Series.sum", 4, "built-in methods"),
    ("r = t.groupby('k').v.agg(lambda v: v.max())", 2, "Series.max", 2, "built-in methods"),
    ("for name in names:\n  r[name] = t[name].mean()", 3, "Series.mean", 2, "whole columns"),
    ("p = [stats.norm.sf(z) for z in zs]", 2, "rv_continuous.sf", 2, "scipy.special"),
    ("def f(z):\n  return stats.t(3)", 3, "rv_generic.__call__", 3, "scipy.special"),
]


@pytest.mark.parametrize(("source", "number", "function", "line", "advice"), SMALL_CALLS)
def test_many_small_calls_get_their_library_s_remedy(source, number, function, line, advice):
    (found,) = findings(source, *calls(number, function, 100))
    assert (found["code"], found["line"], found["saving_ns"]) == ("python-loop", line, 1000 * MS)
    assert advice in found["message"]


@pytest.mark.parametrize(("source", "number", "function"), [case[:3] for case in SMALL_CALLS])
def test_calls_on_large_data_are_real_work(source, number, function):
    assert findings(source, *calls(number, function, 25)) == []


@pytest.mark.parametrize(
    ("source", "function", "advice"),
    [
        ("for k in keys:\n  r[k] = t[t.key == k].v.sum()", "DataFrame.__getitem__", "groupby"),
        ("for t in tables:\n  r = t[t.key == t.v]", "DataFrame.__getitem__", None),
        ("for k in keys:\n  r[k] = t[t.key == 3]", "DataFrame.__getitem__", None),
        ("for part in parts:\n  t = pd.concat([t, part])", "concat", "in a list"),
        ("for part in parts:\n  t = pd.concat([head, part])", "concat", None),
        ("for i in range(n):\n  r[i] = t.iloc[0, i]", "_LocationIndexer.__getitem__", "one row"),
        ("for i in range(n):\n  r[i] = t.iloc[:, i].sum()", "Series.sum", None),
    ],
)
def test_a_loop_that_repeats_work_is_slow_whatever_the_size_of_its_table(source, function, advice):
    found = findings(source, *calls(3, function, 25))
    assert [advice in each["message"] for each in found] == [True] * bool(advice)


def test_one_call_of_a_distribution_is_not_a_loop():
    assert findings("p = stats.levy_stable.ppf(q)", *calls(2, "rv_continuous.ppf", 200)) == []


TRAINING = """\
for epoch in range(9):
    for step in range(50):
        x = x + model(x)
    x.sum().backward()
"""
DISPATCH = native("_ZN2at4_ops10mul_Tensor4callEv", TORCH)
KERNEL = native("_ZN2at6native10mul_kernelEv", TORCH)
ENGINE = [
    native("_ZN5torch8autograd6Engine7executeEv", TORCH),
    native("_ZN5torch8autograd6Engine17evaluate_functionEv", TORCH),
]


def test_small_tensors_are_blamed_on_the_loop_that_makes_them_even_for_backward():
    overhead = [(4, [], [DISPATCH], 75), (5, [], ENGINE, 125)]
    (found,) = findings(TRAINING, *overhead, (4, [], [DISPATCH, KERNEL], 50))
    assert (found["code"], found["line"], found["saving_ns"]) == ("python-loop", 3, 800 * MS)
    assert "tensors are small" in found["message"]


def test_large_tensors_get_no_finding():
    assert findings(TRAINING, (5, [], ENGINE, 100), (4, [], [DISPATCH, KERNEL], 150)) == []


@pytest.mark.parametrize(
    ("start", "line", "where"),
    [
        ("model.double()\nx = torch.zeros(3, dtype=torch.float64)", 2, "on lines 2 and 3."),
        ("x = np.ones(3)\nx = torch.from_numpy(x)", 4, "NumPy's arrays are float64"),
    ],
)
def test_float64_products_could_take_half_the_time(start, line, where):
    product = [native("mkl_blas_def_dgemm_kernel_zen", TORCH)]
    (found,) = findings(f"{start}\ny = model(x)", (4, [], product, 200), (4, [], [KERNEL], 50))
    assert (found["code"], found["line"], found["saving_ns"]) == (
        "double-precision",
        line,
        400 * MS,
    )
    assert where in found["message"]


@pytest.mark.parametrize(("routine", "count"), [("sgemm", 450), ("dgemm", 60)])
def test_float32_products_and_minor_ones_get_no_finding(routine, count):
    product = (2, [], [native(f"mkl_blas_{routine}", TORCH)], count)
    assert findings("y = model(x)", product, (2, [], [KERNEL], 500 - count)) == []


def test_slow_imports_are_named_even_if_a_library_makes_them_at_its_first_call():
    optimizer = library("SGD.__init__", "torch/optim/sgd.py")
    (found,) = findings(
        "from torch import nn\nimport json\nstep = torch.optim.SGD(weights)",
        (2, [importing()], [], 300),
        (3, [importing()], [], 20),
        (4, [optimizer, importing()], [], 400),
    )
    assert (found["code"], found["line"], found["saving_ns"]) == ("import-heavy", 4, None)
    assert (
        "1.60 s inside SGD.__init__ (app.py:4), 1.20 s for torch (app.py:2). " in found["message"]
    )
    assert "torch" not in found["data"]["message_without_source"]


@pytest.mark.parametrize(
    ("package", "count", "work"), [("torch", 450, 0), ("torch", 600, 2000), ("numba", 900, 0)]
)
def test_short_minor_or_unavoidable_imports_get_no_finding(package, count, work):
    assert (
        findings(f"import {package}\nf()", (2, [importing()], [], count), (3, [], [], work)) == []
    )


FIT = library("Model.fit", "stats/model.py")
SET_UP = library("Table.__init__", "stats/table.py")


def test_a_slow_call_into_a_package_is_split_by_that_package_s_functions():
    comprehension = library("Table.__init__.<locals>.<listcomp>", "stats/table.py")
    (found,) = findings(
        "model.fit()",
        (2, [FIT, SET_UP], [ADD], 200),
        (2, [FIT, SET_UP, comprehension, library("Series.sum", "pandas/core.py")], [], 100),
        (2, [FIT], [], 260),
        (2, [FIT, library("check", "stats/model.py")], [], 40),
    )
    assert (found["code"], found["line"], found["saving_ns"]) == ("library-heavy", 2, None)
    assert found["message"].startswith(
        "app.py:2 spent 2.40 s inside Model.fit: 50% in Table.__init__ (stats/table.py:1), "
        "43% in Model.fit (stats/model.py:1). Look for an option of stats"
    )
    assert [each["cpu_ns"] for each in found["data"]["functions"]] == [1200 * MS, 1040 * MS]


@pytest.mark.parametrize(("fit_samples", "is_named"), [(1500, True), (600, False)])
def test_a_much_smaller_saving_does_not_hide_a_slow_call_into_a_package(fit_samples, is_named):
    found = findings(
        "model.fit()\nfor name in names:\n  r[name] = t[name].mean()",
        (2, [FIT, SET_UP], [], fit_samples),
        *calls(4, "Series.mean", 100),
    )
    assert [each["code"] for each in found] == ["python-loop"] + ["library-heavy"] * is_named


@pytest.mark.parametrize(
    "groups",
    [
        [(2, [FIT, SET_UP], [], 450)],
        [(2, [FIT, SET_UP], [], 550), (3, [], [], 600)],
        [(2, [FIT], [], 550)],
        [(2, [FIT, SET_UP], [KERNEL], 550)],
        [(2, [library("merge", "pandas/a.py"), library("_join", "pandas/b.py")], [], 550)],
    ],
    ids=["short", "minor", "nothing inside", "native code has its name", "pandas"],
)
def test_a_call_is_split_only_if_that_tells_something_new(groups):
    assert findings("model.fit()\nf()", *groups) == []


def test_advice_on_an_installed_package_says_whose_code_it_is():
    path = f"{SITE_PACKAGES}/orbits/forces.py"
    file = SampledFile("t")
    file.source(path, "y = x**3\n")
    file.sample([own("<module>", 1, path)], [native("DOUBLE_power", ADD[1])], count=250)
    file.end()
    (found,) = kprof.load("t").summary().to_dict()["findings"]
    assert (found["code"], found["severity"], found["saving_ns"]) == ("slow-math", "info", None)
    assert "This code is in orbits" in found["message"]
