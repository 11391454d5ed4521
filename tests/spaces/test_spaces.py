"""Spaces: their events and errors, numba's thread pool, the simulator, and the example."""

import re
import threading

import numba
import numpy as np
import pytest

import kprof
from kprof import Serial, Threads, View, parallel_for, parallel_reduce
from kprof.core.backend import engine
from kprof.events import BeginEvent, BeginFenceEvent, space_name
from support.helpers import REPOSITORY, Result, c_engine_only, recorded
from support.spaces_helpers import unoptimised  # noqa: F401

pytestmark = pytest.mark.usefixtures("unoptimised")
QUICK = {"NUMBA_OPT": "0", "OMP_WAIT_POLICY": "passive"}
SIMULATOR = {"NUMBA_ENABLE_CUDASIM": "1", **QUICK}
SOME = "simulator and (triad or (cumsum and False) or (value and int8) or map or reach or alive)"
CG = REPOSITORY / "examples" / "cg.py"


def element(i, x):
    return x[i]


def test_each_space_has_its_own_dev_id(heard):
    spaces = [Serial(), Threads(), Threads(1)]
    for space in spaces:
        space.fence()
    fences = [event for event in heard if isinstance(event, BeginFenceEvent)]
    assert [event.name for event in fences] == ["Serial.fence", "Threads.fence", "Threads.fence"]
    assert [space_name(event.dev_id) for event in fences] == ["Serial", "Threads", "Threads"]
    assert len({event.dev_id for event in fences}) == len(set(spaces)) == 3
    assert (Serial.count(), Threads.count(), Threads()) == (1, 1, Threads())


def test_the_default_space_is_that_of_the_views_and_else_threads(heard):
    plain = np.ones(3)
    serial, single = View("s", 3, space=Serial()), View("t", 3, space=Threads(1))
    launches = [(plain, None), (serial, None), (single, None), (View("any", 3), None)]
    launches += [(serial, Threads()), (plain, Serial())]
    for x, space in launches * 2:
        parallel_reduce("k", 3, element, x, space=space)
    expected = [Threads(), Serial(), Threads(1), Threads(), Threads(), Serial()] * 2
    assert [e.dev_id for e in heard if isinstance(e, BeginEvent)] == [s.dev_id for s in expected]


def test_with_no_device_cuda_counts_none_and_cannot_be_made(python):
    code = "import kprof; print(kprof.Cuda.count()); kprof.Cuda()"
    done = python("-c", code, env={"NUMBA_DISABLE_CUDA": "1", "NUMBA_ENABLE_CUDASIM": "0"})
    assert done.stdout == "0\n"
    assert done.stderr.splitlines()[-1].startswith("RuntimeError: there is no CUDA device to use")


def test_reduce_and_scan_run_on_every_thread():
    def whose(i):
        seen[numba.get_thread_id()] = 1
        return 1

    seen = np.zeros(Threads().n)
    assert parallel_reduce("k", 1000, whose) == 1000 and seen.all()
    seen[:] = 0
    assert kprof.parallel_scan("k", 1000, whose, out=np.zeros(1000, int)) == 1000 and seen.all()
    seen[:] = 0
    numba.set_num_threads(1)
    try:
        assert parallel_reduce("k", 1000, whose) == 1000 and seen.sum() == 1
    finally:
        numba.set_num_threads(len(seen))


def test_other_python_threads_run_during_a_launch():
    def wait(i, flags):
        kprof.atomic_add(flags, 0, 1)
        for _ in range(10**9):
            if kprof.atomic_add(flags, 1, 0):
                return 1
        return 0

    def answer():
        while not flags[0]:
            pass
        flags[1] = 1

    flags = np.ones(2, np.int64)
    parallel_reduce("compile", 1, wait, flags)
    flags[:] = 0
    threading.Thread(target=answer, daemon=True).start()
    assert parallel_reduce("wait", 1, wait, flags) == 1


@pytest.mark.parametrize("space", [Serial(), Threads()], ids=repr)
@pytest.mark.parametrize("place", [0, 99])
def test_an_exception_in_a_body_reaches_the_caller(space, place):
    def body(i):
        if i == place:
            raise ArithmeticError("at", i)
        return i

    with recorded() as result:
        with pytest.raises(ArithmeticError) as raised:
            parallel_reduce("fails", 100, body, space=space)
        assert parallel_reduce("works", range(1, 99), body, space=space) == 4851
    assert raised.value.args == ("at", place)
    assert (result.shape, result.codes) == ({"fails": {}, "works": {}}, [])


@pytest.mark.parametrize(
    ("launch", "error", "words"),
    [
        (lambda: parallel_for(3, element, np.ones(3)), TypeError, "needs a str for a name"),
        (lambda: parallel_for("k", 2.0, element), TypeError, "a count, a range"),
        (lambda: parallel_for("k", -1, element), ValueError, "negative"),
        (lambda: parallel_for("k", (1, 1, 1, 1), element), ValueError, "1 to 3 dimensions"),
        (lambda: parallel_for("k", (2**40, 2**40), element), ValueError, "beyond"),
        (lambda: parallel_for("k", 1, np.ones(3)), TypeError, "must be a Python function"),
        (lambda: parallel_for("k", 1, element, [1]), TypeError, "argument 1 is a list"),
        (lambda: parallel_for("k", 1, element, object()), TypeError, "argument 1 is of type"),
        (lambda: parallel_for("k", 1, element, np.ones(1, "f2")), TypeError, "uint16"),
        (lambda: parallel_for("k", 1, element, 1, space="cuda"), TypeError, "space must be"),
        (lambda: parallel_reduce("k", 1, element, 1, op="mean"), ValueError, "op must be"),
        (lambda: parallel_reduce("k", 1, element, 1, out=0.0), TypeError, "View or an array"),
        (lambda: Threads(10**6), ValueError, "NUMBA_NUM_THREADS"),
        (lambda: kprof.atomic_add(np.ones(1), 0, 1), TypeError, "inside the body"),
    ],
)
def test_a_bad_launch_says_what_is_wrong(launch, error, words, heard):
    with pytest.raises(error, match=words):
        launch()
    assert not any(isinstance(event, BeginEvent) for event in heard)


