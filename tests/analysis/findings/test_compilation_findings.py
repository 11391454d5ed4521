"""The findings about compilation, and what the summary and the views say of it."""

import pytest

from kprof.analysis.compilation.causes import changes_since
from kprof.analysis.compilation.words import changes_text, miss_text
from kprof.analysis.findings.compilation import compile_heavy
from kprof.common.compilations import CompilationRecord, Miss
from kprof.report.canvas import Canvas
from kprof.report.html.inline import fragment
from kprof.report.text.summary import draw_report
from kprof.tracefile import layout as fmt
from support.forged_compilations import CONTIGUOUS, STRIDED, CompilingFile, typical
from support.forged_usage import launch
from support.helpers import MS, Result


def findings(file, code):
    file.end()
    return [each for each in Result("t")["findings"] if each["code"] == code]


def calls(result, name):
    return [each["calls"] for each in result.row(name)["signatures"]]


@pytest.mark.parametrize(
    ("fields", "remedy", "words"),
    [
        ({}, "add-cache", "Add cache=True"),
        ({"cache": "miss", "cache_reason": "first-run"}, "run-again", "its first run"),
        ({"cache": "miss", "cache_reason": "source-changed"}, "run-again", "file of their own"),
        ({"cache": "miss", "cache_reason": "dynamic-globals"}, "make-cacheable", "as arguments."),
        ({"cache": "miss", "cache_reason": "captured-function"}, "make-cacheable", "top level"),
        ({"cache_reason": "function-argument"}, "make-cacheable", "and use cache=True"),
        ({"library": "lib"}, "enable-caching", "before the first call"),
        ({"library": "lib", "importing": "lib.a"}, "library", "while lib.a is imported"),
        ({"library": "lib", "cache_reason": "function-argument"}, "library", "as an argument"),
        ({"kind": "pattern"}, "add-cache", "launches it, as in parallel_for(..., cache=True)"),
        ({"kind": "pattern", "cache_reason": "gpu-pattern"}, "none", "a Cuda space"),
        ({"kind": "pattern", "cache_reason": "untracked-code"}, "make-cacheable", "@overload"),
        (
            {"kind": "pattern", "cache": "miss", "cache_reason": "kernel-changed"},
            "run-again",
            "not those of a saved kernel",
        ),
        ({"kind": "jitclass"}, "none", "jitclass"),
    ],
)
def test_the_advice_on_heavy_compilation_fits_the_function(fields, remedy, words):
    file = CompilingFile("t")
    file.compile("lib.a.f", **fields)
    (finding,) = findings(file, "compile-heavy")
    assert finding["data"]["remedy"] == remedy
    assert words in finding["message"]
    can_add_cache = remedy in ("add-cache", "make-cacheable") and "cache" not in fields
    assert ("cache=True" in finding["message"]) == can_add_cache
    assert finding["saving_ns"] == (None if remedy in ("library", "none") else 200 * MS)
    assert finding["file"] == ("main.py" if "library" in fields else "app.py")
    if remedy == "enable-caching":
        assert finding["suggestion"] == "from lib.a import f\nf.enable_caching()"


@pytest.mark.parametrize(
    ("source", "suggestion"),
    [
        (
            "@nb.jit(fastmath=True)\ndef f(x): 0",
            "@nb.jit(fastmath=True, cache=True)\ndef f(x): ...",
        ),
        ("@vectorize\ndef f(x): 0", "@vectorize(cache=True)\ndef f(x): ..."),
        (
            "@nb.guvectorize(types, '(n)->()')\ndef f(x): 0",
            "@nb.guvectorize(types, '(n)->()', cache=True)\ndef f(x): ...",
        ),
        ("@njit\ndef other(x): 0", None),
        ("def f(x): 0\ng = njit(f)", None),
        ("", None),
    ],
)
def test_the_suggested_decorator_keeps_the_function_s_options(source, suggestion):
    file = CompilingFile("t")
    file.compile("f")
    file.end()
    (finding,) = compile_heavy(Result("t").trace.summary().to_dict(), {"app.py": source}.get)
    assert finding["suggestion"] == suggestion


