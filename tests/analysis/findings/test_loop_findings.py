"""`not-vectorised` and `strided`, on forged samples in the loops of real compiled code."""

import itertools
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest

import kprof
from support.forged_loops import Kernel, computing, waiting_for_memory
from support.forged_samples import SAMPLE_NS, SampledFile, native, own
from support.pages import page_data

HEADER = "import math\nimport numpy as np\nfrom numba import njit, prange\n"
LOOP_NS = 400 * SAMPLE_NS
VECTOR, MATRIX = np.ones(4), np.ones((4, 4))

SUM = """
@njit
def kernel(a, b):
    total = 0.0
    for i in range(a.size):
        total += a[i] * b[i]
    return total
"""
COLUMNS = """
@njit
def kernel(a):
    for j in range(a.shape[1]):
        for i in range(a.shape[0]):
            a[i, j] = 2 * a[i, j] + 1
"""


@pytest.fixture
def compile_kernel(tmp_path):
    return lambda text, *arguments: Kernel.from_text(tmp_path, HEADER + text, *arguments)


@pytest.fixture
def findings(tmp_path_factory):
    def find(kernel, samples=computing, loop=None, **options):
        offsets = samples(loop or kernel.main_loop)
        summary = kernel.summary(tmp_path_factory.mktemp("trace"), offsets, **options)
        return [
            each for each in summary["findings"] if each["code"] in ("not-vectorised", "strided")
        ]

    return find


def with_suggestion(suggestion):
    """Return the kernel that a suggestion of a decorator and a loop describes."""
    first_lines, _, loop = suggestion.partition(" ...\n")
    return "\n".join(["", first_lines, loop, ""])


def test_a_sum_is_advised_fastmath_unless_it_is_short_or_waits_for_memory(compile_kernel, findings):
    kernel = compile_kernel(SUM, VECTOR, VECTOR)
    (found,) = findings(kernel)
    assert (found["code"], found["file"], found["line"]) == ("not-vectorised", kernel.path, 8)
    assert found["suggestion"] == "@njit(fastmath=True)\ndef kernel(a, b): ..."
    assert "its sum on line 9" in found["message"] and "last digits can change" in found["message"]
    assert found["data"] == {
        "reasons": ["sum"],
        "remark": None,
        "loop_ns": LOOP_NS,
        "changes_results": True,
    }
    assert 0.5 * LOOP_NS < found["saving_ns"] < 0.9 * LOOP_NS

    assert not findings(kernel, waiting_for_memory)
    assert not findings(kernel, loop=kernel.loops[-1])  # the remainder of the unrolled loop

    # The same code, but the source says that it has the option already, or that it may have it.
    for decorator in ("@njit(fastmath={'nnan'})", "@njit(**dict(fastmath=True))"):
        with open(kernel.path, "w") as file:
            file.write(HEADER + SUM.replace("@njit", decorator))
        assert not findings(kernel)


def test_fastmath_is_limited_in_a_function_that_tests_for_nan(compile_kernel, findings):
    text = SUM.replace("return total", "return 0.0 if math.isnan(total) else total")
    (found,) = findings(compile_kernel(text, VECTOR, VECTOR))
    assert found["suggestion"].startswith('@njit(fastmath={"reassoc", "nsz"})')
    fixed = compile_kernel(
        text.replace("@njit", found["suggestion"].splitlines()[0]), VECTOR, VECTOR
    )
    assert fixed.vector_loops and not findings(fixed)


def test_a_zero_check_is_blamed_on_the_inlined_function_that_divides(compile_kernel, findings):
    text = """
@njit(nogil=True)
def ratio(x, y):
    return x / y

@njit
def kernel(a, b, out):
    for i in range(a.size):
        out[i] = ratio(a[i], b[i])
"""
    (found,) = findings(compile_kernel(text, VECTOR, VECTOR, VECTOR))
    assert found["suggestion"] == '@njit(nogil=True, error_model="numpy")\ndef ratio(x, y): ...'
    assert "inf or nan" in found["message"] and found["line"] == 11
    assert found["saving_ns"] == pytest.approx(LOOP_NS / 2, rel=0.01)  # the divider sets the limit


