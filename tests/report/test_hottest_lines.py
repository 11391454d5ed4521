"""The hottest lines in the text report, the notebook's fragment and the HTML page."""

import re
import sys
from types import SimpleNamespace

import pytest
from rich.cells import cell_len

import kprof
from kprof.analysis.summary.details import Details
from kprof.report.canvas import Canvas
from kprof.report.html.inline import Display, fragment
from kprof.report.html.page import write_page
from kprof.report.text.summary import draw_report
from kprof.tracefile.read.run import open_run
from support import forged
from support.cli_helpers import record_solver
from support.pages import read_page
from support.sampled_summary import MS, function, line, with_samples


@pytest.fixture
def no_events():
    forged.File("t", 1).end()
    return kprof.load("t").summary().to_dict()


@pytest.fixture
def solver(clock):
    record_solver(clock)
    return kprof.load("t").summary().to_dict()


def report(summary, width=80, top=None, encoding="utf-8"):
    return draw_report(summary, Canvas(width, encoding), top).plain()


def listed(summary, width=80):
    """Return the lines of the report's table of the hottest lines."""
    table = report(summary, width).partition("\nHottest lines")[2]
    return table.partition("\n  Elsewhere")[0].splitlines()[1:]


def test_a_program_without_events_gets_its_lines_with_the_largest_cause_first(no_events):
    assert report(with_samples(no_events)).splitlines()[3:] == [
        "Hottest lines (of 2.00 s of CPU time, sampled in all threads; ~ is uncertain)",
        "  50.0%   1.00 s  model.py:6   c = a @ b  90% dgemm (OpenBLAS)",
        "waiting   700 ms  model.py:7   time.sleep(0.1)",
        "  19.0%   380 ms  model.py:15  total += x * x",
        "  ~1.0%  20.0 ms  model.py:14  for x in c.flat:",
        "  Elsewhere: imports 20%, the compiler 10%",
        "",
        "For more: `kprof report TRACE --full`, or `kprof lines TRACE` for the source.",
    ]


def test_waiting_while_other_threads_work_comes_after_their_lines(no_events):
    summary = with_samples(no_events) | {"wall_ns": 1000 * MS}
    assert "model.py:7 " in listed(summary)[-1]


@pytest.mark.parametrize(("wall_ms", "position"), [(6000, -1), (60_000, -4)])
def test_waiting_for_workers_comes_last_unless_they_hardly_ran(no_events, wall_ms, position):
    summary = with_samples(no_events) | {"wall_ns": wall_ms * MS, "processes": 3}
    summary["lines"][3]["waiting_ns"] = (wall_ms - 500) * MS
    assert "model.py:7 " in listed(summary)[position]


def test_a_line_that_is_ranked_by_its_waiting_shows_that_time(no_events):
    lines = [line(6, "Solver.step", 660), line(7, "Solver.step", 40, waiting_ns=900 * MS)]
    assert listed(with_samples(no_events, lines, [])) == [
        "waiting   900 ms  model.py:7  time.sleep(0.1)  also 2.0% of the CPU time",
        "  33.0%   660 ms  model.py:6  c = a @ b",
    ]


@pytest.mark.parametrize(
    ("engine", "lines", "advice"),
    [
        ("c", True, "too short"),
        ("c", False, "without --no-lines"),
        ("python", True, "cannot sample lines"),
        ("python", False, "--sample to find"),
    ],
)
def test_an_empty_trace_gets_only_the_advice_that_applies(engine, lines, advice, tmp_path):
    forged.File("t", 1, engine=engine, lines=lines).end()
    summary = kprof.load("t").summary().to_dict()
    write_page(summary, Details(), open_run("t"), str(tmp_path / "r.html"))
    phrases = ("too short", "without --no-lines", "cannot sample lines", "--sample to find")
    for text in (report(summary, 500), read_page(tmp_path / "r.html")["notes"]["tree"]):
        assert [phrase for phrase in phrases if phrase in text] == [advice]


def test_a_line_with_too_few_samples_names_no_native_function(no_events):
    native = [{"name": "dgemm", "library": "OpenBLAS", "ns": 20 * MS}]
    text = report(with_samples(no_events, [line(6, "Solver.step", 30, native=native)], []))
    assert "c = a @ b" in text and "dgemm" not in text


def test_a_sampled_program_that_was_too_short_says_so(no_events):
    text = " ".join(report(with_samples(no_events, [], [])).split())
    assert "No sample fell on a line" in text and "imports 20.0%" in text


def test_cached_code_is_listed_by_function_and_points_to_recompile(no_events):
    cached = function("norm", 11, 900, compiled=True, has_lines=False)
    first, second = listed(with_samples(no_events, [line(6, "Solver.step", 500)], [cached]), 120)
    assert "45.0%" in first and "in norm" in first and "--recompile" in first
    assert "c = a @ b" in second


def test_compiled_time_on_no_line_is_listed_under_its_function(no_events):
    lines = [line(15, "norm", 100, compiled=True)]
    summary = with_samples(no_events, lines, [function("norm", 11, 900, compiled=True)])
    assert "40.0%   800 ms  model.py     in norm, on no single line" in report(summary)


def test_a_kernel_without_lines_has_its_native_functions_under_it(solver):
    solver["rows"] = [row | {"file": None, "line": None} for row in solver["rows"]]
    native = {"file": None, "line": None, "has_lines": False}
    functions = [
        function("Axpy::operator()", 0, 750, "a[i]", library="app", **native),
        function("pow", 0, 250, "a[i]", library="libm", **native),
    ]
    text = report(with_samples(solver, [], functions), top=5)
    assert "\n  75% Axpy::operator() (app), 25% pow (libm)\n" in text.rpartition("\na[i] ")[2]
    assert "Hottest functions" in text