@pytest.mark.parametrize(
    ("callee_ms", "functions", "saving_ns"),
    [(900, ["lib.a.mask"], 900 * MS), (100, ["lib.a.outer"], None)],
)
def test_a_library_function_that_cannot_be_cached_gives_way_to_a_slow_callee_that_can(
    callee_ms, functions, saving_ns
):
    file = CompilingFile("t")
    uncacheable = {"library": "lib", "cache_reason": "captured-function"}

    def mask():
        file.compile("lib.a.mask", ms=callee_ms, library="lib", needed_by="lib.a.inner")

    def inner():
        file.compile("lib.a.inner", inside=mask, needed_by="lib.a.outer", **uncacheable)

    file.compile("lib.a.outer", inside=inner, **uncacheable)
    (finding,) = findings(file, "compile-heavy")
    assert (finding["data"]["functions"], finding["saving_ns"]) == (functions, saving_ns)
    assert ("of which 900 ms was for" in finding["message"]) == bool(saving_ns)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("lib.a.make.<locals>.f", "enable-caching"), ("lib.a.Model.fit.<locals>.f", "library")],
)
def test_a_library_s_closure_is_looked_for_among_its_module_s_variables(name, remedy):
    file = CompilingFile("t")
    file.compile(name, library="lib")
    file.end()
    summary = Result("t").trace.summary().to_dict()
    summary["compilations"][0]["file"] = "/venv/site-packages/lib/a.py"
    (finding,) = compile_heavy(summary, lambda path: "")
    assert finding["data"]["remedy"] == remedy
    if remedy == "enable-caching":
        assert "for f in vars(lib.a).values():" in finding["suggestion"]
        assert 'f.__name__ == "f":' in finding["suggestion"]


def test_an_unused_signature_is_spelled_as_in_a_decorator():
    file = CompilingFile("t")
    file.compile("f", STRIDED, "array(int8, 2d, C)", "array(int8, 2d, F)", "int64", eager=True)
    (finding,) = findings(file, "unused-compile")
    assert "(float64[:], int8[:, ::1], int8[::1, :], int64) from" in finding["message"]


def test_caching_a_caller_saves_its_callees_and_each_remedy_has_its_own_saving():
    file = CompilingFile("t")
    file.compile("f", inside=lambda: file.compile("lib.g", library="lib", needed_by="f"))
    file.compile("loop", kind="pattern", cache_reason="gpu-pattern")
    file.compile("loaded", cache="hit")
    assert [
        (each["name"], each["saving_ns"], each["data"]["compile_ns"])
        for each in findings(file, "compile-heavy")
    ] == [("f", 400 * MS, 600 * MS), ("loop", None, 600 * MS)]


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        (CONTIGUOUS, STRIDED, "x was strided, not C-contiguous"),
        (CONTIGUOUS, f"readonly {CONTIGUOUS}", "x was read-only, not writable"),
        (CONTIGUOUS, "array(int8, 2d, C)", "x was int8, not float64, and x was 2-D, not 1-D"),
        ("int64", "float64", "x was float64, not int64"),
        ("int64", "omitted(default=1)", "x was left to its default"),
        ("omitted(default=1)", "int64", "x was passed, not left to its default"),
        ("function f", "function g", "x was another function"),
        ("function f", "function f", "x was another function"),
        ("int64", "int64", "recompile() was called"),
    ],
)
def test_the_cause_of_a_recompilation_is_the_least_change(before, after, text):
    unlike, first, second = (
        CompilationRecord(arguments=["x", "y"], types=types)
        for types in (["bool", "bool"], [before, "int8"], [after, "int8"])
    )
    assert changes_text(changes_since([first, unlike], second)) == text


def test_each_miss_has_words_of_its_own():
    assert len({miss_text(reason) for reason in [*Miss, "from the future"]}) == len(Miss) + 1


def test_recompiled_names_the_arguments_and_the_call():
    typical("t")
    finding = Result("t").advice["recompiled"]
    assert "x was strided, not C-contiguous; x was float32, not float64." in finding["message"]
    assert (finding["file"], finding["line"], finding["saving_ns"]) == ("main.py", 7, 400 * MS)
    assert finding["suggestion"] == "x = np.ascontiguousarray(x, dtype=np.float64)"


def test_a_function_that_is_defined_again_is_blamed_and_not_its_callee():
    file = CompilingFile("t")
    for number in range(3):
        file.compile("f", "int64", definition=number, eager=True)
        file.compile("callee", f"int{8 << number}", needed_by="f")
        file.compile("declared", f"int{8 << number}", eager=True)
    (finding,) = findings(file, "recompiled")
    assert (finding["name"], finding["file"]) == ("f", "app.py")
    assert "it was defined again (2 times)" in finding["message"]


