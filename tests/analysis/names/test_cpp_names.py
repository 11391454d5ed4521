"""C++ names are shortened for display, and kept in full in data. The spellings are GCC's."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from kprof.analysis.names.shorten import resolve_name, short_names, with_names_replaced
from kprof.cli import main
from kprof.core.backend import engine
from kprof.live import plain
from kprof.live.feed import Feed
from kprof.live.views import VIEWS
from kprof.report.canvas import Canvas
from kprof.tracefile import layout as fmt
from support.pages import read_page

AXPY = "N3app4AxpyIN6Kokkos4ViewIPdJEEELi3EEE"
FLOAT_AXPY = AXPY.replace("IPd", "IPf")
VIEW = "Kokkos::View<Kokkos::complex<double>*>"
GATE = (
    f"qc::Functors::apply1<double, qc::Functors::hadamard<Kokkos::OpenMP, double>({VIEW}, "
    f"std::size_t, const std::vector<bool>&)::<lambda({VIEW}, std::size_t)>, false>"
)
REDUCER = (
    "CombinedFunctorReducer<qc::Probs<double, Kokkos::OpenMP>, FunctorAnalysis<"
    "FunctorPatternInterface::REDUCE, Kokkos::RangePolicy<Kokkos::OpenMP>, qc::Probs<double>, "
    "double>::Reducer, void>"
)
SHORT = {
    AXPY: "Axpy",
    f"{AXPY}/{AXPY[:-1]}4InitE": "Axpy/Init",
    "N12_GLOBAL__N_16HiddenE": "Hidden",
    "Z4mainEUliE_": "main::lambda",
    "*Z4mainEUliRdE0_": "main::lambda#2",
    "Z4mainE3$_0": "main::lambda$_0",
    "ZN3app4MeshclEvEUliE_": "Mesh::lambda",
    "ZNK3app4Mesh6refineEdEUliE_": "refine::lambda",
    "ZN3app5solveIN6Kokkos4ViewIPdJEEEEEvT_iEUliE0_": "solve::lambda#2",
    GATE: "apply1<hadamard>",
    REDUCER: "Probs",
    "qc::State<double>::setBasis(std::size_t)::<lambda(std::size_t)>": "setBasis::lambda",
    f"app::Solver<{VIEW} >::Functor/app::Solver<{VIEW} >::Tag": "Solver::Functor/Tag",
    f"{{anonymous}}::Fill<{VIEW} >": "Fill",
    "(lambda at /home/user/project/src/heat.cpp:12:5)": "lambda@heat.cpp:12",
    f"__nv_dl_wrapper_t<__nv_dl_tag<void (*)(int), &(void app::step<double>(int)), 2u>, {VIEW} >": (
        "step::lambda#2"
    ),
}
UNTOUCHED = [
    "package.module.Class.method.<locals>.<lambda>",
    "tests/test_solver.py::test_converges[<lambda>-0]",
    "4step",
    "NAME",
    "Z9",
    "app::Axpy<double>",
    "Kokkos::View::initialization [app::Solver<double>::x]",
    "Kokkos::deep_copy: copy between contiguous views, pre view equality check",
    "app::Solver<double, Kokkos::LayoutLeft>: assemble the matrix",
    "unbalanced::name<that never closes, however long it is",
    "a::b<" * 5000,
]


@pytest.mark.parametrize(("whole", "short"), SHORT.items(), ids=SHORT.values())
def test_a_type_is_shown_without_namespaces_or_template_arguments(whole, short):
    assert short_names([whole]) == {whole: short}


def test_python_names_and_labels_are_left_alone():
    assert short_names(UNTOUCHED) == {}
    assert short_names([GATE, "5Plain"], python=[GATE], native=["5Plain"]) == {"5Plain": "Plain"}


def test_similar_names_get_the_words_in_which_they_differ():
    assert short_names([AXPY, FLOAT_AXPY]) == {AXPY: "Axpy [double*]", FLOAT_AXPY: "Axpy [float*]"}
    assert re.fullmatch(r"Axpy #\w{4}", short_names([AXPY, "Axpy"])[AXPY])


TOKENS = st.sampled_from(["a", "b", "::", "<", ">", ", ", "*", " ", "(", ")", "/", "<lambda()>"])
TYPES = st.lists(TOKENS, max_size=5).map(lambda p: f"application::detail::kernels::a<{''.join(p)}>")


@given(st.sets(TYPES | st.sampled_from([*SHORT, *SHORT.values(), "a", "a [b]"]) | st.text()))
def test_short_names_are_distinct_and_each_resolves_to_its_full_name(names):
    short = short_names(names)
    assert len({short.get(name, name) for name in names}) == len(names)
    for name in names:
        assert resolve_name(short.get(name, name), names) == [name]


def record(path, clock, names, ms=5):
    """Record a native kernel for each name, with a region inside each. Return `path`."""
    with kprof.record(path, auto=False):
        for number, name in enumerate(names, 1):
            with engine.Span(fmt.FOR, name, 1, "", 0), kprof.region(f"inside {number}"):
                clock.advance(ms * number)
    return path


@pytest.fixture
def command(capsys):
    """Run a command in this process. Return its stdout, or its stderr after a usage error."""

    def run(*words):
        status = main(words)
        out, err = capsys.readouterr()
        return out if status != 2 else err

    return run


def test_reports_have_short_names_and_data_formats_have_full_names(clock, command):
    trace = record("t", clock, [AXPY, FLOAT_AXPY, GATE])
    summary = kprof.load(trace).summary()
    for text in (command("report", trace), str(summary), summary._repr_html_()):
        assert "Axpy [double*]" in text and "hadamard" in text
        assert "Kokkos" not in text
    full_names = {AXPY, FLOAT_AXPY, GATE}
    rows = json.loads(command("report", trace, "--format", "json"))["rows"]
    table = csv.DictReader(io.StringIO(command("report", trace, "--format", "csv")))
    command("export", trace, "--format", "chrome", "-o", "t.json")
    exported = json.loads(Path("t.json").read_text())["traceEvents"]
    for items in (rows, table, exported, summary.to_dict()["rows"]):
        assert full_names <= {item.get("name") for item in items}


def test_the_page_has_one_short_name_in_its_table_tree_and_timeline(clock):
    kprof.load(record("t", clock, [AXPY, GATE])).write_html("t.html")
    data = read_page("t.html")
    for entries in (data["rows"], data["tree"], data["timeline"]["names"]):
        assert {"Axpy", "apply1<hadamard>"} <= {entry["name"] for entry in entries}
    assert {row.get("full_name") for row in data["rows"]} == {AXPY, GATE, None}


def test_findings_quote_the_short_name(clock, command):
    with kprof.record("t", auto=False):
        for _ in range(2000):
            with engine.Span(fmt.FOR, GATE, 1, "", 0):
                clock.advance(ns=1000)
    findings = kprof.load("t").summary().to_dict()["findings"]
    assert any(f'"{GATE}"' in finding["message"] for finding in findings)
    assert 'tiny-kernels: "apply1<hadamard>" ran' in command("report", "t")


def test_every_view_of_the_viewer_has_short_names(clock):
    analysis = LiveAnalysis(record("t", clock, [GATE]))
    while not analysis.ended:
        analysis.read(1)
    snapshot = Feed(analysis).snapshot
    seen = []
    for view in (kind() for kind in VIEWS):
        canvas = Canvas(120)
        view.draw(snapshot, canvas, 30)
        assert "Kokkos" not in canvas.plain()
        if "apply1<hadamard>" in canvas.plain():
            seen.append(view.title)
    assert {"Kernels", "Tree", "Events"} <= set(seen)
    output = io.TextIOWrapper(io.BytesIO())
    plain.print_lines(analysis, output, 1, lambda: True)
    assert b"apply1<hadamard>" in output.buffer.getvalue()


def test_options_accept_names_as_they_are_displayed(clock, command):
    old, new = (record(path, clock, [AXPY, FLOAT_AXPY, GATE]) for path in ("old", "new"))
    summary = kprof.load(old).summary(within="Axpy [float*]").to_dict()
    assert summary["narrowing"]["within"] == FLOAT_AXPY
    assert {row["name"] for row in summary["rows"]} == {FLOAT_AXPY, "inside 2"}
    assert '"Axpy [double*]" or "Axpy [float*]"' in command("report", old, "--within", "Axpy")
    assert 'did you mean "apply1<hadamard>"' in command("report", old, "--within", "aply1<had")
    for only, wanted in [("Axpy [float*]", {FLOAT_AXPY}), ("Axpy*", {AXPY, FLOAT_AXPY})]:
        rows = json.loads(command("diff", old, new, "--only", only, "--format", "json"))["rows"]
        assert {row["name"] for row in rows} == wanted
    text = command("diff", old, new)
    assert "Axpy [float*]" in text and "Kokkos" not in text
    assert command("events", old, "--name", "Axpy [float*]").count("Event") == 2


def test_names_that_truncate_alike_are_told_apart_and_still_work_in_options(clock, command):
    names = [f"Kokkos::View::initialization [Pool::{x}_of_all_threads] via memset" for x in "ab"]
    kernels = command("report", record("t", clock, names)).partition("Where the time went")[2]
    shown = re.findall(r"^(Kokkos.*?) +1 ", kernels, re.MULTILINE)
    assert len(set(shown)) == 2
    for text, name in zip(shown, reversed(names), strict=True):
        assert kprof.load("t").summary(within=text).to_dict()["narrowing"]["within"] == name


def test_short_labels_that_resemble_mangled_classes_are_left_alone():
    names = ["1D", "2nd", "3dim", "4Init"]
    assert short_names(names, native=names) == {"4Init": "Init"}


def test_a_function_s_rows_get_short_names_but_the_function_keeps_its_own():
    summary = {"functions": [{"name": "long", "rows": [{"name": "long"}]}]}
    (function,) = with_names_replaced(summary, {"long": "short"})["functions"]
    assert function == {"name": "long", "rows": [{"name": "short"}]}
    assert summary["functions"][0]["rows"] == [{"name": "long"}]
