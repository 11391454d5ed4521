"""Different functions that have one name get a row each."""

import importlib
import json
import os
import sys

import numba
import pytest

import kprof
from kprof.core import naming
from support.helpers import MS, Result, next_line, recorded


def places(result):
    rows = (row for row in result["rows"] if row["kind"] != "compile")
    return {row["name"].split(".")[-1]: (row["line"], row["calls"]) for row in rows}


def test_two_lambdas_have_their_own_rows_lines_and_times(clock, run_main):
    line = next_line()
    fast = kprof.region(lambda: clock.advance(1))
    slow = kprof.region(lambda: clock.advance(100))
    with recorded("trace") as result:
        slow(), fast(), slow()
    assert places(result) == {"<lambda>": (line, 1), "<lambda>#2": (line + 1, 2)}
    assert result.row("<lambda>#2")["total_ns"] == 200 * MS
    within = run_main(
        "report", "trace", "--within", result.row("<lambda>#2")["name"], "--format", "csv"
    )
    assert (within.returncode, len(within.stdout.splitlines())) == (0, 2)


def test_so_do_lambdas_on_one_line_and_the_branches_of_a_factory():
    def make(first):
        if first:

            def step(): ...

        else:

            def step(): ...

        return kprof.kernel(step)

    pair = kprof.region(lambda: 1), kprof.region(lambda: 1)
    with recorded() as result:
        for function in (*pair, make(True), make(False), make(True)):
            function()
    assert result.calls == {"<lambda>": 1, "<lambda>#2": 1, "step": 2, "step#2": 1}


def test_a_name_that_the_user_gives_twice_is_one_row():
    with recorded() as result:
        kprof.region("shared")(lambda: 1)()
        kprof.region("shared")(lambda: 2)()
        kprof.region(lambda: 3)()
    assert result.calls == {"shared": 2, "<lambda>": 1}


def test_numba_functions_are_numbered_as_they_were_created_whichever_runs():
    line = next_line()
    before = numba.njit(lambda: 1), numba.njit(lambda: 2)
    with recorded(auto=True) as result:
        during = numba.njit(lambda: 3), numba.njit(lambda: 4)
        during[1](), before[1]()
    assert {name: place[0] for name, place in places(result).items() if "lambda" in name} == {
        "<lambda>#2": line,
        "<lambda>#4": line + 2,
    }
    assert result.row("<lambda>#4", "compile")["line"] == line + 2


def define(source, file, **namespace):
    exec(compile(source, file, "exec"), namespace)
    return namespace


def test_generated_functions_have_a_row_each_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(naming, "_MAX_NAMESAKES", 2)
    made = [define("def generated(): ...", f"<generated-{i}>")["generated"] for i in range(4)]
    for function in made:
        function.__module__ = None  # as sympy.lambdify leaves it
    with recorded() as result:
        for function in made:
            kprof.region(function)()
    assert result.calls == {"generated": 1, "generated#2": 1, "generated#3": 2}


def test_a_function_keeps_its_name_when_its_cell_is_run_again():
    cells = [define("\n" * i + "def f(): ...", f"<cell-{i}>", __name__="__main__") for i in (1, 2)]
    assert [naming.default_name(cell["f"]) for cell in cells] == ["f", "f"]


@pytest.fixture
def editable(tmp_path, monkeypatch):
    """A function that writes the module `edited`, and imports it again."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "edited.py"

    def write(source, modified_s):
        path.write_text(source)
        os.utime(path, (modified_s, modified_s))
        importlib.invalidate_caches()
        sys.modules.pop("edited", None)
        return importlib.import_module("edited")

    yield write
    del sys.modules["edited"]


def test_an_edit_that_moves_the_functions_keeps_their_names_for_diff(editable, clock, run_main):
    source = "import kprof\na = kprof.region(lambda f: f())\nb = kprof.region(lambda f: f())\n"
    for version, trace in enumerate(("old", "new")):
        module = editable("\n" * version + source, version)
        with kprof.record(trace, auto=False):
            module.a(lambda: clock.advance(10))
            module.b(lambda: clock.advance(10))
    assert places(Result("new")) == {"<lambda>": (3, 1), "<lambda>#2": (4, 1)}
    compared = run_main("diff", "old", "new", "--metric", "calls", "--format", "json")
    verdicts = {row["name"]: row["verdict"] for row in json.loads(compared.stdout)["rows"]}
    assert verdicts == {"edited.<lambda>": "same", "edited.<lambda>#2": "same"}