@pytest.mark.parametrize(
    ("fields", "savings"),
    [
        ({}, [200 * MS]),
        ({"library": "lib"}, [None]),
        ({"eager": False}, []),
        ({"calls_recorded": False}, []),
        ({"cache": "hit"}, []),
        ({"cache": "miss", "cache_reason": "first-run"}, []),
    ],
)
def test_unused_compile(fields, savings):
    file = CompilingFile("t")
    file.call("f", file.compile("f", "int64", eager=True))
    file.compile("f", "float64", **{"eager": True} | fields)
    assert [each["saving_ns"] for each in findings(file, "unused-compile")] == savings


def test_a_killed_run_may_have_been_about_to_call_it():
    file = CompilingFile("t")
    file.compile("f", eager=True)
    file.end(fmt.RUNNING)
    assert [each["used"] for each in Result("t")["compilations"]] == [None]


def test_processes_may_number_the_signatures_differently():
    for pid, order in ((100, ["int64", "float64"]), (101, ["float64", "int64"])):
        file = CompilingFile("t", pid, worker=pid > 100)
        numbers = {types: file.compile("f", types, eager=True) for types in order}
        if pid > 100:
            file.call("f", numbers["int64"])
        file.end()
    result = Result("t")
    assert calls(result, "f") == [1, 0]
    assert {(each["types"], each["used"]) for each in result["compilations"]} == {
        *(("int64", True), ("float64", False))
    }


@pytest.mark.parametrize(
    ("numbered", "origin"), [(False, fmt.BEGIN_HOOK), (True, fmt.BEGIN_NATIVE)]
)
def test_calls_that_carry_no_number_are_given_to_no_signature(numbered, origin):
    file = CompilingFile("t")
    for types in ("int64", "float64"):
        file.compile("f", types, numbered=numbered, eager=True)
    file.call("f", origin=origin)
    assert findings(file, "unused-compile") == []
    assert calls(Result("t"), "f") == [None, None]


def test_signatures_past_the_last_number_cannot_be_told_apart():
    file = CompilingFile("t")
    for length in range(17):
        file.call("f", file.compile("f", f"UniTuple(int64 x {length})"))
    file.end()
    assert calls(Result("t"), "f") == [1] * 15 + [None, None]


@pytest.mark.parametrize("text", ["{", "[]", '{"name": 1}', '{"types": [1]}', '{"llvm_ns": 1e99}'])
def test_a_damaged_record_is_skipped(text):
    file = CompilingFile("t")
    file.writer.write_meta("compilation:99", text)
    file.writer.write_meta("signature:x:f", text)
    file.compile("f")
    file.end()
    assert [each["name"] for each in Result("t")["compilations"]] == ["f"]


def test_the_time_is_divided_into_phases():
    typical("t")
    assert {key: ns // MS for key, ns in Result("t")["compile_time"].items()} == {
        "total_ns": 1005,
        "typing_ns": 200,
        "lowering_ns": 200,
        "llvm_ns": 600,
        "cache_load_ns": 5,
        "startup_ns": 0,
        "other_ns": 0,
        "import_ns": 200,
    }


def test_the_views_explain_it():
    typical("t")
    result = Result("t")
    assert "Each compilation" not in str(result.trace.summary())
    text = result.trace.summary().text(full=True)
    for view in (text, fragment(result.data)):
        assert "20% typing, 20% lowering, 60% LLVM; 200 ms during imports" in view
        assert "strided 1-D float64: 1 call, 9.00 ms" in view
        assert "missed the cache: its source file had changed" in view
        assert "at import, never used" in view
    longer = draw_report(result.data, Canvas(100, "utf-8"), top=20)
    longer_text = "\n".join("".join(part for part, _ in line) for line in longer.lines)
    assert "total(strided 1-D float64, int64)" in longer_text
    assert "declared; importing shapes; never used" in longer_text


def test_a_narrow_report_has_both_the_cause_and_the_cache_miss():
    file = CompilingFile("t")
    for types in ("int64", "float64"):
        file.compile("f", types, cache="miss", cache_reason="source-changed")
    file.end()
    text = draw_report(Result("t").data, Canvas(80), full=True).plain()
    assert "again because x was float64, not int64" in text
    assert "missed the cache: its source file had changed" in text


@pytest.mark.parametrize("kind", ["pattern", "ufunc"])
def test_only_the_imbalance_of_a_pattern_is_advised_a_dynamic_schedule(kind):
    file = CompilingFile("t")
    file.compile("rows", kind=kind, ms=1)
    loop = file.label("rows", fmt.LOOP)._replace(name="rows: parallel loops")
    launch(file, 300 * MS, [100 * MS, 300 * MS], loop=loop)
    (finding,) = findings(file, "imbalance")
    assert ('schedule="dynamic"' in finding["message"]) == (kind == "pattern")
