"""Line tables in whole programs: the machine code, numba's cache, and real samples."""

import collections
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import support
from support.line_kernels import KERNELS
from support.numba_helpers import NO_SPINNING, write_script

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the sampler needs x86-64")


def run_python(*arguments, **env):
    """Run Python with the tests' helpers on its path, and return its output. It must be quiet."""
    path = os.pathsep.join([str(Path(support.__file__).parents[1]), *sys.path])
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | NO_SPINNING | {"PYTHONPATH": path, "PYTHONHASHSEED": "0"} | env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    "kernels",
    [["calls", "ufunc"], pytest.param(list(KERNELS), marks=pytest.mark.slow)],
    ids=["few", "all"],
)
def test_machine_code_and_results_are_identical(kernels):
    plain = run_python("-m", "support.compiled_objects", "plain", *kernels)
    assert run_python("-m", "support.compiled_objects", "lines", *kernels) == plain
    hashes = [line.split()[1:] for line in plain.splitlines() if line.startswith("code ")]
    assert len(hashes) >= len(kernels)
    assert {len(sections) for sections in hashes} == {1}  # so one address places an object


CACHED = """
    import contextlib, json, math, sys

    mode = sys.argv[1]
    if mode == "plain":
        sys.modules["kprof"] = None  # as if it were not installed
        import numba.core.entrypoints
        numba.core.entrypoints._already_initialized = True
    else:
        from support.compiled_objects import installed
    from numba import njit

    @njit(inline="always")
    def half(x):
        return x / 2

    @njit(cache=True)
    def wave(x):
        return math.sin(half(x))

    assert mode != "late" or wave(0.0) == 0
    patches = contextlib.nullcontext() if mode == "plain" else installed(mode == "recompile", True)
    with patches as engine:
        assert wave(0.0) == 0
        if mode == "plain":  # this inlines the cached code
            assert njit(lambda x: wave(x) + 1)(0.0) == 1
    found = {"hit": bool(wave.stats.cache_hits)}
    if engine:
        found["frames"] = [[f.function, f.line] for (f,) in engine.frames_calling("sin")]
        assert [path for path, _ in engine.sources] == [__file__] * len(engine.sources)
        with installed(earlier_objects=True) as next_engine:
            assert next_engine.objects == []
    print(json.dumps(found))
"""
WITH_LINES, WITHOUT_LINES = [["wave", 18]], [["wave", 0]]


@pytest.fixture
def run_cached(tmp_path):
    script = write_script(tmp_path, CACHED)
    return lambda mode: json.loads(
        run_python(script, mode, NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    )


def test_a_cache_written_under_kprof_is_hit_without_it(run_cached):
    assert run_cached("lines") == {"hit": False, "frames": WITH_LINES}
    assert run_cached("plain") == {"hit": True}


@pytest.mark.slow
def test_a_cache_written_under_kprof_keeps_its_lines(run_cached):
    run_cached("lines")
    assert run_cached("lines") == {"hit": True, "frames": WITH_LINES}
    assert run_cached("late") == {"hit": True, "frames": WITH_LINES}


@pytest.mark.slow
def test_an_ordinary_cache_is_hit_and_only_recompile_gets_its_lines(run_cached, tmp_path):
    def users_files():
        paths = (tmp_path / "cache").rglob("*.nb?")
        return {path: path.read_bytes() for path in paths if ".kprof." not in path.name}

    assert run_cached("plain") == {"hit": False}
    before = users_files()
    assert len(before) == 2
    assert run_cached("lines") == {"hit": True, "frames": WITHOUT_LINES}
    assert run_cached("late") == {"hit": True, "frames": WITHOUT_LINES}
    assert run_cached("recompile") == {"hit": False, "frames": WITH_LINES}
    assert run_cached("recompile") == {"hit": True, "frames": WITH_LINES}
    assert users_files() == before


@pytest.mark.slow
def test_code_compiled_before_the_patches_is_reported_by_function(run_cached):
    assert run_cached("late") == {"hit": False, "frames": WITHOUT_LINES}


def sampled(cache, when, count, *kernels, **env):
    """Return each kernel's samples, as lists of a library, a function, a comment and a callee."""
    arguments = ("-m", "support.sampled_kernels", when, count, *kernels)
    return json.loads(run_python(*arguments, NUMBA_CACHE_DIR=str(cache), KPROF_ENGINE="c", **env))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "layer"),
    [("serial", "default"), ("parallel", "omp"), ("parallel", "workqueue"), ("parallel", "tbb")],
)
def test_three_loops_get_their_shares_of_the_samples(kernel, layer, tmp_path):
    # The loader does not search a Python environment's libraries, where pip puts TBB.
    folders = [str(Path(entry).parents[1]) for entry in sys.path if entry.endswith("site-packages")]
    env = {"NUMBA_THREADING_LAYER": layer, "LD_LIBRARY_PATH": os.pathsep.join(folders)}
    samples = sampled(tmp_path, "early", 2000, kernel, **env)[kernel]
    counts = collections.Counter((name, mark) for _, name, mark, _ in samples if mark)
    expected = {(kernel, "loop 1"): 1, ("second_loop", "loop 2"): 2, (kernel, "loop 3"): 4}
    assert counts.keys() == expected.keys()
    for loop, sevenths in expected.items():  # the tolerance is over four standard errors
        assert counts[loop] / counts.total() == pytest.approx(sevenths / 7, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("runs", [["early"], ["late", "early"]], ids=["fresh", "ordinary cache"])
def test_samples_in_libm_and_blas_reach_their_compiled_caller(runs, tmp_path):
    for when in runs:
        found = sampled(tmp_path, when, 400, "libm", "parallel_libm", "blas")
        for kernel, samples in found.items():
            wanted = "openblas" if kernel == "blas" else "libm.so"
            inside = [rest for library, *rest in samples if wanted in (library or "")]
            reached = [(mark, callee) for name, mark, callee in inside if name == kernel]
            assert len(reached) >= 0.98 * len(inside) > 0
            if runs == ["early"] and kernel != "blas":
                assert all(mark == callee for mark, callee in reached)
