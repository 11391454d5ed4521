"""Spaces in situations that need a new process: no GPU, a fork, workqueue, and the example."""

import re

import pytest

from kprof.core.backend import engine
from support.helpers import REPOSITORY, Result, c_engine_only
from support.numba_helpers import NO_SPINNING, QUICK, SIMULATOR

CG_EXAMPLE = REPOSITORY / "examples" / "cg.py"


def test_with_no_device_cuda_counts_none_and_cannot_be_made(python):
    code = "import kprof; print(kprof.Cuda.count()); kprof.Cuda()"
    done = python("-c", code, env=QUICK | {"NUMBA_DISABLE_CUDA": "1", "NUMBA_ENABLE_CUDASIM": "0"})
    assert done.stdout == "0\n"
    assert done.stderr.splitlines()[-1].startswith("RuntimeError: there is no CUDA device to use")


CONCURRENT_LAUNCHES = """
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

    def users_loop(flags):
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

    def while_held(holder, work):  # calls work() while holder() occupies numba's pool
        flags = np.zeros(2)
        with ThreadPoolExecutor(1) as pool:
            held = pool.submit(holder, flags)
            while not (flags[0] or held.done()):
                time.sleep(0.001)
            print(work())
            flags[1] = 1
            held.result()

    if engine.NAME == "c":
        while_held(numba.njit(parallel=True)(users_loop), lambda: check(50))
        launch = lambda flags: kprof.parallel_for("hold", 2, lambda i: hold_in_body(flags))
        with kprof.record():
            while_held(launch, lambda: parallel_sum(100))
"""


def test_launches_from_many_threads_or_nested_are_right_under_workqueue(script, python):
    env = {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "5", **QUICK}
    done = python(script(CONCURRENT_LAUNCHES), env=env)
    during_a_prange = ["1", "4950"] if engine.NAME == "c" else []
    expected = ["300", "40", "120", "20", "workqueue", *during_a_prange]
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


# Each engine runs the example on one space, and `make test` runs both engines.
@pytest.mark.parametrize(
    ("space", "size"), [("threads", 12) if engine.NAME == "c" else ("cuda", 5)]
)
def test_the_example_converges_and_each_launch_is_one_kernel(cli, space, size):
    done = cli("run", "-o", "t.kprof", CG_EXAMPLE, "--space", space, "--size", size, env=SIMULATOR)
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
    source = CG_EXAMPLE.read_text().splitlines()
    for row in kernels:
        assert (row["space"], row["file"], row["compile_ns"]) == (space.title(), str(CG_EXAMPLE), 0)
        assert row["name"] in source[row["line"] - 1] and row["device_ns"] is None
    compiled = {row["name"]: row["calls"] for row in result["rows"] if row["kind"] == "compile"}
    compiled.pop("numba start-up", None)  # which a GPU does not need
    assert compiled == dict.fromkeys(["norm", "apply", "descend", "turn"], 1)


CACHED_KERNELS = """
    import operator, sys, numba, numpy as np, kprof

    @numba.njit("int64(int64, int64)")
    def divided(a, b):
        return a // b

    def scaled_by(name):
        def helper(i):  # recursive, so that it is not inlined
            if i <= 0:
                return 0
            return max(helper(i - 1), helper(i - 2)) + divided(len(name), 1)

        def body(i):
            if i > 9:
                raise ValueError("too far")
            with kprof.region("inside"):
                value = helper(i)
            return value

        return body

    for name in sys.argv[1:]:
        out = np.zeros(4, np.int64)
        kprof.parallel_scan(name, 4, scaled_by(name), out=out, schedule="dynamic", cache=True)
        print(*out)
    try:
        kprof.parallel_scan(
            name, 11, scaled_by(name), out=np.zeros(11, np.int64), schedule="dynamic", cache=True
        )
    except ValueError as error:
        print(error)

    if len(sys.argv) > 2:  # here, since numba can never forget an overload
        numba.extending.overload(operator.matmul)(lambda a, b: lambda a, b: a + b)
        print(kprof.parallel_reduce("operator", 1, lambda i: i @ 7, cache=True))
"""


@c_engine_only
def test_kernels_that_different_processes_cached_load_into_one(python, cli, script):
    # Each of the first two processes gives its functions the same names, in the same order.
    program = script(CACHED_KERNELS)
    for name in ("a", "bb"):
        assert python(program, name, env=NO_SPINNING).stdout.endswith("too far\n")
    done = cli("run", "--no-lines", "-o", "t", program, "a", "bb", env=NO_SPINNING)
    assert done.stdout.startswith("0 0 1 3\n0 0 2 6\ntoo far\n7\n"), done.stderr
    assert "not cached, because it uses an @overload of operator.matmul" in done.stderr
    result = Result("t")
    kernels = [each for each in result["compilations"] if each["kind"] == "pattern"]
    outcomes = {each["name"]: each["cache"] for each in kernels}
    assert outcomes == {"a": "hit", "bb": "hit", "operator": "miss"}
    assert result.row("inside")["calls"] >= 8