def test_every_function_that_divides_needs_the_option(compile_kernel, findings):
    text = """
@njit
def ratio(x, y):
    return x / y

@njit
def kernel(a, b, out):
    for i in range(a.size):
        first = 1 / a[i]
        second = b[i] / a[i]
        out[i] = ratio(first * second, b[i])
"""
    kernel = compile_kernel(text, VECTOR, VECTOR, VECTOR)
    (found,) = findings(kernel)
    assert found["suggestion"].count('@njit(error_model="numpy")') == 2
    assert not findings(kernel, data=kernel.as_cached())  # it cannot tell which of them divides


def test_the_suggested_code_removes_several_obstacles_at_once(compile_kernel, findings):
    text = """
@njit
def kernel(x, taps, out, i):
    for k in range(taps.size):
        out[0] += taps[k] * x[i - k]
"""
    arguments = np.arange(64.0), np.arange(40.0), np.zeros(1), 50
    slow = compile_kernel(text, *arguments)
    (found,) = findings(slow)
    assert found["data"]["reasons"] == ["sum", "sum-in-array", "wraparound"]
    fixed = compile_kernel(with_suggestion(found["suggestion"]), *arguments)
    assert fixed.vector_loops and not findings(fixed)
    results = np.zeros(1), np.zeros(1)
    for kernel, out in zip((slow, fixed), results, strict=True):
        kernel.function(*arguments[:2], out, 50)
    assert results[0] == results[1] != 0


@pytest.mark.parametrize(
    "body",
    [
        "total = total * a[i] + 1 / b[i]",  # a recurrence
        "total += math.exp(a[i])",
        "total += a[int(b[i])]",
        "if b[i] == 0:\n    break\ntotal += a[i] / b[i]",  # its own test, which no option removes
    ],
)
def test_a_loop_that_would_stay_scalar_gets_no_finding(compile_kernel, findings, body):
    text = SUM.replace("        total += a[i] * b[i]", textwrap.indent(body, " " * 8))
    assert not findings(compile_kernel(text, VECTOR, VECTOR))


def test_a_function_without_line_tables_is_advised_too(compile_kernel, findings):
    kernel = compile_kernel(SUM, VECTOR, VECTOR)
    (found,) = findings(kernel, data=kernel.as_cached())
    assert (found["line"], found["suggestion"].splitlines()[0]) == (8, "@njit(fastmath=True)")


def test_the_slow_axis_depends_on_the_arrays_order(compile_kernel, findings):
    kernel = compile_kernel(COLUMNS, MATRIX)
    (found,) = findings(kernel, waiting_for_memory, kernel.scalar_loops[0])
    assert (found["code"], found["line"], found["data"]["arrays"]) == ("strided", 8, ["a"])
    assert found["suggestion"].splitlines()[:2] == [
        "for i in range(a.shape[0]):",
        "    for j in range(a.shape[1]):",
    ]
    assert "waiting for memory" in found["message"] and not found["data"]["changes_results"]
    assert 0.6 * LOOP_NS < found["saving_ns"] < LOOP_NS
    assert not findings(compile_kernel(COLUMNS, MATRIX.T), waiting_for_memory)

    with open(kernel.path, "w") as file:  # a subscript can have no index at all
        file.write(HEADER + COLUMNS.replace("+ 1", "+ offset[()]"))
    assert findings(kernel, waiting_for_memory, kernel.scalar_loops[0])

    by_rows = COLUMNS.replace("a[i, j]", "a[j, i]")
    kernel = compile_kernel(by_rows, MATRIX.T)
    (found,) = findings(kernel, waiting_for_memory, kernel.scalar_loops[0])
    assert "Fortran-ordered or transposed" in found["message"]


def test_column_sums_are_rewritten_with_an_array_of_totals(compile_kernel, findings):
    text = """
@njit
def kernel(a, out):
    for j in range(a.shape[1]):
        total = 0.0
        for i in range(a.shape[0]):
            total += a[i, j]
        out[j] = total / 2
"""
    (found,) = findings(compile_kernel(text, MATRIX, VECTOR))
    body = textwrap.indent(found["suggestion"], "    ")
    fixed = compile_kernel(f"@njit\ndef kernel(a, out):\n{body}\n", MATRIX, VECTOR)
    a, out = np.arange(12.0).reshape(3, 4), np.zeros(4)
    fixed.function(a, out)
    assert out.tolist() == (a.sum(axis=0) / 2).tolist() and fixed.vector_loops


