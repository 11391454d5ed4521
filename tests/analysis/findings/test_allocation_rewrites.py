"""The code that `allocating-in-loop` suggests gives the same results as the code it replaces."""

import textwrap

import numpy as np
import pytest

from kprof.analysis.findings.code.allocations import _advice
from kprof.analysis.findings.code.syntax import parse

PROGRAM = """\
import numba, numpy as np
def f(a, mass, out):
    r, d = 0.0, a[0] * 1
    for i in {loop}(len(mass)):
{statement}
        out[i, 0] += r + d[0] + d[-1] + a[i, 1]
    return out
"""
LINE = 5


def program(statement, loop="range"):
    return PROGRAM.format(statement=textwrap.indent(statement, " " * 8), loop=loop)


def suggestion(statement, loop="range"):
    return _advice(parse(program(statement, loop)), LINE)[1]


def result_of(statement):
    names = {"LENGTH": 3}
    exec(program(statement), names)
    rng = np.random.default_rng(0)
    return names["f"](rng.random((4, 3)), rng.random(4), np.zeros((4, 3)))


@pytest.mark.parametrize(
    "statement",
    [
        "d = a[i] * mass[i] - a[0, :]",
        "d = -np.sqrt(a[i]) / mass[0]",
        "out[i] += mass[i] * d",
        "out[i, :] = 2 * a[i] + d",
        "d -= 0.5 * a[i]",
        "r = np.sqrt(np.sum((a[i] - a[0]) ** 2))",
        "r += mass[i] / (1 + np.linalg.norm(a[i] - d))",
        "r = (a[i] * d).sum()",
    ],
)
def test_an_array_expression_becomes_a_loop_over_elements(statement):
    code = suggestion(statement)
    assert "for k in range(" in code and not any(each in code for each in ("sum", "norm"))
    np.testing.assert_allclose(result_of(code), result_of(statement), rtol=1e-12)


@pytest.mark.parametrize(
    "statement",
    ["d = d + a[i]", "d = g(a[i]) * 2", "r = np.sum(a[i] @ a)", "d = a[i, 1:] * 2", "d = x * y"],
)
def test_an_expression_that_has_no_safe_loop_gets_no_code(statement):
    assert suggestion(statement) is None


def test_an_array_of_a_few_values_becomes_a_tuple():
    assert suggestion("d = np.array([r, mass[i]])") == "d = (r, mass[i])"


def test_an_array_whose_size_changes_becomes_a_part_of_a_larger_one():
    assert suggestion("d = np.ones(i + 1, dtype=int)").splitlines() == [
        *("d_store = np.ones(LARGEST, dtype=int)", "for i in range(len(mass)):", "    ..."),
        *("    d = d_store[:i + 1]  # at line 5", "    d[:] = 1  # at line 5"),
    ]


def test_each_thread_gets_its_own_row():
    start, *_, own_row = suggestion("d = np.empty(3)", "numba.prange").splitlines()
    assert start.startswith("d_store = np.empty((numba.get_num_threads(), 3 + 16))  #")
    assert own_row == "    d = d_store[numba.get_thread_id(), :3]  # at line 5"


def test_a_function_without_a_loop_takes_its_array_from_its_caller():
    tree = parse("import numpy as np\ndef f(x):\n  work = np.zeros(3)")
    assert _advice(tree, 3)[1].splitlines() == [
        *("work = np.zeros(3)  # once, in the caller", "def f(x, work):", "    ..."),
        "    work[:] = 0  # at line 3",
    ]
