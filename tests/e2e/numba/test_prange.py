"""Parallel loops, on each of numba's threading layers.

A process can choose a layer only once, so these tests need child processes. To save time, one
child for each layer runs all of SCRIPTS, and each test checks the results of one script.
"""

import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

import pytest

from support.helpers import MS, REPOSITORY, Result, c_engine_only
from support.numba_helpers import NO_SPINNING, run_scripts, write_script

pytestmark = c_engine_only

TWO_PHASES = """
    import numba, numpy as np, kprof

    @numba.njit
    def work(n, x):
        for _ in range(n):
            x = np.sqrt(x + 1)
        return x

    @numba.njit(parallel=True, cache=True)
    def phases(out, thread_ids):
        total = 0.0
        with kprof.kernel("around"):
            for i in numba.prange(len(out)):
                thread_ids[i] = numba.get_thread_id()
                with kprof.region("one"):
                    x = work(1000, 1.0 * i)
                if i % 10 == 0:
                    kprof.mark("tenth")
                with kprof.region("three"):
                    out[i] = work(3000, x)
                    total += i
        return total

    out, thread_ids = np.zeros(400), np.zeros(400, np.int64)
    plain = phases(out, thread_ids), out.copy()
    events = []
    with kprof.record("two_phases"), kprof.register(events.append), kprof.region("python"):
        total = phases(out, thread_ids)
    print(total == plain[0] == 79800, (out == plain[1]).all(), set(thread_ids.tolist()))
    trace = list(kprof.load("two_phases").events())
    key = lambda event: (event.track_id, event.time_ns, str(event))
    print(sorted(map(key, events)) == sorted(map(key, trace)), *map(type, events[-3:]))
    print(len({e.track_id for e in events if getattr(e, "name", "") == "one"}))
"""

# The workers set kprof's clock themselves, so that the recorded times are exact.
IMBALANCE = """
    import ctypes, threading, time, numba, kprof
    from kprof.core.backend import engine
    started, MS = threading.Barrier(2), 10**6

    def work(i):
        started.wait()  # both workers have begun, at time 0
        if i == 0:
            engine.set_time(100 * MS)
        else:
            time.sleep(1)  # the first worker ends meanwhile
            engine.set_time(400 * MS)

    @numba.njit(parallel=True)
    def uneven(n):
        for i in numba.prange(n):
            call_python(i)

    call_python = ctypes.CFUNCTYPE(None, ctypes.c_int64)(work)
    uneven(0)
    engine.set_time(0)
    try:
        with kprof.record("imbalance"):
            uneven(2)
    finally:
        engine.set_time(None)
"""

UNANNOTATED = """
    import numba, numpy as np

    @numba.njit(parallel=True, cache=True)
    def single(a):
        for step in range(3):
            for i in numba.prange(len(a)):
                a[i] += step

    @numba.njit(parallel=True, cache=True)
    def straight(a):
        b = a + 1
        c = b * b
        for i in numba.prange(1, 50):
            c[i] += a[i - 1]
        return c[7]

    @numba.njit(parallel=True, cache=True)
    def branching(a, flag):
        if flag:
            return a.sum()
        # numba implements sum() with a parallel loop of its own
        else:
            for i in numba.prange(len(a)):
                a[i] -= 2

    @numba.njit
    def driver(a):
        single(a)

    a = np.arange(100.0)
    driver(a), branching(a, True), branching(a, False), branching(a, False)
    print(straight(a), sum(straight.stats.cache_hits.values()))
    print(str(straight.overloads[straight.signatures[0]].type_annotation).count("[LoopNest"))
"""
# The calls of those loops whose lines are known even when they are loaded from the cache.
KNOWN_LINES = {
    "single: loop at line 6": 3,
    "straight: loop at line 11": 1,
    "straight: loop at line 13": 1,
}

# Each layer has its own copy of UNANNOTATED, and so compiles it with an empty cache.
RECORD_UNANNOTATED = """
    import os, runpy, kprof
    with kprof.record("unannotated"):
        runpy.run_path(os.path.abspath("program/script.py"), run_name="__main__")
"""

NO_AUTO = """
    import numba, numpy as np, kprof

    @numba.njit(parallel=True, cache=True)
    def two_regions(a):
        with kprof.region("plain"):
            a += 1
        with kprof.region("annotated"):
            for i in numba.prange(4):
                kprof.push_region("never popped")

    with kprof.record("no_auto", auto=False):
        two_regions(np.ones(4))
"""