def test_a_page_without_source_has_no_array_or_counter_in_its_findings(compile_kernel):
    text = re.sub(r"\bj\b", "marker_j", re.sub(r"\ba\b", "marker", COLUMNS))
    kernel = compile_kernel(text, MATRIX)
    advice = {text: "the loop on line 7 the innermost"}
    advice[text.replace("2 * marker[i, ", "marker[i + 1, 1 + ")] = "Store it in Fortran order"
    for number, (source, expected) in enumerate(advice.items()):
        Path(kernel.path).write_text(HEADER + source)  # the same code, with another source
        summary = kernel.summary(Path(f"t{number}"), waiting_for_memory(kernel.scalar_loops[0]))
        assert "a distant element of marker." in summary["findings"][0]["message"]
        data = page_data(f"t{number}")
        assert (
            expected in data["findings"][0]["message"] and "scalar" in data["lines"][0]["verdict"]
        )
        assert "marker" not in str(data) + Path("r.html").read_text()


def test_loops_that_use_their_own_output_are_not_reordered(compile_kernel, findings):
    kernel = compile_kernel(COLUMNS.replace("2 * a[i, j]", "a[i + 1, j + 1]"), MATRIX)
    (found,) = findings(kernel, waiting_for_memory, kernel.scalar_loops[0])
    assert found["suggestion"].startswith("a = np.asfortranarray(a)")


def test_a_view_is_copied_only_if_it_is_used_often(compile_kernel, findings):
    text = """
@njit
def kernel(x, y):
    for i in range(x.size):
        y[i] += 2 * x[i]
"""
    kernel = compile_kernel(text, MATRIX[:, 0], VECTOR)
    (found,) = findings(kernel, waiting_for_memory, kernel.scalar_loops[0])
    assert found["code"] == "strided" and found["data"]["arrays"] == ["x"]
    assert found["suggestion"].startswith("x = np.ascontiguousarray(x)")
    assert "given x as" in found["message"]
    assert "given an argument as" in found["data"]["message_without_source"]
    assert not findings(kernel, waiting_for_memory, kernel.scalar_loops[0], calls=1)


PERIODIC = """
@njit
def kernel(u, out):
    n = u.size
    for i in range(u.size):
        right = (i + 2) % n
        out[i] = u[(i - 1 + n) % n] - u[right]
"""


def test_a_periodic_loop_is_split_into_its_middle_and_its_ends(compile_kernel, findings):
    slow = compile_kernel(PERIODIC, VECTOR, VECTOR)
    (found,) = findings(slow)
    assert (found["code"], found["line"]) == ("not-vectorised", 8)
    start, _, old_body = PERIODIC.partition("    for i in range(u.size):\n")
    loops = textwrap.indent(found["suggestion"].rpartition("\n")[0], "    ")
    fixed = compile_kernel(f"{start}{loops}\n{old_body}", VECTOR, VECTOR)
    u, out = np.arange(50.0) ** 2, np.zeros(50)
    fixed.function(u, out)
    assert out.tolist() == (np.roll(u, 1) - np.roll(u, -2)).tolist()
    assert fixed.vector_loops and not findings(fixed)

    # The same code, but the source says that any iteration may wrap, or that their order matters.
    for old, new in [("i + 2", "i * 2"), ("2) % n", "2) % 7"), ("out[i] =", "u[i] =")]:
        Path(slow.path).write_text(HEADER + PERIODIC.replace(old, new))
        assert not findings(slow)


def test_reordered_loops_get_the_options_that_make_them_vector_code(compile_kernel, findings):
    kernel = compile_kernel(COLUMNS.replace("2 * a", "2 / a"), MATRIX)
    (found,) = findings(kernel, loop=kernel.scalar_loops[0])
    assert found["suggestion"].startswith("for i in range(a.shape[0]):")
    assert found["suggestion"].endswith('@njit(error_model="numpy")\ndef kernel(a): ...')


