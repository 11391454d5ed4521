"""Patterns on Serial and Threads, beside the same loops written by hand in numba."""

import time

import numba
import numpy as np
from numba import prange

import kprof
from benchmarks.harness import Result, medians, seconds_of
from kprof import Serial, Threads, View, parallel_for, parallel_reduce, parallel_scan

SIZES = {"large": 1 << 24, "in cache": 1 << 16}  # the second shows any loss of SIMD
ROUNDS = 31
LAUNCH_ROUNDS, LAUNCHES = 201, 100  # short, so that the median leaves out interruptions


def triad(i, a, b, c, s):
    a[i] = b[i] + s * c[i]


def stencil(i, j, new, old):
    new[i, j] = 0.25 * (old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1])


def triad_by_hand(a, b, c, s):
    for i in prange(len(a)):
        a[i] = b[i] + s * c[i]


def dot_by_hand(x, y):
    total = 0.0
    for i in prange(len(x)):
        total += x[i] * y[i]
    return total


def stencil_by_hand(new, old):
    for i in prange(1, old.shape[0] - 1):
        for j in range(1, old.shape[1] - 1):
            new[i, j] = 0.25 * (old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1])


def scan_by_hand(out, x):
    total = 0.0
    for i in range(len(x)):
        total += x[i]
        out[i] = total
    return total


def parallel_scan_by_hand(out, x):
    parts = numba.get_num_threads()
    totals = np.zeros(parts + 1)
    for part in prange(parts):
        mine = x[len(x) * part // parts : len(x) * (part + 1) // parts]
        total = 0.0
        for i in range(len(mine)):
            total += mine[i]
        totals[part + 1] = total
    for part in range(parts):
        totals[part + 1] += totals[part]
    for part in prange(parts):
        lo, hi = len(x) * part // parts, len(x) * (part + 1) // parts
        source, target, running = x[lo:hi], out[lo:hi], totals[part]
        for i in range(len(source)):
            running += source[i]
            target[i] = running
    return totals[parts]


def pairs(space, hand, n):
    """Return each pattern and its peer, as functions that give the result."""
    a, b, c = np.random.default_rng(0).random((3, n + 72))[:, :n]  # padded, against cache aliasing
    side = int(n**0.5)
    new, old = a.reshape(side, side), b.reshape(side, side)
    inside = (range(1, side - 1), range(1, side - 1))

    def prefix_sum():
        parallel_scan("scan", n, lambda i, x: x[i], b, out=a, inclusive=True, space=space)

    return a, {
        "triad": (
            lambda: parallel_for("triad", n, triad, a, b, c, 3.0, space=space),
            lambda: hand["triad"](a, b, c, 3.0),
        ),
        "dot": (
            lambda: parallel_reduce("dot", n, lambda i: b[i] * c[i], space=space),
            lambda: hand["dot"](b, c),
        ),
        "prefix sum": (prefix_sum, lambda: hand["scan"](a, b) and None),
        "2-D stencil": (
            lambda: parallel_for("stencil", inside, stencil, new, old, space=space),
            lambda: hand["stencil"](new, old),
        ),
    }


def result_of(call, output):
    output[:] = 0
    return output.copy() if (result := call()) is None else result


def repeated(call, times):
    def loop():
        for _ in range(times):
            call()

    return lambda: seconds_of(loop) / times


def throughput(space, hand):
    for size, n in SIZES.items():
        output, contests = pairs(space, hand, n)
        for name, calls in contests.items():
            np.testing.assert_allclose(*(result_of(call, output) for call in calls))
            ours, peer = (repeated(call, 1 if size == "large" else 10) for call in calls)
            took = medians({"ours": ours, "peer": peer}, ROUNDS)
            ratio = took["ours"] / took["peer"]
            goal = ("1.1", ratio <= 1.1) if size == "large" else ()
            yield Result(
                f"{type(space).__name__} {name}, {size}",
                f"{took['ours'] * 1e6:,.0f} us",
                f"numba by hand: {took['peer'] * 1e6:,.0f} us",
                f"{ratio:.2f}",
                *goal,
            )


def launch_cost(space, hand):
    """One index for each thread, so that the pool wakes up. Only kprof's launch is an event."""
    n = getattr(space, "n", 1)
    views = [View(name, n) for name in "abc"]
    a, b, c = (view.array for view in views)
    u, v, w = views
    triad_peer, dot_peer = hand["triad"], hand["dot"]
    contests = {
        "for, arrays": (
            lambda: parallel_for("empty", n, triad, a, b, c, 3.0, space=space),
            lambda: triad_peer(a, b, c, 3.0),
        ),
        "for, views": (
            lambda: parallel_for("empty", n, triad, u, v, w, 3.0, space=space),
            lambda: triad_peer(a, b, c, 3.0),
        ),
        "reduce, a lambda": (
            lambda: parallel_reduce("empty", n, lambda i: u[i] * v[i], space=space),
            lambda: dot_peer(a, b),
        ),
    }

    def cost(call):
        def measure():
            start = time.perf_counter_ns()
            for _ in range(LAUNCHES):
                call()
            return (time.perf_counter_ns() - start) / LAUNCHES

        call()
        return measure

    for name, (ours, peer) in contests.items():
        contenders = {"ours": cost(ours), "peer": cost(peer)}
        with kprof.record(auto=False) as recording:
            took = medians(contenders, LAUNCH_ROUNDS)
        (row,) = (row for row in recording.summary().to_dict()["rows"] if row["name"] == "empty")
        assert row["calls"] == LAUNCH_ROUNDS * LAUNCHES
        more = took["ours"] - took["peer"]
        yield Result(
            f"{type(space).__name__} empty launch, recording: {name}",
            f"{took['ours']:,.0f} ns",
            f"numba by hand: {took['peer']:,.0f} ns",
            f"{more:+,.0f} ns",
            "+2,000 ns",
            more <= 2000,
        )


def run():
    for space, parallel in ((Serial(), False), (Threads(), True)):
        loops = {"triad": triad_by_hand, "dot": dot_by_hand, "stencil": stencil_by_hand}
        loops["scan"] = parallel_scan_by_hand if parallel else scan_by_hand
        hand = {name: numba.njit(parallel=parallel)(loop) for name, loop in loops.items()}
        yield from throughput(space, hand)
        yield from launch_cost(space, hand)