EARLY_EXITS = """
    import numba, kprof

    @numba.njit
    def check(i):
        if i == 5:
            raise ValueError

    @numba.njit(parallel=True, cache=True)
    def skips(n):
        total = 0
        for i in numba.prange(n):
            with kprof.region("step"):
                if i % 2:
                    continue
                total += i
        return total

    @numba.njit(parallel=True, cache=True)
    def fails(n):
        for i in numba.prange(n):
            with kprof.region("checked"):
                check(i)

    with kprof.record("early_exits"):
        print(skips(10))
        try:
            fails(6)
        except (ValueError, SystemError):
            pass
"""

NESTED = """
    import numba, kprof
    from concurrent.futures import ThreadPoolExecutor

    @numba.njit(parallel=True)
    def inner():
        for j in numba.prange(3):
            kprof.push_region("leaf"); kprof.pop_region()

    @numba.njit(parallel=True, nogil=True)
    def outer():
        for i in numba.prange(4):
            with kprof.region("branch"):
                inner()

    with kprof.record("nested"):
        outer()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: outer(), range(9)))
"""

UFUNC = """
    import numba, numpy as np, kprof

    with kprof.record("ufunc"):
        @numba.vectorize(["float64(float64)"], target="parallel")
        def f(x): return x + 1
        print(f(np.ones(1000)).sum())
"""

TRIANGLE = f"""
    import runpy, sys, kprof

    for trace, flags in [("triangle", []), ("triangle_paired", ["--paired"])]:
        sys.argv[1:] = ["--points", "301", *flags]
        with kprof.record(trace):
            runpy.run_path({str(REPOSITORY / "examples/triangle.py")!r}, run_name="__main__")
"""

# A script records into a trace that has its key for a name.
SCRIPTS = {
    "two_phases": TWO_PHASES,
    "imbalance": IMBALANCE,
    "unannotated": RECORD_UNANNOTATED,
    "no_auto": NO_AUTO,
    "early_exits": EARLY_EXITS,
    "nested": NESTED,
    "ufunc": UFUNC,
    "triangle": TRIANGLE,
}


def environment(layer):
    """Compiled code is the same for every layer, so only one layer pays for optimising it."""
    env = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": "2", **NO_SPINNING}
    return env if layer == "omp" else env | {"NUMBA_OPT": "0"}


class LayerRun(NamedTuple):
    """What SCRIPTS left behind on one threading layer."""

    layer: str
    folder: Path
    outputs: dict

    def stdout(self, name):
        assert self.outputs[name].stderr == ""
        return self.outputs[name].stdout

    def result(self, name):
        assert self.outputs[name].stderr == ""
        return Result(self.folder / name)


@pytest.fixture(scope="module")
def run_on(tmp_path_factory):
    """A function that runs SCRIPTS on a layer, once, and returns the LayerRun."""
    root = tmp_path_factory.mktemp("prange")
    paths = {name: write_script(root / name, source) for name, source in SCRIPTS.items()}

    @functools.cache
    def run(layer):
        names = list(SCRIPTS)
        if layer == "workqueue":
            run("omp")  # fills the cache, for the functions that have cache=True
            names.remove("nested")  # this layer aborts on a nested loop
        folder = root / layer
        write_script(folder / "program", UNANNOTATED)
        outputs = run_scripts([paths[name] for name in names], folder, environment(layer))
        return LayerRun(layer, folder, dict(zip(names, outputs, strict=True)))

    return run


@pytest.fixture(params=["omp", "workqueue"])
def run(request, run_on):
    return run_on(request.param)


@pytest.fixture(scope="module")
def without_kprof(tmp_path_factory):
    """Run a copy of UNANNOTATED with no recording. Return its path and its output."""
    path = write_script(tmp_path_factory.mktemp("plain"), UNANNOTATED)
    (output,) = run_scripts([path], path.parent, environment("workqueue"))
    return path, output.stdout


def loops(result):
    return {row["name"]: row for row in result["rows"] if row["kind"] == "loop"}


def cache_files(script_path):
    return list((script_path.parent / "__pycache__").iterdir())


def test_regions_inside_prange_are_recorded_on_each_workers_track(run):
    first, second, tracks = run.stdout("two_phases").splitlines()
    assert (first, tracks) == ("True True {0, 1}", "2")
    assert second.startswith("True ")
    # The workers' events were delivered before the ends of the spans that launched them.
    assert second.count("EndParallelFor") == 2

    result = run.result("two_phases")
    assert result.shape == {"python": {"phases": {"around": {"one": {}, "three": {}}}}}
    assert (result.codes, result["marks"]) == ([], [{"name": "tenth", "count": 40}])
    one, three, around = map(result.row, ("one", "three", "around"))
    assert (one["calls"], one["threads"], sum(one["per_thread_ns"])) == (400, 2, one["total_ns"])
    assert around["space"] == "Threads"
    busiest = max(map(sum, zip(one["per_thread_ns"], three["per_thread_ns"], strict=True)))
    assert around["self_ns"] == around["total_ns"] - busiest
    assert list(loops(result)) == ["phases: loop at line 13"]