def test_an_array_with_few_columns_is_stored_by_columns_instead(compile_kernel, findings):
    kernel = compile_kernel(f"{COLUMNS}AXES = 3\npoints = np.zeros((1000, AXES))\n", MATRIX)
    (found,) = findings(kernel, loop=kernel.scalar_loops[0])
    assert found["suggestion"].startswith("a = np.asfortranarray(a)")


def test_a_slow_power_comes_with_the_options_that_its_loop_then_needs(compile_kernel, tmp_path):
    def suggestion(statement, *callees):
        kernel = compile_kernel(SUM.replace("total += a[i] * b[i]", statement), VECTOR, VECTOR)
        file = SampledFile(folder := tmp_path / str(len(statement)))
        file.source(kernel.path, Path(kernel.path).read_text())
        frame, pairs = file.compiled(kernel.data), itertools.pairwise(kernel.main_loop)
        returns = [after.offset for before, after in pairs if before.mnemonic == "call"]
        for offset, name in zip(returns, callees, strict=False):
            stack = [frame._replace(line=offset), native(name, "/lib/libm.so.6")]
            file.sample([own("<module>", 1)], stack, count=200)
        file.end()
        (found,) = kprof.load(folder).summary().to_dict()["findings"]
        return found["suggestion"].splitlines()

    statement, _, decorator, _ = suggestion("total += a[i] ** -1.5", "pow")
    assert decorator == '@njit(error_model="numpy", fastmath=True)'
    text = SUM.replace("total += a[i] * b[i]", statement).replace("@njit", decorator)
    assert compile_kernel(text, VECTOR, VECTOR).vector_loops
    # With another call, the loop would stay scalar.
    assert len(suggestion("total += math.sin(a[i] ** -1.5)", "pow", "sin")) == 1


def test_the_time_of_a_call_says_whether_its_arrays_can_be_in_the_cache(compile_kernel, findings):
    kernel = compile_kernel(SUM, VECTOR, VECTOR)
    # One pass that takes 160 ms is over arrays far larger than the cache.
    assert not findings(kernel, has_place=True)
    (found,) = findings(kernel, waiting_for_memory, has_place=True, calls=4000)
    assert found["saving_ns"] == pytest.approx(LOOP_NS / 2, rel=0.05)

    text = SUM.replace("    for i", "    for step in range(99):\n      for i")
    assert findings(compile_kernel(text, VECTOR, VECTOR), has_place=True)


def test_a_ufunc_in_the_loop_for_any_strides_is_advised_an_explicit_loop(compile_kernel, findings):
    # numba's loop for a ufunc is written in LLVM's language. This function compiles to its like.
    text = "from numba import vectorize\n@njit\ndef kernel(x, y):\n    y += x\n"
    kernel = compile_kernel(text, MATRIX[:, 0], MATRIX[:, 1])
    loop = next(each for each in kernel.scalar_loops if "addsd" in str(each))
    Path(kernel.path).write_text(HEADER + text.replace("@njit", "@vectorize"))
    found = next(each for each in findings(kernel, loop=loop) if each["code"] == "not-vectorised")
    assert found["suggestion"].endswith("out.flat[i] = kernel(x.flat[i], y.flat[i])")
    assert "# if x is a number, write x for x.flat[i]" in found["suggestion"]
    call = "a = np.ones(9)\na = kernel(a.sum() / 2, a)\n"
    Path(kernel.path).write_text(HEADER + text.replace("@njit", "@vectorize") + call)
    found = next(each for each in findings(kernel, loop=loop) if each["code"] == "not-vectorised")
    assert found["suggestion"].endswith("out.flat[i] = kernel(x, y.flat[i])")
    Path(kernel.path).write_text(HEADER + text)
    assert "not-vectorised" not in [each["code"] for each in findings(kernel, loop=loop)]


def test_a_loop_that_uses_whole_rows_gains_nothing_if_memory_limits_it(compile_kernel, findings):
    text = """
@njit
def kernel(a, out):
    for i in range(len(out)):
        out[i] = a[i, 0] + a[i, 1]
"""
    kernel = compile_kernel(text, MATRIX, VECTOR)
    assert not findings(kernel, waiting_for_memory, kernel.scalar_loops[0])
    Path(kernel.path).write_text(HEADER + text.replace("a[i, 1]", "1"))  # it uses one column
    assert findings(kernel, waiting_for_memory, kernel.scalar_loops[0])