def test_a_numpy_function_and_its_python_wrapper_are_named_once(solver):
    parts = [("take", "NumPy", 400), ("sort", "NumPy", 300), ("sort", "numpy", 200)]
    native = [{"name": name, "library": library, "ns": ms * MS} for name, library, ms in parts]
    text = report(with_samples(solver, [line(6, "Solver.step", 1000, native=native)]))
    assert "50% sort (NumPy), 40% take (NumPy)\n" in text


def test_a_cached_loop_s_number_is_left_out_under_its_kernel(solver):
    kernel = next(row for row in solver["rows"] if row["name"] == "dot")
    loop = {"name": "dot: loop 8", "kind": "loop", "per_thread_ns": [MS, 2 * MS]}
    solver["rows"].append(kernel | loop | {"launch_ns": 45 * MS})
    assert "workers idle for 75% of the parallel loop: 75% launching" in report(solver)


def test_a_kernel_is_named_once_unless_every_table_is_asked_for(solver):
    kernel = next(row for row in solver["rows"] if row["name"] == "dot")
    kernel["compile_ns"] = 7 * MS
    loop = {"name": "dot: loop at line 3", "kind": "loop", "per_thread_ns": [MS, 2 * MS]}
    solver["rows"] += [kernel | {"kind": "compile"}, kernel | loop | {"launch_ns": 45 * MS}]
    short = report(solver | {"meta": solver["meta"] | {"command": ["app"]}})
    assert short.count("dot") == 1
    assert "workers idle for 75% of the loop at line 3: 75% launching and joining" in short
    full = report(solver, top=3)
    assert "Compilation " in full and "its times leave out 7.00 ms of compiling" in full
    assert "busy time of each of the 2 workers: 1.00 ms, 2.00 ms" in full


@pytest.mark.parametrize("name", ["pow", "a_function_whose_name_is_too_long_for_the_first_line"])
def test_a_major_line_is_shown_whole_with_its_native_function(no_events, name):
    source = "total -= mass[i] * mass[j] * (dx * dx + dy * dy + 1e-4) ** -0.5"
    native = [{"name": name, "library": "libm", "ns": 900 * MS}]
    lines = [line(3, "f", 1000, source=source, native=native), line(4, "f", 60, source=source)]
    text = report(with_samples(no_events, lines))
    assert text.count(source) == 1 and f"90% {name} (libm)" in text
    assert re.search(r"model.py:4  total -= .*…\n", text)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize("width", [60, 80, 120])
def test_awkward_text_stays_text_and_no_number_is_cut(no_events, width, encoding):
    native = [{"name": "f\x1b[2J<a, b>" * 50, "library": "求" * 99, "ns": 900 * MS}]
    lines = [
        line(
            1234567, "f", 1000, file="求解\n" * 99, source="\tx\x1b[31m\t求" * 9999, native=native
        ),
        line(2, "g", 400, source="e" + "\u0301" * 9999),
    ]
    text = report(with_samples(no_events, lines), width, encoding=encoding)
    assert max(map(cell_len, text.splitlines())) <= width and len(text) < 2000
    assert re.search(r":1234567\s+x\\x1b\[31m", text)
    assert "50.0%   1.00 s" in text and "90% f" in text
    assert "\x1b" not in text and "\t" not in text and text.encode(encoding)


def test_the_fragment_has_escaped_source_and_names_cells(no_events, monkeypatch):
    path = "/tmp/ipykernel_1/123.py"
    compiler = SimpleNamespace(format_code_name=lambda name: name == path and ("Cell", "In[5]"))
    ipython = SimpleNamespace(get_ipython=lambda: SimpleNamespace(compile=compiler))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    monkeypatch.setitem(sys.modules["linecache"].cache, path, (0, None, [], path))
    summary = with_samples(no_events, [line(3, "f", 900, file=path, source="<b>('123.py')")], [])
    bundle = Display(summary)._repr_mimebundle_()
    assert "In[5]:3  <b>('123.py')" in bundle["text/plain"]
    assert ">In[5]:3<" in bundle["text/html"] and "&lt;b&gt;(&#x27;123.py" in bundle["text/html"]
    assert "No events" not in fragment(summary)


@pytest.mark.parametrize("source", [False, True])
def test_the_page_holds_source_code_only_if_asked(solver, tmp_path, source):
    path = tmp_path / "r.html"
    write_page(with_samples(solver), Details(), open_run("t"), str(path), source)
    data = read_page(path)
    assert data["lines"][0]["location"] == "model.py:6" and data["lines"][0]["share"] == 0.5
    for text in (str(data), path.read_text()):  # the script's data, and the no-script fragment
        assert "model.py:6" in text and "dgemm" in text
        assert ("a @ b" in text) == source
        assert ("kprof report --source" in text) != source


def test_a_line_does_not_get_the_verdict_of_a_loop_in_another_file_of_the_same_name(solver):
    summary = with_samples(solver, [line(15, "norm", 900, compiled=True, file="/b/model.py")])
    loop = {"line": 14, "lines": [15], "function": "norm", "vector": True}
    for file, has_verdict in (("/a/model.py", False), ("/b/model.py", True)):
        summary["compiled_loops"] = [loop | {"file": file}]
        assert ("vector loop" in draw_report(summary, Canvas(120)).plain()) == has_verdict
