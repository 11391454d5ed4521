"""The findings that join a line's samples with its source."""

import math
import textwrap
from pathlib import Path

import numpy as np
import pytest

import kprof
from kprof.analysis.findings.code import advise
from kprof.analysis.findings.code.hot_code import HotCode
from kprof.analysis.findings.code.syntax import parse
from support.forged import MS
from support.forged_samples import SITE_PACKAGES, SampledFile, native, own
from support.pages import read_page

SECOND = 1000 * MS
IMPORTS = "import math, random, numba, numpy as np; from numba import njit, prange\n"
META = {"processes": [{"start_ns": 0, "wall_ns": SECOND, "cpu_ns": 0, "cpu_wait_ns": 0}] * 8}
RUN = {"meta": META, "sampling": None, "paused_ns": 0}
UMATH = f"{SITE_PACKAGES}/numpy/_core/_multiarray_umath.cpython-311-x86_64-linux-gnu.so"


def findings(source, times, compiled=False, rows=(), cores=4, other_ns=0, busiest=None):
    """Return the findings for a source, in which each key of `times` ends a hot line.

    A value has that line's milliseconds by native function and library, and under "" in itself.
    """
    text = IMPORTS + textwrap.dedent(source).strip("\n")
    lines = []
    for ending, parts in times.items():
        (number,) = [n for n, line in enumerate(text.split("\n"), 1) if line.endswith(ending)]
        total_ns = sum(parts.values()) * MS
        function = parse(text).function_at(number)
        lines.append(
            {
                "file": "/app/sim.py",
                "line": number,
                "function": function.name if function else "<module>",
                "compiled": compiled,
                "self_ns": total_ns,
                "total_ns": total_ns,
                "waiting_ns": 0,
                "samples": total_ns // (4 * MS),
                "native": [
                    {"name": key[0], "library": key[1], "ns": ms * MS}
                    for key, ms in parts.items()
                    if key
                ],
                "rows": [rows[0] | {"self_ns": total_ns}] if rows else [],
            }
        )
    if other_ns:
        lines.append(lines[0] | {"file": "other.py", "self_ns": other_ns, "native": [], "rows": []})
    lines.sort(key=lambda line: -line["self_ns"])
    summary = {"lines": lines, "rows": list(rows), **RUN}
    summary["wall_ns"] = sum(line["self_ns"] for line in lines)
    sources = {"/app/sim.py": text}
    return advise(HotCode(summary, lambda path: sources.get(path, ""), busiest or {}), cores)


def kernel(space="Serial", total_ms=1000, cpu_ms=1000, calls=10, **others):
    row = {"name": "f", "kind": "for", "space": space, "file": "/app/sim.py", "line": 2}
    return row | {"total_ns": total_ms * MS, "cpu_ns": cpu_ms * MS, "calls": calls} | others


def place(finding):
    return finding["code"], finding["line"], finding["saving_ns"] // MS


ALLOCATOR, COUNTS, POW = ("allocator", "numba"), ("reference counts", "numba"), ("pow", "libm")
BUFFER = """
    @njit
    def f(a):
        for i in {outer}(len(a)):
            for j in range(9):
                work = np.zeros({size})
                work[0] += a[i, j]
                a[i, j] = work[0]
"""
BUFFER_TIMES = {"zeros(3)": {ALLOCATOR: 300}, "= work[0]": {COUNTS: 300, ALLOCATOR: 200}}


def test_an_allocation_moves_out_of_the_loop_and_is_blamed_for_its_freeing():
    times = BUFFER_TIMES | {"+= a[i, j]": {"": 200}}
    (found,) = findings(BUFFER.format(outer="range", size=3), times, compiled=True)
    assert place(found) == ("allocating-in-loop", 6, 800)
    assert "800 ms (80.0% of its time)" in found["message"]
    assert found["suggestion"].splitlines() == [
        *("work = np.zeros(3)", "for i in range(len(a)):", "    ..."),
        "    work[:] = 0  # at line 6",
    ]


def test_an_array_expression_is_blamed_for_its_freeing_too():
    source = "def f(a):\n  d = a[0] - a[1]\n  r = d[0] * 2\n  a[2, 0] += r * d[k]"
    times = {"a[1]": {ALLOCATOR: 300}, "d[k]": {ALLOCATOR: 600}}
    (found,) = findings(source, times, compiled=True)
    assert place(found) == ("allocating-in-loop", 3, 900) and "also" not in found["message"]


