"""What a region adds inside compiled code, and what `kprof run` adds to a numba program."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numba
import numpy as np

import kprof
from benchmarks.harness import Result, fraction, medians

ITERATIONS = 1_000_000
ROUNDS = 21
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

estimates = []  # what each trace says that a region cost


@numba.njit
def bare(n, x):
    for _ in range(n):
        x[0] = x[0] * 0.5 + 1


@numba.njit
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


@numba.njit(parallel=True)
def on_each_thread(threads, n, regions):
    for _ in numba.prange(threads):
        x = np.zeros(32)
        if regions:
            with_regions(n, x)
        else:
            bare(n, x)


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


def threaded(threads, regions):
    def call(count):
        numba.set_num_threads(threads)
        on_each_thread(threads, count, regions)

    return cost(call, spans=threads * ITERATIONS * regions)


NEIGHBOUR = """
import sys, numpy, kprof
from benchmarks.compiled import ITERATIONS, with_regions

with_regions(1, numpy.zeros(2))
for line in sys.stdin:
    with kprof.record(auto=False):
        print(flush=True)
        with_regions(3 * ITERATIONS, numpy.zeros(2))
    print(flush=True)
"""


def beside(neighbour, measure):
    """Measure while another process does the same. It shares the machine, and nothing of kprof."""

    def both():
        print(file=neighbour.stdin, flush=True)
        neighbour.stdout.readline()
        result = measure()
        neighbour.stdout.readline()
        return result

    return both


def region_costs(neighbour):
    x = np.zeros(2)
    ns = medians(
        {
            "bare": cost(lambda n: bare(n, x)),
            "idle": cost(lambda n: with_regions(n, x)),
            "recording": cost(lambda n: with_regions(n, x), spans=ITERATIONS),
            "objmode": cost(lambda n: with_objmode(n, x), ITERATIONS // 20),
            "beside": beside(neighbour, threaded(1, True)),
            **{(n, regions): threaded(n, regions) for n in (1, 2) for regions in (False, True)},
        },
        ROUNDS,
    )
    peer = ("two `objmode` clock readings", ns["objmode"] - ns["bare"])
    recorded = ns["recording"] - ns["bare"]
    yield fraction("region in `@njit`, recording", recorded, *peer, 25)
    # The whole loop, not its difference from the bare one, which is within the noise.
    yield fraction("loop with a region in `@njit`, nothing listening", ns["idle"], *peer, 200)
    one, two = (ns[n, True] - ns[n, False] for n in (1, 2))
    peers = {"on one thread": one, "on one, beside another process": ns["beside"] - ns[1, False]}
    for name, peer_ns in peers.items():
        yield Result(
            "region on each of two threads",
            f"{two:.0f} ns",
            f"{name}: {peer_ns:.0f} ns",
            f"{two / peer_ns - 1:+.0%}",
            "+30%",
            two <= 1.3 * peer_ns,
        )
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
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **PIPES) as neighbour:
        yield from region_costs(neighbour)
    yield from whole_program()