CROWDED = """
    from concurrent.futures import ThreadPoolExecutor
    import time, numba, numpy as np, kprof
    from kprof.core.backend import engine

    def check(n, threads=None):
        x = np.arange(n * 6).reshape(n, 2, 3)
        out, space = np.zeros_like(x), kprof.Threads(threads)
        total = kprof.parallel_scan("s", x.shape, lambda i, j, k: x[i, j, k], out=out, space=space)
        return int(total == x.sum() and (out == x.cumsum().reshape(x.shape) - x).all())

    @numba.njit(parallel=True)
    def parallel_sum(n):
        total = 0
        for k in numba.prange(n):
            total += k
        return total

    @numba.njit
    def through_python(i):
        with numba.objmode(right="int64"):
            right = check(50)
        return right

    with ThreadPoolExecutor(3) as pool:
        print(sum(pool.map(check, [5000] * 300)))
    print(sum(check(n, threads) for n in range(8) for threads in range(1, 6)))
    print(*kprof.parallel_reduce("nested", 20, lambda i: (parallel_sum(4), through_python(i))))
    print(numba.threading_layer())

    def own_loop(flags):
        for k in numba.prange(2):
            hold_in_body(flags)

    def hold(flags):
        flags[0] = 1
        while not flags[1]:
            time.sleep(0.001)

    @numba.njit
    def hold_in_body(flags):
        with numba.objmode():
            hold(flags)

    def while_held(holder, work):
        flags = np.zeros(2)
        with ThreadPoolExecutor(1) as pool:
            held = pool.submit(holder, flags)
            while not (flags[0] or held.done()):
                time.sleep(0.001)
            print(work())
            flags[1] = 1
            held.result()

    if engine.NAME == "c":
        own = numba.njit(parallel=True)(own_loop)
        while_held(own, lambda: check(50))
        launch = lambda flags: kprof.parallel_for("hold", 2, lambda i: hold_in_body(flags))
        with kprof.record():
            while_held(launch, lambda: parallel_sum(100))
"""


def test_launches_from_many_threads_or_nested_are_right_under_workqueue(script, python):
    env = {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "5", **QUICK}
    done = python(script(CROWDED), env=env)
    beside_a_prange = ["1", "4950"] * (engine.NAME == "c")
    expected = ["300", "40", "120", "20", "workqueue", *beside_a_prange]
    assert done.stdout.split() == expected, done.stderr


def test_a_forked_child_can_launch_on_threads(script, python):
    source = """
        import os, kprof
        total = lambda: kprof.parallel_reduce("k", 100, lambda i: i)
        total()
        if os.fork() == 0:
            print(total(), total(), flush=True)
            os._exit(0)
        print(os.wait()[1])
    """
    done = python("-W", "ignore::DeprecationWarning", script(source), env=QUICK)
    assert done.stdout.split() == ["4950", "4950", "0"], done.stderr
    assert done.stderr.count("one thread") <= 1


@pytest.mark.parametrize(
    ("chosen", "fewest"),
    [
        pytest.param(SOME, 8, marks=c_engine_only),  # the example tries the other engine
        pytest.param("simulator", 40, marks=pytest.mark.cuda),
    ],
    ids=["some", "all"],
)
def test_the_patterns_and_views_hold_under_the_simulator(python, chosen, fewest):
    files = [REPOSITORY / "tests/spaces" / name for name in ("test_patterns.py", "test_views.py")]
    done = python("-m", "pytest", "-qk", chosen, "-p", "no:cacheprovider", *files, env=SIMULATOR)
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= fewest


# One space on each engine: `make test` runs both.
@pytest.mark.parametrize(
    ("space", "size"), [("threads", 12) if engine.NAME == "c" else ("cuda", 5)]
)
def test_the_example_converges_and_each_launch_is_one_kernel(cli, space, size):
    done = cli("run", "-o", "t.kprof", CG, "--space", space, "--size", size, env=SIMULATOR)
    steps, error = re.fullmatch(r"(\d+) steps on \w+; largest error (.+)\n", done.stdout).groups()
    assert float(error) < 1e-7
    result, steps = Result("t.kprof"), int(steps)
    kernels = [row for row in result["rows"] if row["kind"] in ("for", "reduce", "scan")]
    assert {row["name"]: row["calls"] for row in kernels} == {
        "norm": 1,
        "apply": steps,
        "descend": steps,
        "turn": steps - 1,
    }
    source = CG.read_text().splitlines()
    for row in kernels:
        assert (row["space"], row["file"], row["compile_ns"]) == (space.title(), str(CG), 0)
        assert row["name"] in source[row["line"] - 1] and row["device_ns"] is None
    compiled = {row["name"]: row["calls"] for row in result["rows"] if row["kind"] == "compile"}
    assert compiled == dict.fromkeys(["norm", "apply", "descend", "turn"], 1)
