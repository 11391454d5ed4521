"""LLVM's remarks as the reason for a scalar loop: collecting, saving and explaining them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import kprof
from kprof.analysis.loops import remarks
from kprof.analysis.loops.reasons import Obstacle
from kprof.analysis.loops.remarks import Remark
from kprof.analysis.symbols.compiled import CompiledObject
from kprof.report.atomic_write import belongs_to_a_trace
from kprof.report.finish import finish_trace
from kprof.tracefile.directory import folder
from kprof.tracefile.directory.finished import REMARKS_NAME
from support.forged_loops import Kernel, computing

SOURCE = """
from numba import njit

@njit(cache=True)
def kernel(a, b):
    total = 0.0
    for i in range(a.size):
        total += a[i] / b[i]
    return total
"""
LOOP_LINE = 7
EARLY_EXIT = "Cannot vectorize early exit loop with reductions or recurrences"
REORDER = "cannot prove it is safe to reorder floating-point operations"
NOT_REDUCTION = "value that could not be identified as reduction is used outside the loop"

# As LLVM 22 prints them.
OUTPUT = f"""\
remark: /a:b.py:5:0: loop not vectorized: {NOT_REDUCTION}
remark: /a:b.py:6:0: loop not vectorized: instruction return type cannot be vectorized
remark: /a:b.py:4:0: loop not vectorized
remark: /a:b.py:9:0: loop not vectorized: vectorization and interleaving are explicitly disabled, \
or the loop has already been vectorized
remark: /a:b.py:12:0: the cost-model indicates that interleaving is not beneficial
remark: /c.py:21:0: loop not vectorized: unsafe dependent memory operations in loop. Use #pragma \
clang loop distribute(enable) to allow loop distribution to attempt to isolate the offending \
operations into a separate loop
Unsafe indirect dependence. Memory location is the same as accessed at /c.py:21:0
remark: /c.py:20:0: loop not vectorized
remark: /c.py:30:0: the cost-model indicates that vectorization is not beneficial
remark: /c.py:30:0: the cost-model indicates that vectorization is not beneficial
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    return Kernel.from_text(tmp_path_factory.mktemp("source"), SOURCE, np.ones(4), np.ones(4))


@pytest.fixture(scope="module")
def finished_trace(kernel, tmp_path_factory):
    trace = tmp_path_factory.mktemp("finished")
    kernel.write(trace, computing(kernel.main_loop))
    finish_trace(str(trace), is_own_run=True)
    return trace


def loop_and_finding(trace):
    summary = kprof.load(trace).summary().to_dict()
    (loop,) = summary["compiled_loops"]
    return loop, next((x for x in summary["findings"] if x["code"] == "not-vectorised"), None)


def with_remarks(kernel, trace, *texts, line=LOOP_LINE):
    """Write a trace whose saved remarks are forged, and return its loop and its finding."""
    kernel.write(trace, computing(kernel.main_loop))
    forged = [Remark(kernel.path, line, kernel.path, line, text) for text in texts]
    remarks.add(str(trace), {CompiledObject(kernel.data).bitcode.digest: forged})
    return loop_and_finding(trace)


def test_the_first_reason_is_llvms_and_the_instructions_add_the_next(finished_trace, run_main):
    loop, found = loop_and_finding(finished_trace)
    assert "early exit" in loop["remark"].lower()
    assert loop["reasons"] == found["data"]["reasons"] == ["zero-check", "sum"]
    assert found["data"]["remark"] == loop["remark"]
    assert "on line 8 for zero, and its sum on line 8" in found["message"]
    listing = " ".join(run_main("lines", finished_trace).stdout.split())
    assert f'LLVM: "{loop["remark"]}"' in listing


def test_reading_a_trace_never_runs_llvm(kernel, finished_trace, tmp_path, monkeypatch):
    expected = loop_and_finding(finished_trace)
    copy = shutil.copytree(finished_trace, tmp_path / "copy")
    monkeypatch.setattr(subprocess, "Popen", None)
    assert loop_and_finding(copy) == expected
    finish_trace(str(copy), is_own_run=True)  # it has its remarks already
    (copy / REMARKS_NAME).unlink()
    loop, found = loop_and_finding(copy)
    assert (loop["remark"], loop["reasons"]) == (None, ["zero-check", "sum"])
    assert found["data"]["remark"] is None


@pytest.mark.parametrize("command", ["report", "lines", "gather"])
def test_no_command_gives_llvm_a_stored_trace(kernel, tmp_path, command, run_main, monkeypatch):
    kernel.write(tmp_path, computing(kernel.main_loop))
    asked = []
    monkeypatch.setattr(remarks, "collect", lambda modules: asked.extend(modules) or [])
    assert (run_main(command, tmp_path).returncode, asked) == (0, [])
    finish_trace(str(tmp_path), is_own_run=True)
    assert asked == [CompiledObject(kernel.data).bitcode]


