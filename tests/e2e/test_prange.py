"""prange, on each threading layer. A layer is chosen once in a process, so these run scripts."""

import hashlib
from pathlib import Path

import pytest

from support.helpers import REPOSITORY, Result, c_engine_only

pytestmark = c_engine_only


@pytest.fixture(params=["omp", "workqueue"])
def layer(request):
    return {"NUMBA_THREADING_LAYER": request.param, "NUMBA_NUM_THREADS": "2"}


def loops(result):
    return {row["name"]: row for row in result["rows"] if row["kind"] == "loop"}


# Work is a turn of kprof's held clock, so that times are exact.
HELD_CLOCK = """
    import ctypes, numba, numpy as np, kprof
    from kprof.core.backend import engine
    library = ctypes.CDLL(engine.__file__)
    library.kprof_set_time.argtypes = [ctypes.c_int64]
    set_time = library.kprof_set_time
    set_time.restype = None
"""


def test_two_phases_inside_njit_take_1_to_3(script, python):
    name = script(
        HELD_CLOCK
        + """
    @numba.njit
    def phases(now):
        for _ in range(10):
            with kprof.region("one"):
                now += 1000
                set_time(now)
            with kprof.region("three"):
                now += 3000
                set_time(now)

    phases(0), set_time(0)
    with kprof.record("t"):
        phases(0)
    """
    )
    assert python(name).stderr == ""
    result = Result("t")
    assert [result.row(n)["total_ns"] for n in ("one", "three", "phases")] == [
        10_000,
        30_000,
        40_000,
    ]


def test_two_phases_inside_prange(layer, script, python):
    name = script("""
        import numba, numpy as np, kprof

        @numba.njit
        def work(n, x):
            for _ in range(n):
                x = np.sqrt(x + 1)
            return x

        @numba.njit(parallel=True, cache=True)
        def phases(out, who):
            total = 0.0
            with kprof.kernel("around"):
                for i in numba.prange(len(out)):
                    who[i] = numba.get_thread_id()
                    with kprof.region("one"):
                        x = work(1000, 1.0 * i)
                    if i % 10 == 0:
                        kprof.mark("tenth")
                    with kprof.region("three"):
                        out[i] = work(3000, x)
                        total += i
            return total

        out, who = np.zeros(400), np.zeros(400, np.int64)
        plain = phases(out, who), out.copy()
        events = []
        with kprof.record("t"), kprof.register(events.append), kprof.region("python"):
            total = phases(out, who)
        print(total == plain[0] == 79800, (out == plain[1]).all(), set(who.tolist()))
        trace = list(kprof.load("t").events())
        key = lambda event: (event.track_id, event.time_ns, str(event))
        print(sorted(map(key, events)) == sorted(map(key, trace)), *map(type, events[-3:]))
        print(len({e.track_id for e in events if getattr(e, "name", "") == "one"}))
    """)
    done = python("-Werror", name, env=layer)
    first, second, tracks = done.stdout.splitlines()
    assert (first, tracks, done.stderr) == ("True True {0, 1}", "2", "")
    assert second.startswith("True ")
    assert second.count("EndParallelFor") == 2  # the workers' events came before their launcher's

    result = Result("t")
    assert result.shape == {"python": {"phases": {"around": {"one": {}, "three": {}}}}}
    assert (result.codes, result["marks"]) == ([], [{"name": "tenth", "count": 40}])
    one, three, around = map(result.row, ("one", "three", "around"))
    assert (one["calls"], one["threads"], sum(one["per_thread_ns"])) == (400, 2, one["total_ns"])
    assert around["space"] == "Threads"
    busiest = max(map(sum, zip(one["per_thread_ns"], three["per_thread_ns"], strict=True)))
    assert around["self_ns"] == around["total_ns"] - busiest
    assert list(loops(result)) == ["phases: loop at line 13"]


def test_a_loops_row_has_each_workers_busy_time_and_imbalance_says_what_was_lost(
    layer, script, python
):
    name = script(
        HELD_CLOCK
        + """
    import threading, time
    started, MS = threading.Barrier(2), 10**6

    def take(i):
        started.wait()  # both workers have begun, at time 0
        if i == 0:
            set_time(100 * MS)
        else:
            time.sleep(1)  # the first worker ends meanwhile
            set_time(400 * MS)

    @numba.njit(parallel=True)
    def uneven(n):
        for i in numba.prange(n):
            call_python(i)

    call_python = ctypes.CFUNCTYPE(None, ctypes.c_int64)(take)
    uneven(0), set_time(0)
    with kprof.record("t"):
        uneven(2)
    """
    )
    assert python(name, env=layer).stderr == ""
    result = Result("t")
    (row,) = loops(result).values()
    assert (row["calls"], row["total_ns"], row["idle_ns"]) == (1, 400 * 10**6, 300 * 10**6)
    assert sorted(row["per_thread_ns"]) == [100 * 10**6, 400 * 10**6]
    finding = result.advice["imbalance"]
    assert finding["data"] == {"idle_ns": 300 * 10**6, "saving_ns": 150 * 10**6}
    assert "workers lost 300 ms (37.5% of their time)" in finding["message"]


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
        # numba has a loop of its own for that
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
KNOWN_LINES = {
    "single: loop at line 6": 3,
    "straight: loop at line 11": 1,
    "straight: loop at line 13": 1,
}


