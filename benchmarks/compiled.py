"""What a region adds inside compiled code, and what `kprof run` adds to a numba program."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np

import kprof
from benchmarks.harness import Result, fraction, medians, seconds_of

ITERATIONS = 1_000_000
ROUNDS = 21
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

estimates = []  # each trace's estimate of one region's overhead


@numba.njit
def bare(n, x):
    for _ in range(n):
        x[0] = x[0] * 0.5 + 1


@numba.njit(nogil=True)
def with_regions(n, x):
    for _ in range(n):
        with kprof.region("r"):
            x[0] = x[0] * 0.5 + 1


@numba.njit
def with_objmode(n, x):
    for _ in range(n):
        with numba.objmode(start="int64"):
            start = time.perf_counter_ns()
        x[0] = x[0] * 0.5 + 1
        with numba.objmode(end="int64"):
            end = time.perf_counter_ns()
        x[1] = end - start


@contextlib.contextmanager
def recording(spans):
    with kprof.record(auto=False) as active:
        yield
    summary = active.summary().to_dict()
    (row,) = (row for row in summary["rows"] if row["name"] == "r")
    assert row["calls"] == spans
    estimates.append(row["overhead_ns"] / spans)


def cost(call, count=ITERATIONS, spans=0):
    def measure():
        with recording(spans) if spans else contextlib.nullcontext():
            start = time.perf_counter_ns()
            call(count)
            return (time.perf_counter_ns() - start) / count

    call(1)
    return measure


def on_cores(*cores):
    """Run the loop on each of these cores at once. Return each thread's own time for a region."""

    def timed(core):
        os.sched_setaffinity(0, {core})
        x = np.zeros(32)
        together.wait()
        return seconds_of(with_regions, ITERATIONS, x) * 1e9 / ITERATIONS

    together = threading.Barrier(len(cores))
    with recording(len(cores) * ITERATIONS), ThreadPoolExecutor(len(cores)) as pool:
        return list(pool.map(timed, cores))


def beside_a_process(core, other_core):
    """Load the machine as two threads do, but from a process that shares no kprof state."""
    started, start = os.pipe()
    if (child := os.fork()) == 0:
        os.sched_setaffinity(0, {other_core})
        with kprof.record(auto=False):
            os.write(start, b".")
            with_regions(2 * ITERATIONS, np.zeros(2))
        os._exit(0)
    os.read(started, 1)
    (ns,) = on_cores(core)
    os.waitpid(child, 0)
    os.close(started)
    os.close(start)
    return ns


def two_threads():
    """A virtual core's speed can change by half at any time, so compare it only with itself."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    rounds = []
    for _ in range(2 * ROUNDS):
        cores.reverse()
        rounds.append((on_cores(cores[0])[0], on_cores(*cores)[0], beside_a_process(*cores)))
    alone, shared, beside = zip(*rounds, strict=True)
    for name, peer in {"on one thread": alone, "on one, beside another process": beside}.items():
        rise = statistics.median(two / one for two, one in zip(shared, peer, strict=True)) - 1
        yield Result(
            "region on each of two threads",
            f"{statistics.median(shared):.0f} ns",
            f"{name}: {statistics.median(peer):.0f} ns",
            f"{rise:+.0%}",
            "+30%",
            rise <= 0.3,
        )


def region_costs():
    x = np.zeros(2)
    ns = medians(
        {
            "bare": cost(lambda n: bare(n, x)),
            "idle": cost(lambda n: with_regions(n, x)),
            "recording": cost(lambda n: with_regions(n, x), spans=ITERATIONS),
            "objmode": cost(lambda n: with_objmode(n, x), ITERATIONS // 20),
        },
        ROUNDS,
    )
    peer = ("two `objmode` clock readings", ns["objmode"] - ns["bare"])
    recorded = ns["recording"] - ns["bare"]
    yield fraction("region in `@njit`, recording", recorded, *peer, 25)
    # The whole loop, not its difference from the bare one, which is within the noise.
    yield fraction("loop with a region in `@njit`, nothing listening", ns["idle"], *peer, 200)
    error = estimates[0] / recorded - 1
    yield Result(
        "`overhead_ns` for that region",
        f"{estimates[0]:.0f} ns",
        f"measured: {recorded:.0f} ns",
        f"{error:+.0%}",
        "within 50%",
        abs(error) <= 0.5,
    )


# Two processes take turns at the same short bursts, since a machine drifts by more than 2% between
# whole runs.
PROGRAM = """
import os, sys, time, numba

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # both on one core: cores differ too

@numba.njit
def kernel(n):
    x = 1.0
    for _ in range(n):
        x = x * 0.999 + 1
    return x

kernel(1)
for line in sys.stdin:
    n, start = int(line), time.perf_counter_ns()
    for _ in range(100):
        kernel(n)
    print((time.perf_counter_ns() - start) / 100, flush=True)
"""


def whole_program():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        script, trace = Path(folder, "program.py"), Path(folder, "trace")
        script.write_text(PROGRAM)

        def start(*args):
            command = [sys.executable, *args, script]
            process = subprocess.Popen(command, **PIPES, stderr=subprocess.DEVNULL)
            stack.enter_context(process)

            def burst(n):
                print(n, file=process.stdin, flush=True)
                return float(process.stdout.readline())

            return burst

        plain, profiled = start(), start("-m", "kprof", "run", "-o", trace)
        profiled(1)
        n = round(50_000 * 100_000 / min(plain(50_000) for _ in range(9)))
        ns = medians({"plain": lambda: plain(n), "kprof": lambda: profiled(n)}, 301)
        stack.close()
        rows = kprof.load(trace).summary().to_dict()["rows"]
        assert [row["calls"] for row in rows if row["kind"] == "for"] == [30_201]
    yield Result(
        "a program of 100 us kernels, under `kprof run`",
        f"{ns['kprof'] / 1000:.1f} us a kernel",
        f"plain Python: {ns['plain'] / 1000:.1f} us",
        f"{ns['kprof'] / ns['plain'] - 1:+.1%}",
        "+2%",
        ns["kprof"] < 1.02 * ns["plain"],
    )


def run():
    yield from region_costs()
    yield from two_threads()
    yield from whole_program()