def test_llvm_is_not_asked_about_a_loop_that_took_little_time(kernel, tmp_path):
    kernel.write(tmp_path, computing(kernel.main_loop), samples=10)
    finish_trace(str(tmp_path), is_own_run=True)
    assert loop_and_finding(tmp_path)[0]["remark"] is None


def test_the_bitcode_survives_in_numbas_cache(kernel):
    cached = type(kernel.function)(kernel.function.py_func, targetoptions={"nopython": True})
    cached.enable_caching()
    again = Kernel(kernel.path, cached, np.ones(4), np.ones(4))
    assert cached.stats.cache_hits
    assert CompiledObject(again.data).bitcode == CompiledObject(kernel.data).bitcode is not None


def test_damaged_bitcode_leaves_the_reasons_from_the_instructions(kernel, tmp_path, capfd):
    kernel.write(tmp_path, computing(kernel.main_loop), data=kernel.data[:-3000] + bytes(3000))
    finish_trace(str(tmp_path), is_own_run=True)
    (notice,) = capfd.readouterr().err.splitlines()
    assert "from their machine code alone, as LLVM failed" in notice
    loop, found = loop_and_finding(tmp_path)
    assert (loop["remark"], found["data"]["reasons"]) == (None, ["zero-check", "sum"])


def test_the_report_goes_on_if_no_process_can_be_started(kernel, tmp_path, capfd, monkeypatch):
    kernel.write(tmp_path, computing(kernel.main_loop))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    finish_trace(str(tmp_path), is_own_run=True)
    assert "no helper process could be started" in capfd.readouterr().err


@pytest.mark.parametrize("line", [LOOP_LINE, LOOP_LINE + 1])
def test_the_remark_decides_which_reason_comes_first(kernel, tmp_path, line):
    loop, found = with_remarks(kernel, tmp_path, REORDER, line=line)
    assert loop["reasons"] == ["sum", "zero-check"]
    cause = "because its sum on line 8 may not be reordered, and numba checks"
    assert cause in found["message"]


def test_a_remark_on_another_loop_is_not_used(kernel, tmp_path):
    assert with_remarks(kernel, tmp_path, REORDER, line=90)[0]["remark"] is None


def test_no_change_is_advised_if_llvm_names_an_obstacle_that_would_stay(kernel, tmp_path):
    loop, found = with_remarks(kernel, tmp_path, NOT_REDUCTION)
    assert (loop["reasons"], found) == (["recurrence", "zero-check", "sum"], None)


def test_an_unknown_remark_is_shown_but_is_not_given_as_the_cause(kernel, tmp_path):
    loop, found = with_remarks(kernel, tmp_path, "a new wording")
    assert (loop["remark"], loop["reasons"]) == ("a new wording", ["zero-check", "sum"])
    assert "because numba checks each division" in found["message"]


def test_each_scalar_loop_in_llvms_output_gets_its_first_reason():
    dependence = "unsafe dependent memory operations in loop. Unsafe indirect dependence"
    no_gain = "the cost-model indicates that vectorization is not beneficial"
    assert remarks.parse(OUTPUT) == [
        Remark("/a:b.py", 4, "/a:b.py", 5, NOT_REDUCTION),
        Remark("/c.py", 20, "/c.py", 21, dependence),
        Remark("/c.py", 30, "/c.py", 30, no_gain),
    ]


@pytest.mark.parametrize(
    ("texts", "seen", "expected"),
    [
        ([EARLY_EXIT], [], Obstacle.EARLY_EXIT),
        ([EARLY_EXIT], [Obstacle.ZERO_CHECK], Obstacle.ZERO_CHECK),
        ([NOT_REDUCTION], [Obstacle.MIN_MAX], Obstacle.MIN_MAX),
        (["cannot identify array bounds"], [Obstacle.INDIRECT_INDEX], Obstacle.INDIRECT_INDEX),
        (["call instruction cannot be vectorized"], [], Obstacle.CALL),
        ([NOT_REDUCTION, REORDER], [Obstacle.SUM], Obstacle.SUM),
        ([NOT_REDUCTION, REORDER], [Obstacle.CALL], None),
        ([], [Obstacle.SUM], None),
    ],
)
def test_the_instructions_tell_which_case_of_a_remark_it_is(texts, seen, expected):
    explained = remarks.explain([Remark("", 1, "", 1, text) for text in texts], seen)
    assert (explained and explained[1]) == expected


@pytest.mark.parametrize(
    "modules",
    [
        None,
        [],
        {"d": 1},
        {"d": [[1]]},
        {"d": [["", "1", "", 1, ""]]},
        {"d": [["", 1, "", 1, "\x1b"]]},
    ],
)
def test_a_damaged_file_has_no_remarks(tmp_path, modules):
    (tmp_path / REMARKS_NAME).write_text(json.dumps({"kprof_remarks": 1, "modules": modules}))
    assert not any(remarks.read(str(tmp_path)).values())


def test_the_file_counts_as_part_of_the_trace(finished_trace):
    assert belongs_to_a_trace(str(finished_trace / REMARKS_NAME))
    assert folder.scan(str(finished_trace)).others == []
