"""Each function's signatures, and what each compilation was for."""

import importlib.util
import pickle
import re
import runpy
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import event

import kprof
from kprof.core.backend import engine
from support.helpers import c_engine_only, recorded


def calls_by_types(result, name):
    return {each["types"]: each["calls"] for each in result.row(name)["signatures"]}


def compilations(result, name):
    pattern = re.compile(rf"(.*\.)?{name}(#\d+)?")
    named = [each for each in result["compilations"] if pattern.fullmatch(each["name"])]
    return [each for each in named if each["types"] is not None]


def usage(result, name):
    return {each["types"]: each["used"] for each in compilations(result, name)}


def known(calls):
    """Only the C engine tells which of several signatures a call ran."""
    return calls if engine.NAME == "c" else None


def test_contiguous_and_strided_calls_are_told_apart_in_one_row():
    @numba.njit
    def first(values, offset=0):
        return values[offset]

    matrix = np.arange(6.0).reshape(3, 2)
    with recorded(auto=True) as result:
        assert [first(matrix[1]) for _ in range(3)] == [2.0] * 3
        assert [first(values=matrix[:, 1]) for _ in range(2)] == [1.0] * 2
    row = result.row("first")
    assert calls_by_types(result, "first") == {
        "array(float64, 1d, C), omitted(default=0)": known(3),
        "array(float64, 1d, A), omitted(default=0)": known(2),
    }
    # With an omitted argument, numba may enter its compiler at each call and find nothing to do.
    idle_ns = sum(each["total_ns"] for each in result["compilations"] if each["types"] is None)
    assert sum(each["compile_ns"] for each in row["signatures"]) + idle_ns == row["compile_ns"]
    if engine.NAME == "c":
        assert sum(each["total_ns"] for each in row["signatures"]) == row["total_ns"]
    assert [change for each in compilations(result, "first") for change in each["changes"]] == [
        {"what": "layout", "argument": "values", "before": "C-contiguous", "after": "strided"}
    ]
    times = result["compile_time"]
    assert all(times[phase] > 0 for phase in ("typing_ns", "lowering_ns", "llvm_ns"))
    assert times["other_ns"] >= 0
    assert times["import_ns"] == 0


@c_engine_only
def test_signatures_from_before_the_recording_are_told_apart_and_chosen_as_before():
    @numba.njit(["i8(i8)", "f8(f8)"])
    def invert(x):
        return 1 // x

    annotated = kprof.kernel("inverse")(invert)
    entry_points = [each.entry_point for each in invert.overloads.values()]
    with recorded(auto=True) as result:
        assert [type(invert(x)) for x in (1, np.int32(1), np.float32(1))] == [int, int, float]
        with pytest.raises(ZeroDivisionError):
            invert(0.0)
        with recorded(auto=True) as inner:
            annotated(1.0)
    assert calls_by_types(result, "invert") == {"int64": 2, "float64": 2}
    assert calls_by_types(inner, "inverse") == {"int64": 0, "float64": 1}
    assert [each.entry_point for each in invert.overloads.values()] == entry_points
    assert invert(0.5) == 2.0
    assert result.codes == []


def test_only_what_is_known_to_be_unused_is_marked_so():
    with recorded(auto=True) as result:

        @numba.njit(["i8(i8)", "f8(f8)"])
        def callee(x):
            return x

        @numba.njit("f8(f8)")
        def passed(x):
            return x

        @numba.njit(numba.f8(numba.types.FunctionType(numba.f8(numba.f8))))
        def caller(function):
            return function(callee(1.0))

        @numba.vectorize(["f8(f8)"])
        def ufunc(x):
            return x

        @numba.cfunc("f8(f8)")
        def callback(x):
            return x

        assert caller(passed) == 1.0
    assert usage(result, "callee") == {"int64": False, "float64": True}
    assert usage(result, "passed") == {"float64": True}
    assert usage(result, "ufunc") == {"float64": False}
    assert usage(result, "callback") == {"float64": None}
    assert all(each["eager"] for each in result["compilations"])


def test_a_pause_may_hide_the_only_call():
    with recorded(auto=True) as result:

        @numba.njit("f8(f8)")
        def hidden(x):
            return x

        kprof.pause()
        hidden(1.0)
        kprof.resume()
    assert usage(result, "hidden") == {"float64": None}


def test_nothing_listens_to_numba_after_the_recording():
    before = {kind: list(listeners) for kind, listeners in event._registered.items() if listeners}
    with recorded(auto=True):
        pass
    assert {kind: each for kind, each in event._registered.items() if each} == before


def test_a_loop_body_of_kprof_has_signatures_too():
    def body(i, values):
        values[i] = 1

    with recorded(auto=True) as result:
        for dtype in (np.float64, np.int32):
            kprof.parallel_for("fill", 2, body, np.zeros(2, dtype), space=kprof.Serial())
    assert [change for each in compilations(result, "fill") for change in each["changes"]] == [
        {"what": "dtype", "argument": "argument 1", "before": "float64", "after": "int32"}
    ]


