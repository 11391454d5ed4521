"""What recording arrays adds to loops of temporaries, beside memray, and the cost of its report."""

import contextlib
import itertools
import os
import statistics
import tempfile
import time

import memray
import numba
import numpy as np

import kprof
from benchmarks.harness import Result, medians, seconds_of

ROUNDS = 42


def in_numpy(a, b, times):
    for _ in range(times):
        a * b + a


@numba.njit
def in_numba(a, b, times):
    total = 0.0
    for _ in range(times):
        total += (a * b + a)[-1]
    return total


def slowdowns(loop, length, times, folder):
    """Return the plain loop's CPU seconds, and each tool's ratio to them. Starting is left out.

    A machine's speed drifts by more than the goal, so each round is compared with itself.
    """
    a, b, numbers = np.ones(length), np.ones(length), itertools.count()
    loop(a, b, times)

    def under(tool):
        def measure():
            path = os.path.join(folder, f"{loop.__name__}-{length}-{next(numbers)}")
            with tool(path):
                loop(a, b, times)  # starting a tool evicts the arrays from the caches
                start = time.process_time()
                loop(a, b, times)
                return time.process_time() - start

        return measure

    tools = {
        "plain": contextlib.nullcontext,
        "kprof": lambda path: kprof.record(path, memory=True),
        "memray": memray.Tracker,
    }
    orders = itertools.islice(itertools.cycle(itertools.permutations(tools)), ROUNDS)
    rounds = [{name: under(tools[name])() for name in order} for order in orders]
    ratios = {name: statistics.median(r[name] / r["plain"] for r in rounds) for name in tools}
    return statistics.median(r["plain"] for r in rounds), ratios


def report_seconds(count, keep):
    with kprof.record(memory=True) as recording:
        kept = []
        for _ in range(count):
            array = np.empty(1)
            if keep:
                kept.append(array)
    return lambda: seconds_of(recording.summary)


def run():
    cases = [
        ("1 MB temporaries in NumPy", in_numpy, 125_000, 300),
        ("1 MB temporaries in numba", in_numba, 125_000, 300),
        ("80-byte temporaries in NumPy", in_numpy, 10, 5_000),
        ("80-byte temporaries in numba", in_numba, 10, 20_000),
    ]
    for measure, loop, length, times in cases:
        with tempfile.TemporaryDirectory() as folder:
            plain, ratios = slowdowns(loop, length, times, folder)
        ours, peer = (ratios[name] - 1 for name in ("kprof", "memray"))
        has_goal = length > 10
        yield Result(
            f"a loop of {measure} ({plain / times * 1e9:,.0f} ns a pass)",
            f"{ours:+.1%}",
            f"memray: {peer:+.1%}",
            f"{ratios['kprof'] / ratios['memray']:.2f}",
            "under 5%, and under memray" if has_goal else "",
            ours < min(0.05, peer) if has_goal else None,
        )

    seconds = medians({keep: report_seconds(10**6, keep) for keep in (True, False)}, 3)
    yield Result(
        "the summary of a million arrays, all alive",
        f"{seconds[True]:.2f} s",
        f"each freed at once: {seconds[False]:.2f} s",
        f"{seconds[True] / seconds[False]:.2f}",
    )
