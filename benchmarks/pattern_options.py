"""The patterns' schedules, fastmath, cache and reductions, beside hand-written numba.

KPROF_BENCH_ROUNDS sets the number of rounds, for a short run.
"""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numba
import numpy as np
from numba import prange

from benchmarks.harness import Result, medians, seconds_of
from benchmarks.patterns import dot_by_hand
from kprof import Serial, Threads, parallel_for, parallel_reduce

ROUNDS = int(os.environ.get("KPROF_BENCH_ROUNDS", 31))
SIZE = 1 << 22
TRIANGLE_ROWS = 6000
BINS = 256
CHUNK = 16


def triangle_row(i, out, x):
    total = 0.0
    for j in range(i):
        total += abs(x[i] - x[j])
    out[i] = total


def count(i, bins, keys):
    bins[keys[i]] += 1


def triangle_by_hand(out, x):
    for i in prange(len(x)):
        total = 0.0
        for j in range(i):
            total += abs(x[i] - x[j])
        out[i] = total


def minloc_by_hand(x, parts):
    values, indices = np.empty(parts), np.empty(parts, np.int64)
    for part in prange(parts):
        start = len(x) * part // parts
        mine = x[start : len(x) * (part + 1) // parts]
        least, index = np.inf, 0
        for i in range(len(mine)):
            if mine[i] < least:
                least, index = mine[i], i
        values[part], indices[part] = least, start + index
    best = 0
    for part in range(parts):
        if values[part] < values[best]:
            best = part
    return values[best], indices[best]


def histogram_by_hand(keys, parts):
    copies = np.zeros((parts, BINS + 16), np.int64)
    for part in prange(parts):
        bins = copies[part]
        for key in keys[len(keys) * part // parts : len(keys) * (part + 1) // parts]:
            bins[key] += 1
    for part in range(1, parts):
        for key in range(BINS):
            copies[0, key] += copies[part, key]
    return copies[0, :BINS]


def contests(space):
    """Return each pattern and its peer, as functions that give the result."""
    jit = functools.partial(numba.njit, parallel=isinstance(space, Threads))
    parts = getattr(space, "n", 1)
    random = np.random.default_rng(0)
    x, y = random.random((2, SIZE))
    keys = random.integers(0, BINS, SIZE)
    falling = np.cumsum(x - 0.7)  # a new minimum at unpredictable steps
    points, out = x[:TRIANGLE_ROWS], np.empty(TRIANGLE_ROWS)
    reduce = functools.partial(parallel_reduce, space=space)
    triangle, minloc, histogram = map(jit, (triangle_by_hand, minloc_by_hand, histogram_by_hand))
    dot = jit(dot_by_hand, fastmath=True)

    def our_triangle():
        options = {"space": space, "schedule": "dynamic", "chunk": CHUNK}
        parallel_for("triangle", len(out), triangle_row, out, points, **options)
        return out.copy()

    def their_triangle():
        with numba.parallel_chunksize(CHUNK):
            triangle(out, points)
        return out.copy()

    return {
        "triangular loop, dynamic": (our_triangle, their_triangle),
        "dot, fastmath": (
            lambda: reduce("dot", SIZE, lambda i: x[i] * y[i], fastmath=True),
            lambda: dot(x, y),
        ),
        "minloc": (
            lambda: reduce("minloc", SIZE, lambda i: x[i], op="minloc"),
            lambda: minloc(x, parts),
        ),
        "minloc, falling values": (
            lambda: reduce("minloc", SIZE, lambda i: falling[i], op="minloc"),
            lambda: minloc(falling, parts),
        ),
        "histogram": (
            lambda: reduce("histogram", SIZE, count, keys, shape=BINS, dtype=np.int64),
            lambda: histogram(keys, parts),
        ),
    }


def timed(**calls):
    """Return the median seconds of each call, after one that compiles it."""
    for call in calls.values():
        call()
    return medians({name: functools.partial(seconds_of, c) for name, c in calls.items()}, ROUNDS)


def against_numba(space):
    for name, (ours, peer) in contests(space).items():
        np.testing.assert_allclose(ours(), peer())
        took = timed(ours=ours, peer=peer)
        ratio = took["ours"] / took["peer"]
        yield Result(
            f"{type(space).__name__} {name}",
            f"{took['ours'] * 1e6:,.0f} us",
            f"numba by hand: {took['peer'] * 1e6:,.0f} us",
            f"{ratio:.2f}",
            "1.1",
            ratio <= 1.1,
        )


def balance():
    """Perfect balance is the time of a loop whose rows are paired, long with short."""
    x, out = np.random.default_rng(0).random((2, TRIANGLE_ROWS))

    def pair_of_rows(i):
        triangle_row(i, out, x)
        triangle_row(len(x) - 1 - i, out, x)

    launch = functools.partial(parallel_for, "triangle", len(x), triangle_row, out, x)
    took = timed(
        static=launch,
        dynamic=functools.partial(launch, schedule="dynamic"),
        perfect=lambda: parallel_for("pairs", len(x) // 2, pair_of_rows),
    )
    for schedule in ("static", "dynamic"):
        ratio = took[schedule] / took["perfect"]
        yield Result(
            f"Threads triangular loop, {schedule}, default chunk",
            f"{took[schedule] * 1e6:,.0f} us",
            f"perfectly balanced: {took['perfect'] * 1e6:,.0f} us",
            f"{ratio:.2f}",
            *(("1.1", ratio <= 1.1) if schedule == "dynamic" else ()),
        )


FIRST_LAUNCH = """
import sys, time, numba, numpy as np
from kprof import parallel_reduce

@numba.njit(parallel=True, cache=True)
def by_hand(x):
    total = 0.0
    for i in numba.prange(len(x)):
        total += x[i]
    return total

x = np.ones(1000)
start = time.perf_counter()
if sys.argv[1] == "peer":
    total = by_hand(x)
else:
    total = parallel_reduce("sum", 1000, lambda i: x[i], cache=True)
print(time.perf_counter() - start)
assert total == 1000
"""


def first_launch():
    """The first launch in a new process, which includes numba's own start-up."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "program.py")
        program.write_text(FIRST_LAUNCH)

        def seconds(contender):
            return float(subprocess.check_output([sys.executable, program, contender]))

        runs = {name: functools.partial(seconds, name) for name in ("ours", "peer")}
        compiled = medians(runs, 1)
        loaded = medians(runs, min(ROUNDS, 7))
    for name, took in (("compiled and saved", compiled), ("loaded from the cache", loaded)):
        ratio = took["ours"] / took["peer"]
        yield Result(
            f"first launch, {name}",
            f"{took['ours'] * 1e3:,.0f} ms",
            f"numba by hand: {took['peer'] * 1e3:,.0f} ms",
            f"{ratio:.2f}",
            *(("1.1", ratio <= 1.1) if took is loaded else ()),
        )


def run():
    for space in (Serial(), Threads()):
        yield from against_numba(space)
    yield from balance()
    yield from first_launch()