SOURCE = """
import numba

@numba.njit(cache=True)
def cached(x):
    return 1

def make(captured):
    @numba.njit(cache=True)
    def cached(x):
        return captured
    return cached
"""


@pytest.fixture
def run_cached(tmp_path, monkeypatch):
    """Return a function that imports SOURCE afresh, calls it, and returns what its cache did."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "cached_module.py"

    def run(argument=1, source=SOURCE, captured=None, before=None):
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        function = module.cached if captured is None else module.make(captured)
        with recorded(auto=True) as result:
            if before is not None:
                function(before)
            function(argument)
        (entry,) = (
            each for each in compilations(result, "cached") if not before or each["changes"]
        )
        assert entry["cache"] == ("hit" if function.stats.cache_hits else "miss")
        return entry["cache_reason"]

    return run


def test_misses_that_come_from_the_source_or_the_call(run_cached):
    assert run_cached() == "first-run"
    assert run_cached() is None
    assert run_cached(1.0) == "new-signature"
    assert run_cached(source=SOURCE + "# edited\n") == "source-changed"
    assert run_cached(source="\n" + SOURCE) == "source-changed"  # it moved to another line
    assert run_cached(numba.njit(lambda: 0)) == "function-argument"
    assert [run_cached(captured=value) for value in (1, 2, 1)] == [
        *("first-run", "captured-values", None)
    ]


def test_a_second_signature_misses_for_the_same_reason_as_the_first(run_cached):
    assert run_cached(1.0, before=1) == "first-run"
    assert run_cached(1.0, before=1, source=SOURCE + "# edited\n") == "source-changed"


def test_misses_that_come_from_the_cache_files(run_cached, tmp_path):
    run_cached()
    (index,) = tmp_path.glob("cache/*/*.nbi")
    (data,) = tmp_path.glob("cache/*/*.nbc")
    data.unlink()
    assert run_cached() == "file-missing"
    with index.open("rb") as file:
        version, (stamp, entries) = pickle.load(file), pickle.load(file)
    entries = {(types, ("other",), hashes): name for (types, _, hashes), name in entries.items()}
    index.write_bytes(pickle.dumps(version) + pickle.dumps((stamp, entries)))
    assert run_cached() == "cpu"
    index.write_bytes(pickle.dumps("0.1"))
    assert run_cached() == "numba-version"
    index.rename(index.with_name(index.name.replace(".py3", ".py2")))
    assert run_cached() == "python-version"


def test_code_that_numba_refuses_to_cache(run_cached):
    source = SOURCE.replace("return 1", "return BIG[x]") + "import numpy; BIG = numpy.ones(10**6)"
    with pytest.warns(numba.NumbaWarning, match="dynamic globals"):
        assert run_cached(source=source) == "dynamic-globals"


def test_compilation_at_import_names_the_module_and_the_library(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "eager_library.py").write_text("import numba\nf = numba.njit('i8()')(lambda: 1)\n")
    monkeypatch.syspath_prepend(folder)
    with recorded(auto=True) as result:
        importlib.import_module("eager_library")
    del sys.modules["eager_library"]
    (entry,) = result["compilations"]
    assert (entry["importing"], entry["library"]) == ("eager_library", "eager_library")
    assert entry["caller_file"] == __file__
    assert result["compile_time"]["import_ns"] == entry["self_ns"]


def test_a_gufunc_counts_one_cache_hit_for_its_kernel_and_its_loop():
    source = """import numba
def make():
    numba.guvectorize(["void(f8, f8[:])"], "()->()", cache=True)(kernel)
def kernel(x, out):
    out[0] = x
"""
    path = Path("gufunc_module.py").absolute()
    path.write_text(source)
    make = runpy.run_path(str(path), run_name=__name__)["make"]
    with recorded(auto=True) as result:
        make()
        make()
    (row,) = [row for row in result["rows"] if row["name"].endswith("kernel")]
    assert (row["calls"], row["cached"]) == (2, 1)


@c_engine_only
def test_a_call_that_leaves_a_region_open_still_has_its_signature():
    @numba.njit(["void(i8)", "void(f8)"])
    def fail(x):
        with kprof.region("inside"):
            1 / x

    with recorded(auto=True) as result:
        with pytest.raises(ZeroDivisionError):
            fail(0.0)
        fail(1)
    assert calls_by_types(result, "fail") == {"int64": 1, "float64": 1}
    assert result.shape == {"fail": {"inside": {}}}


def test_variadic_arguments_are_listed_one_by_one():
    @numba.njit
    def count(*values):
        return len(values)

    with recorded(auto=True) as result:
        count(1, 2.0)
    assert calls_by_types(result, "count") == {"int64, float64": 1}