def test_a_loop_has_each_workers_busy_time_and_the_finding_gives_the_idle_time(run):
    result = run.result("imbalance")
    (row,) = loops(result).values()
    assert (row["calls"], row["total_ns"], row["idle_ns"]) == (1, 400 * MS, 300 * MS)
    assert sorted(row["per_thread_ns"]) == [100 * MS, 400 * MS]
    finding = result.advice["imbalance"]
    assert finding["data"] == {"idle_ns": 300 * MS, "saving_ns": 150 * MS}
    assert "workers lost 300 ms (37.5% of their time)" in finding["message"]


def test_each_loop_of_an_unannotated_function_gets_a_row(run, without_kprof, run_main):
    assert run.stdout("unannotated") == without_kprof[1]
    rows = loops(run.result("unannotated"))
    branches = {"branching: loop at line 20": 1, "branching: loop at line 23": 2}
    assert {name: row["calls"] for name, row in rows.items()} == KNOWN_LINES | branches
    for label, row in rows.items():
        assert (Path(row["file"]).name, str(row["line"])) == ("script.py", label.split()[-1])
        assert (row["threads"], len(row["per_thread_ns"]), row["space"]) == (2, 2, "Threads")
    report = run_main("report", run.folder / "unannotated", "--full").stdout
    assert "busy time of each of the 2 workers" in report


def test_loops_cached_during_a_recording_load_without_one(run, python):
    path = run.folder / "program/script.py"
    plain = python(path, env=environment(run.layer))
    assert (plain.returncode, plain.stderr, plain.stdout.split()[1:2]) == (0, "", ["1"])
    assert not any(b"kprof_v1" in file.read_bytes() for file in cache_files(path))


@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_cached_loops_get_rows_and_the_cache_is_not_changed(layer, without_kprof, cli):
    def digests():
        return {file: hashlib.sha256(file.read_bytes()).digest() for file in cache_files(path)}

    path, _ = without_kprof
    before = digests()
    done = cli("run", "-o", "t", path, env=environment(layer))
    assert done.stdout.split()[1] == "1"
    assert {row["threads"] for row in loops(Result("t")).values()} == {2}
    assert digests() == before
    calls = {name: row["calls"] for name, row in loops(Result("t")).items()}
    numbered = {name: calls.pop(name) for name in ("branching: loop 1", "branching: loop 2")}
    assert (calls, sorted(numbered.values())) == (KNOWN_LINES, [1, 2])


def test_without_auto_only_loops_that_contain_annotations_get_rows(run):
    result = run.result("no_auto")
    assert list(loops(result)) == ["annotated: parallel loops"]
    assert result.shape == {"plain": {}, "annotated": {"never popped": {}}}
    assert (result.calls["never popped"], result.codes) == (4, ["unbalanced"])


def test_early_exits_and_errors_inside_prange_end_their_regions(run):
    result = run.result("early_exits")
    assert (run.stdout("early_exits"), result.codes) == ("20\n", [])
    assert result.calls == {"skips": 1, "step": 10, "fails": 1, "checked": 6}
    assert result.row("step")["threads"] == 2


def test_nested_and_concurrent_loops_on_openmp(run_on):
    result = run_on("omp").result("nested")
    assert (result.shape, result.codes) == ({"outer": {"branch": {"leaf": {}}}}, [])
    assert result.calls == {"outer": 10, "branch": 40, "leaf": 120}
    assert sorted(row["calls"] for row in loops(result).values()) == [10, 40]


def test_a_parallel_ufuncs_workers_are_timed(run):
    assert run.stdout("ufunc") == "2000.0\n"
    assert loops(run.result("ufunc"))["f: parallel loops"]["threads"] == 2


def test_the_triangle_example_and_its_balanced_version_agree(run):
    by_rows, by_pairs = run.stdout("triangle").splitlines()
    assert by_rows == by_pairs != ""
    assert run.result("triangle").shape == {"energy_by_rows": {"row": {}}}
    assert Result(run.folder / "triangle_paired").calls["pair of rows"] == 151