def test_each_loop_of_an_unannotated_function_gets_a_row(layer, script, python, cli):
    name = script(UNANNOTATED)
    profiled = cli("run", "-o", "t", name, env=layer)
    assert profiled.stdout == python(name, env=layer | {"NUMBA_CACHE_DIR": "elsewhere"}).stdout
    rows = loops(Result("t"))
    branches = {"branching: loop at line 20": 1, "branching: loop at line 23": 2}
    assert {name: row["calls"] for name, row in rows.items()} == KNOWN_LINES | branches
    for label, row in rows.items():
        assert (Path(row["file"]).name, str(row["line"])) == ("script.py", label.split()[-1])
        assert (row["threads"], len(row["per_thread_ns"]), row["space"]) == (2, 2, "Threads")
    assert "2 workers busy for" in profiled.stderr

    # What kprof's run cached serves a process in which kprof does nothing.
    plain = python(name, env=layer)
    assert (plain.returncode, plain.stderr, plain.stdout.split()[1:2]) == (0, "", ["1"])
    assert not any(b"kprof_v1" in path.read_bytes() for path in Path("__pycache__").iterdir())


def test_cached_loops_get_rows_and_the_cache_is_left_alone(layer, script, python, cli):
    def cache():
        return {p: hashlib.sha256(p.read_bytes()).digest() for p in Path("__pycache__").iterdir()}

    name = script(UNANNOTATED)
    python(name, env=layer)
    before = cache()
    assert cli("run", "-o", "t", name, env=layer).stdout.split()[1] == "1"
    assert cache() == before
    calls = {name: row["calls"] for name, row in loops(Result("t")).items()}
    unplaced = {name: calls.pop(name) for name in ("branching: loop 1", "branching: loop 2")}
    assert (calls, sorted(unplaced.values())) == (KNOWN_LINES, [1, 2])


def test_with_no_auto_only_loops_that_hold_annotations_get_rows(layer, script, cli):
    name = script("""
        import numba, numpy as np, kprof

        @numba.njit(parallel=True)
        def f(a):
            with kprof.region("plain"):
                a += 1
            with kprof.region("annotated"):
                for i in numba.prange(4):
                    kprof.push_region("never popped")

        f(np.ones(4))
    """)
    cli("run", "-o", "t", "--no-auto", name, env=layer)
    result = Result("t")
    assert list(loops(result)) == ["annotated: parallel loops"]
    assert result.shape == {"plain": {}, "annotated": {"never popped": {}}}
    assert (result.calls["never popped"], result.codes) == (4, ["unbalanced"])


def test_exits_and_errors_inside_prange_close_their_regions(layer, script, cli):
    name = script("""
        import numba, kprof

        @numba.njit
        def check(i):
            if i == 5:
                raise ValueError

        @numba.njit(parallel=True)
        def skips(n):
            total = 0
            for i in numba.prange(n):
                with kprof.region("step"):
                    if i % 2:
                        continue
                    total += i
            return total

        @numba.njit(parallel=True)
        def fails(n):
            for i in numba.prange(n):
                with kprof.region("checked"):
                    check(i)

        print(skips(10))
        try:
            fails(6)
        except (ValueError, SystemError):
            pass
    """)
    done = cli("run", "-o", "t", name, env=layer)
    result = Result("t")
    assert (done.stdout, result.codes) == ("20\n", [])
    assert result.calls == {"skips": 1, "step": 10, "fails": 1, "checked": 6}
    assert result.row("step")["threads"] == 2


def test_nested_and_concurrent_launches_on_openmp(script, cli):
    name = script("""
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

        outer()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda _: outer(), range(9)))
    """)
    cli("run", "-o", "t", name, env={"NUMBA_THREADING_LAYER": "omp", "NUMBA_NUM_THREADS": "2"})
    result = Result("t")
    assert (result.shape, result.codes) == ({"outer": {"branch": {"leaf": {}}}}, [])
    assert result.calls == {"outer": 10, "branch": 40, "leaf": 120}
    assert sorted(row["calls"] for row in loops(result).values()) == [10, 40]


def test_a_parallel_ufuncs_workers_are_timed(layer, script, cli):
    name = script("""
        import numba, numpy as np
        @numba.vectorize(["float64(float64)"], target="parallel")
        def f(x): return x + 1
        print(f(np.ones(1000)).sum())
    """)
    assert cli("run", "-o", "t", name, env=layer).stdout == "2000.0\n"
    assert loops(Result("t"))["f: parallel loops"]["threads"] == 2


def test_the_triangle_example_and_its_fix_agree(layer, cli):
    example = [REPOSITORY / "examples/triangle.py", "--points", "301"]
    runs = [cli("run", "-o", n, *example, *["--paired"] * n, env=layer) for n in (0, 1)]
    assert runs[0].stdout == runs[1].stdout != ""
    assert Result("0").shape == {"energy_by_rows": {"row": {}}}
    assert Result("1").calls["pair of rows"] == 151
