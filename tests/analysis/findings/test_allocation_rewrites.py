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
    names = {"LENGTH": 3, "DTYPE": float}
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
        "r = np.linalg.norm(a[i] * 1j + d)",
        "out[i] -= mass[i] * out[0]",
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


@pytest.mark.parametrize(
    "statements",
    [
        "a[i] -= a[i, 0] * a[0]",  # the first step would change the factor
        "d -= d[0] * a[i]",
        "out[i] = out[:, 0] * 2",
        "a[i] /= 2 * row[0]\nrow = a[i]",
        "row -= a[i, 0] * d\nq, row = 0, a[i]",
        "out += 2 * d",  # it is broadcast over the rows
        "m += d[:, None] * d",
        "q = [np.sum(a[i] * d) for i in range(2)]",
        "r = np.sum(a[i + 1] * d) if i < 3 else 0",
        "d = a[i] - a[0]\nparts.append(d)",  # each would be the same array
        "d = a[i] - a[0]\nprevious = d",
        "d = a[i] - a[0]\nd = a[1]",  # the next iteration would write to `a`
        "d = np.zeros(3)\nold, d = d, old",
        "d = np.zeros(i)\nparts.append(d)",
        "d = np.array([r, r])\nq = d + d",  # that would join the tuples
        "d = np.array([r, r])\nd[0] += 1",
        "d = np.array([[r, r], [r, r]])",
    ],
)
def test_no_code_is_suggested_that_would_change_the_result(statements):
    assert suggestion(statements) is None


def test_a_sum_of_integers_stays_exact():
    names = {"a": np.array([[2**53, 1]]), "i": 0}
    exec(suggestion("r = np.sum(a[i])"), names)
    assert int(names["r"]) == 2**53 + 1


def test_the_array_for_an_expression_is_never_shared_by_threads():
    assert suggestion("d = a[i] - a[0]").splitlines()[0].endswith("before the loop at line 4")
    assert suggestion("d = a[i] - a[0]", "numba.prange") is None
    nested = parse(program("for j in range(i):\n    d = a[i] - a[j]", "numba.prange"))
    assert _advice(nested, LINE + 1)[1].splitlines()[0].endswith("before the loop at line 5")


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
    assert "(1 << n) + 16" in suggestion("d = np.empty(1 << n)", "numba.prange")
    assert suggestion("d = np.empty(a.shape)", "numba.prange") is None


def test_a_function_without_a_loop_takes_its_array_from_its_caller():
    tree = parse("import numpy as np\ndef f(x):\n  work = np.zeros(3)")
    assert _advice(tree, 3)[1].splitlines() == [
        "work = np.zeros(3)  # in the caller, once in each thread",
        *("def f(x, work):", "    ...", "    work[:] = 0  # at line 3"),
    ]