def test_a_buffer_never_moves_out_of_a_parallel_loop_and_its_saving_is_wall_time():
    rows = [kernel("Threads", total_ms=200, cpu_ms=800)]
    (found,) = findings(BUFFER.format(outer="prange", size=3), BUFFER_TIMES, True, rows)
    assert found["suggestion"].splitlines()[1] == "for j in range(9):"
    assert found["saving_ns"] == 200 * MS


def test_a_function_that_returns_new_arrays_shares_a_finding_with_its_caller():
    source = "def g(s):\n  return np.array([s[1], 0])\ndef f(s):\n  while s[0]:\n    s = s + g(s)"
    times = {"0])": {ALLOCATOR: 300}, "+ g(s)": {ALLOCATOR: 500}}
    (found,) = findings(source, times, compiled=True)
    assert (found["name"], *place(found)) == ("f", "allocating-in-loop", 6, 800)
    assert len(findings(source.replace("def g", "def h"), times, compiled=True)) == 2


def test_a_buffer_whose_size_changes_is_not_moved():
    times = {"zeros(j)": {ALLOCATOR: 900}}
    (found,) = findings(BUFFER.format(outer="range", size="j"), times, compiled=True)
    assert "    work = work_store[:j]  # at line 6" in found["suggestion"].splitlines()
    assert "largest size" in found["message"]


@pytest.mark.parametrize(
    ("expression", "element"),
    [
        ("a[i] - a[0]", "a[i, k] - a[0, k]"),
        ("2 * a[i, :]", "2 * a[i, k]"),
        ("a[i] * mass[i]", None),  # mass[i] may be a number
        ("a[i, 1:] - a[0, 1:]", None),
    ],
)
def test_an_array_expression_becomes_a_loop_only_if_the_shapes_are_known(expression, element):
    source = f"def f(a, mass):\n  for i in range(9):\n    d = {expression}"
    (found,) = findings(source, {expression: {ALLOCATOR: 900}}, compiled=True)
    assert (found["suggestion"] and found["suggestion"].split(" = ")[-1]) == element


@pytest.mark.parametrize(("outer", "inner", "index"), [("k", "i", "m"), ("k", "m", "m_")])
def test_the_loop_over_elements_spares_the_counters_around_it(outer, inner, index):
    loops = f"def f(a):\n  for {outer} in range(9):\n    for {inner} in range(9):\n"
    times = {"- a[0]": {ALLOCATOR: 900}}
    (found,) = findings(f"{loops}      d = a[{inner}] - a[0]", times, compiled=True)
    assert f"for {index} in range(len(d)):" in found["suggestion"]


@pytest.mark.parametrize(
    ("parts", "other_ns"),
    [({ALLOCATOR: 200, "": 800}, 0), ({ALLOCATOR: 900}, 20 * SECOND), ({ALLOCATOR: 60}, 0)],
    ids=["minor cause", "minor function", "few samples"],
)
def test_a_small_cost_gets_no_finding(parts, other_ns):
    source = BUFFER.format(outer="range", size=3)
    assert findings(source, {"zeros(3)": parts}, compiled=True, other_ns=other_ns) == []


def test_workers_that_run_a_line_side_by_side_save_wall_time_once():
    busiest = {("/app/sim.py", 2): 250 * MS}
    (found,) = findings("y = x**1.5", {"1.5": {POW: 1000}}, compiled=True, busiest=busiest)
    assert found["saving_ns"] == 225 * MS


@pytest.mark.parametrize(
    ("statement", "function"),
    [
        *((f"y = x**{n}", "pow") for n in (3, 4, 5, 7, 12, -1.5, 0.25, 2.75, -6, "(3 / 2)")),
        ("y = np.power(x + 1, 3) - (2 * x) ** -0.5", "pow"),
        ("y = (x + 1) ** 3 if True else 0", "pow"),
        ("y = np.array([(v + 1) ** 2.5 for v in x])", "pow"),
        ("y = 2**x + np.e ** (-x)", "pow"),
        ("y = x**EXPONENT", "pow"),
        ("y **= 3", "pow"),
        ("y = np.hypot(x, x - 1)", "hypot"),
        ("y = np.abs(x + 1j)", "hypot"),
        ("y = (x - 5) % 0.7", "fmod"),
        ("y %= EXPONENT - 3", "fmod"),
    ],
)
def test_the_suggested_formula_gives_the_same_values_without_the_slow_function(statement, function):
    source = f"EXPONENT = 3.5\n{statement}"
    (found,) = findings(source, {statement: {(function, "libm"): 1000}}, compiled=True)
    assert place(found) == ("slow-math", 3, 900)
    suggestion = found["suggestion"]
    assert not any(slow in suggestion.replace("** 2", "") for slow in ("**", "%", "power", "hypot"))

    def value_of(code):
        x = np.linspace(0.31, 2.93, 7)
        names = {"np": np, "math": math, "x": x, "y": x + 0.01, "EXPONENT": 3.5}
        exec(code, names)
        return names["y"]

    np.testing.assert_allclose(value_of(suggestion), value_of(statement), rtol=1e-12)


