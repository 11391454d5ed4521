"""Runs of any length: what folding and `--totals-only` cost, and that their traces stay small.

KPROF_BENCH_SPANS sets the length of the two long runs. The default of a billion takes minutes.
KPROF_BENCH_ROUNDS sets the rounds in which the costs of a span are compared.
"""

import functools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import kprof
from benchmarks import compiled, spans
from benchmarks.harness import Result, fraction, in_turns, run_python
from kprof.core.backend import engine

LONG_RUN_SPANS = int(float(os.environ.get("KPROF_BENCH_SPANS", 1e9)))
LIMIT = 64 << 20
SPANS_TO_FILL = LIMIT // 32  # a span takes 32 bytes
FIRST_SPANS = 2_000_000
ROUNDS = int(os.environ.get("KPROF_BENCH_ROUNDS", 15))

# Three spans a step. It notes its memory after a tenth of the steps and at the end, and the CPU
# time of each burst of steps, in which a fold would show as a pause.
PROGRAM = """
import json, resource, sys, time
import numba, numpy as np, kprof

@numba.njit
def advance(steps, x):
    for _ in range(steps):
        with kprof.region("step"):
            with kprof.region("flux"):
                x[0] = x[0] * 0.5 + 1
            with kprof.region("update"):
                x[1] += x[0]

def run(bursts):
    longest_ns = 0
    for _ in range(bursts):
        start_ns = time.thread_time_ns()
        advance(burst_steps, x)
        longest_ns = max(longest_ns, time.thread_time_ns() - start_ns)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, longest_ns

tenth, burst_steps, x = int(sys.argv[1]), int(sys.argv[2]), np.zeros(2)
advance(0, x)
early_bytes, early_ns = run(tenth)
late_bytes, late_ns = run(9 * tenth)
with open(sys.argv[3], "w") as file:
    json.dump([early_bytes, late_bytes, max(early_ns, late_ns)], file)
"""
BURST_STEPS = 1000


def long_run(flags, size_goal):
    tenth = -(-LONG_RUN_SPANS // (30 * BURST_STEPS))  # in bursts
    steps = 10 * tenth * BURST_STEPS
    with tempfile.TemporaryDirectory() as folder:
        script, trace, notes = (Path(folder, name) for name in ("program.py", "trace", "notes"))
        script.write_text(PROGRAM)
        run_python("-m", "kprof", "run", *flags, "-o", trace, script, tenth, BURST_STEPS, notes)
        early_bytes, late_bytes, longest_ns = json.loads(notes.read_text())
        size = sum(path.stat().st_size for path in trace.glob("*.kpt"))
        seconds = statistics.median(run_python("-m", "kprof", "report", trace)[0] for _ in range(3))
        rows = kprof.load(trace).summary().to_dict()["rows"]
    calls = [row["calls"] for row in rows if row["kind"] == "region"]
    under = f"{3 * steps:,} spans under `{' '.join(flags)}`"
    yield Result(f"{under}: counted", f"{sum(calls):,}", "", "", "exact", calls == [steps] * 3)
    yield Result(
        "its file", f"{size / 1e6:.2f} MB", "", "", f"{size_goal / 1e6:.2f} MB", size <= size_goal
    )
    yield Result("its `kprof report`", f"{seconds:.2f} s", "", "", "1 s", seconds < 1)
    yield Result(
        "its peak memory",
        f"{late_bytes / 1e6:.1f} MB",
        f"after a tenth of the spans: {early_bytes / 1e6:.1f} MB",
        f"{late_bytes / early_bytes - 1:+.1%}",
        "+1%",
        late_bytes <= 1.01 * early_bytes,
    )
    yield Result(
        "its longest pause, in CPU time",
        f"{longest_ns / 1e6:.1f} ms",
        "",
        "",
        "5 ms",
        longest_ns < 5e6,
    )


def nanoseconds_each(loop, count):
    start = time.perf_counter_ns()
    loop()
    return (time.perf_counter_ns() - start) / count


def recorded_cost(loop, count, warm_up_spans, **options):
    """Return the time of one of `loop`'s `count` iterations, after some spans in the same trace."""
    warm_ups = -(-warm_up_spans // count)
    with kprof.record(auto=False, **options) as active:
        for _ in range(warm_ups):
            loop()
        ns = nanoseconds_each(loop, count)
    summary = active.summary().to_dict()
    assert [row["calls"] for row in summary["rows"]] == [(warm_ups + 1) * count]
    assert bool(summary["folded_spans"]) == bool(options)
    return ns


def at_most(measure, ours, peer_name, peer, goal):
    """Compare two lists of times within each round, since a core's speed drifts."""
    ratio = statistics.median(np.divide(ours, peer))
    peer_text = f"{peer_name}: {statistics.median(peer):.0f} ns"
    ours_text = f"{statistics.median(ours):.0f} ns"
    return Result(measure, ours_text, peer_text, f"{ratio:.2f}", str(goal), ratio <= goal)


def span_costs(what, bare, wrapped, annotated, count, wrapper_name):
    """Each loop has `count` iterations. `wrapped` has the empty wrapper around `bare`'s body."""
    for loop in (bare, wrapped, annotated):
        loop()
    turns = in_turns(
        {
            "bare": lambda: nanoseconds_each(bare, count),
            "wrapped": lambda: nanoseconds_each(wrapped, count),
            "clocks": lambda: nanoseconds_each(lambda: engine.read_clock(2 * count), count),
            "totals": lambda: recorded_cost(annotated, count, 200_000, totals_only=True),
            "unfolded": lambda: recorded_cost(annotated, count, SPANS_TO_FILL // 2),
            "folding": lambda: recorded_cost(annotated, count, 3 * SPANS_TO_FILL, max_size=LIMIT),
        },
        ROUNDS,
    )
    added = {name: np.subtract(times, turns["bare"]) for name, times in turns.items()}
    floor = (f"two clock readings and {wrapper_name}", added["wrapped"].clip(0) + turns["clocks"])
    yield at_most(f"{what}, under `--totals-only`", added["totals"], *floor, 1.5)
    yield at_most(f"{what}, while folding", added["folding"], "unfolded", added["unfolded"], 1.25)


def first_regions(bare, regions, x):
    objmode_count = FIRST_SPANS // 50
    objmode = functools.partial(compiled.with_objmode, objmode_count, x)
    objmode()
    turns = in_turns(
        {
            "bare": lambda: nanoseconds_each(bare, FIRST_SPANS),
            "recorded": lambda: recorded_cost(regions, FIRST_SPANS, 0),
            "objmode": lambda: nanoseconds_each(objmode, objmode_count),
        },
        ROUNDS,
    )
    ours, peer = (
        statistics.median(np.subtract(turns[name], turns["bare"]))
        for name in ("recorded", "objmode")
    )
    measure = "region in `@njit`, over a trace's first 2 million"
    return fraction(measure, ours, "two `objmode` clock readings", peer, 25)


def run():
    yield from long_run(["--max-size", "64M"], LIMIT)
    yield from long_run(["--totals-only"], 2 * 10**6)

    functions = (spans.work, functools.partial(spans.work), kprof.kernel(spans.work))
    loops = map(spans.calls_of, functions)
    yield from span_costs("decorated call", *loops, spans.CALLS, "`functools.partial`")

    x = np.zeros(2)
    bare = functools.partial(compiled.bare, FIRST_SPANS, x)
    regions = functools.partial(compiled.with_regions, FIRST_SPANS, x)
    idle = "a region that nothing records"
    yield from span_costs("region in `@njit`", bare, regions, regions, FIRST_SPANS, idle)
    yield first_regions(bare, regions, x)