@pytest.mark.parametrize(
    "source",
    ["y = x**1.3", "y = x**2 * x**p", "p = 3\np = 1.3\ny = x**p", "p = 3\ndef f(p):\n  y = x**p"],
)
def test_a_power_with_no_known_cheaper_form_gets_no_finding(source):
    assert findings(source, {source.split("\n")[-1]: {POW: 1000}}, compiled=True) == []


def test_a_condition_is_rewritten_without_its_body():
    source = "while abs(z) < 2:\n  z = abs(z) * z"
    (found,) = findings(source, {"< 2:": {("hypot", "libm"): 1000}}, compiled=True)
    assert found["suggestion"] == "while np.sqrt(z.real ** 2 + z.imag ** 2) < 2:"


PYTHON_LOOP = """
    def term(x):
        return math.sin(x) * x
    def total(values):
        result = 0.0
        for value in values:
            result += {call}(value)
        return result
    for step in range(10):
        print(total(np.ones(step)))
"""


def test_the_smallest_function_that_holds_the_time_is_compiled_with_its_callees():
    times = {"* x": {"": 300, ("math.sin", "Python"): 200}, "(value)": {"": 500}, ")))": {"": 20}}
    (found,) = findings(PYTHON_LOOP.format(call="term"), times)
    assert place(found) == ("python-loop", 6, 600)
    assert found["suggestion"].splitlines() == [
        *("@njit(cache=True)", "def term(x): ...", "@njit(cache=True)", "def total(values): ...")
    ]


def test_the_saving_from_compiling_allows_for_starting_numba():
    source = PYTHON_LOOP.format(call="abs")
    (found,) = findings(source, {"(value)": {"": 400}})
    assert found["saving_ns"] is None and "only in a longer run" in found["message"]
    assert found["suggestion"].endswith("def total(values): ...")
    compilation = kernel(kind="compile", self_ns=0, per_process_ns=[])
    (found,) = findings(source, {"(value)": {"": 400}}, rows=[compilation])
    assert found["saving_ns"] == 360 * MS and "Starting" not in found["message"]


def test_a_loop_s_calls_into_compiled_code_are_named():
    source = PYTHON_LOOP.format(call="term").replace("def term", "@njit\n    def term")
    (found,) = findings(source, {"(value)": {"": 300, ("dispatcher", "numba"): 700}})
    assert 'each call from Python to "term"' in found["message"]


@pytest.mark.parametrize("call", ["str", "unknown", "value.lower", "np.fft.fft", "table['a'].sum"])
def test_a_loop_that_numba_cannot_compile_gets_no_advice_to_compile_it(call):
    assert findings(PYTHON_LOOP.format(call=call), {"(value)": {"": 1000}}) == []


def test_a_loop_over_large_arrays_is_fine_and_one_over_tiny_arrays_is_not():
    source = PYTHON_LOOP.format(call="np.sum")
    assert findings(source, {"(value)": {"": 50, ("sum", "NumPy"): 950}}) == []
    assert findings(source, {"(value)": {"": 300, ("multiply", "NumPy"): 700}}) == []
    tiny = {"": 200, ("ufunc call", "NumPy"): 300, ("sum", "NumPy"): 500}
    (found,) = findings(source, {"(value)": tiny})
    assert "fixed cost" in found["message"]


def test_a_method_s_loop_moves_to_a_function_of_its_inputs():
    source = """
        class Walk:
            def run(self, steps):
                position = 0.0
                for i in range(steps):
                    step = self.scale * random.random()
                    position += step
    """
    (found,) = findings(source, {"random()": {"": 1000}})
    assert found["suggestion"].splitlines()[1:] == [
        "def loop(steps, scale, position):",
        "    for i in range(steps): ...",
        "    return position",
        "position = loop(steps, scale, position)",
    ]
    assert "random state" in found["message"]


def test_the_variable_of_a_loop_on_one_line_is_not_one_of_its_inputs():
    source = """
        total = 0.0
        for i in range(steps): total += i * 0.5
    """
    (found,) = findings(source, {"* 0.5": {"": 1000}})
    assert "def loop(total, steps):" in found["suggestion"]


@pytest.mark.parametrize(
    ("source", "library", "advice"),
    [
        ("for _, row in table.iterrows(): s += row['a']", "pandas", "whole columns"),
        ("for i in range(9): s += table.loc[i, 'a']", "pandas", "whole columns"),
        ("s = table.apply(price, axis=1)", "pandas", "whole columns"),
        ("s = np.apply_along_axis(f, 1, a)", "numpy", "axis="),
        ("g = np.vectorize(f)\ns = g(a)", "numpy", "numba.vectorize"),
    ],
)
def test_a_loop_through_a_library_gets_that_library_s_remedy(source, library, advice):
    (found,) = findings(source, {source.split("\n")[-1]: {"": 100, ("call", library): 900}})
    assert (found["code"], found["saving_ns"]) == ("python-loop", 900 * MS)
    assert advice in found["message"]


SERIAL_LOOP = """
    @njit({options})
    def f(a, b):
        total = 0.0
        for step in range(9):
            for i in {inner}(1, len(a)):
                {body}
"""


def serial_loop(body, options="parallel=True", inner="range", rows=None, cores=4):
    source = SERIAL_LOOP.format(options=options, inner=inner, body=body)
    rows = rows or [kernel("Threads" if "parallel" in options else "Serial")]
    return findings(source, {body: {"": 1000}}, True, rows, cores)


@pytest.mark.parametrize(
    ("body", "line"),
    [("a[i] = b[i - 1] + a[i]", 6), ("a[step, i] = a[step, i - 1]", 5), ("total += a[i]", 5)],
)
def test_the_outermost_independent_loop_is_the_one_to_make_parallel(body, line):
    (found,) = serial_loop(body)
    assert place(found) == ("not-parallel", line, 750)
    assert " in prange(" in found["suggestion"]


@pytest.mark.parametrize("body", ["a[i] = a[i - 1]", "a[b[i]] += 1", "total = total * 2 + a[i]"])
def test_prange_is_not_advised_for_a_loop_with_a_dependence(body):
    (found,) = serial_loop(body)
    assert (found["code"], found["saving_ns"], found["suggestion"]) == ("not-parallel", None, None)


def test_prange_needs_the_parallel_option():
    (found,) = serial_loop("a[i] = b[i]", "cache=True", "prange")
    assert place(found) == ("not-parallel", 6, 750)
    assert found["suggestion"].splitlines()[0] == "@njit(parallel=True, cache=True)"


def test_no_parallel_loop_is_advised_where_it_would_not_help():
    body = "a[i] = b[i]"
    assert serial_loop(body, "") == []  # it was never meant to be parallel
    assert serial_loop(body, cores=1) == []
    assert serial_loop(body, rows=[kernel("Threads", calls=10**6)]) == []
    launched = kernel("Threads", name="f: loop at line 6", kind="loop")
    assert serial_loop(body, rows=[kernel("Threads"), launched]) == []
    parallel_caller = kernel("Threads", line=50)
    assert serial_loop(body, "", "prange", rows=[parallel_caller]) == []


@pytest.mark.parametrize("text", ["%time x", "x = " + "-" * 5000 + "1", "(" * 500, "x = 1\0", ""])
def test_source_that_cannot_be_analysed_has_no_hot_statement(text):
    line = {"file": "a.py", "line": 1, "compiled": False, "self_ns": SECOND, "total_ns": SECOND}
    line |= {"waiting_ns": 0, "samples": 250, "native": [], "rows": [], "function": "f"}
    summary = {"lines": [line], "rows": [], "wall_ns": SECOND, **RUN}
    assert advise(HotCode(summary, lambda path: text, {}), 2) == []


@pytest.fixture
def cubes():
    file = SampledFile("t")
    file.source("app.py", "import numpy as np\ny = secret**3 + len('<b>\x1b')\n")
    file.sample([own("<module>", 2)], [native("DOUBLE_power", UMATH)], count=250)
    file.end()


def test_the_text_report_shows_the_change_as_code(cubes, run_main):
    (found,) = kprof.load("t").summary().to_dict()["findings"]
    assert (found["file"], found["line"], found["saving_ns"]) == ("app.py", 2, 700 * MS)
    text = run_main("report", "t").stdout
    assert "\n      y = secret * secret * secret + len('<b>\\x1b')\n" in text


def test_the_page_has_the_code_only_with_source(cubes, run_main):
    run_main("report", "t", "-o", "plain.html")
    run_main("report", "t", "-o", "source.html", "--source")
    plain, with_source = read_page("plain.html"), read_page("source.html")
    assert "secret" not in str(plain) + Path("plain.html").read_text()
    assert "--source" in plain["findings"][0]["message"]
    assert with_source["findings"][0]["suggestion"].startswith("y = secret * secret")
    assert "len(&#x27;&lt;b&gt;" in Path("source.html").read_text()
