"""What one span adds to a Python program, and to its trace."""

import contextlib
import functools
import statistics
import time

import nvtx
from viztracer import VizTracer, log_sparse

import kprof
from benchmarks.harness import Result, fraction, in_turns, unhook_viztracer
from kprof.core.backend import engine

CALLS = 200_000
ROUNDS = 41


def work(x):
    return x


def forwarding(*args, **kwargs):
    return work(*args, **kwargs)


def calls_of(function):
    def loop():
        for number in range(CALLS):
            function(number)

    loop.__code__ = loop.__code__.replace()  # Python specialises each copy for its own callee
    return loop


def empty_blocks():
    for _ in range(CALLS):
        pass


def kprof_blocks():
    for _ in range(CALLS):
        with kprof.region("x"):
            pass


def nvtx_blocks():
    for _ in range(CALLS):
        with nvtx.annotate("x"):
            pass


@contextlib.contextmanager
def recording(calls=CALLS):
    with kprof.record(auto=False) as active:
        yield
    (row,) = active.summary().to_dict()["rows"]
    assert row["calls"] == calls


def listening():
    def ignore(event):
        pass

    return kprof.register(kprof.EventSet(begin_parallel_for=ignore, end_parallel_for=ignore))


def cost(loop, setting=contextlib.nullcontext):
    def measure():
        with setting():
            start = time.perf_counter_ns()
            loop()
            return (time.perf_counter_ns() - start) / CALLS

    return measure


def late_cost(loop):
    """Measure once the file is large, since a small file grows in small, costlier steps."""
    with recording(3 * CALLS):
        loop()
        loop()
        return cost(loop)()


def log_sparse_cost():
    # As `viztracer --log_sparse` does: a tracer exists, but only decorated calls reach it.
    tracer = VizTracer(tracer_entries=CALLS, log_sparse=True, verbose=0)
    ns = cost(calls_of(log_sparse(work)))()
    assert sum(event["ph"] == "X" for event in tracer.load()) == CALLS
    unhook_viztracer()
    return ns


def added_ns(turns):
    """Yield each contender's added cost. Subtract within a round, since core speed drifts."""
    for name, samples in turns.items():
        bare = turns["block" if "block" in name else "call"]
        pairs = zip(samples, bare, strict=True)
        yield name, statistics.median(one - other for one, other in pairs)


def run():
    decorated = calls_of(kprof.kernel(work))
    turns = in_turns(
        {
            "call": cost(calls_of(work)),
            "idle": cost(decorated),
            "recording": cost(decorated, recording),
            "late": lambda: late_cost(decorated),
            "listening": cost(decorated, listening),
            "forwarding": cost(calls_of(forwarding)),
            "C wrapper": cost(calls_of(functools.partial(work))),
            "clock": cost(lambda: engine.read_clock(2 * CALLS)),
            "log_sparse": log_sparse_cost,
            "block": cost(empty_blocks),
            "kprof block": cost(kprof_blocks, recording),
            "nvtx block": cost(nvtx_blocks),
        },
        ROUNDS,
    )
    added = dict(added_ns(turns))
    sparse = ("viztracer `@log_sparse`", added["log_sparse"])
    yield fraction("decorated call, recording", added["recording"], *sparse, 30)
    yield fraction("the same, once the trace has 13 MB", added["late"], *sparse, 30)
    floor = added["C wrapper"] + statistics.median(turns["clock"])
    yield Result(
        "decorated call, recording",
        f"{added['recording']:.0f} ns",
        f"two clock readings and `functools.partial`: {floor:.0f} ns",
        f"{added['recording'] / floor:.2f}",
        "2",
        added["recording"] <= 2 * floor,
    )
    wrapper = ("forwarding wrapper", added["forwarding"])
    yield fraction("decorated call, nothing listening", added["idle"], *wrapper, 4)
    annotate = ("`nvtx.annotate`, no tool", added["nvtx block"])
    yield fraction("`with kprof.region`, recording", added["kprof block"], *annotate, 2)
    yield fraction("decorated call, one listener", added["listening"], *sparse, 2)

    with kprof.record(auto=False) as active:
        decorated()
    size = sum(path.stat().st_size for path in active.path.iterdir()) / CALLS
    yield Result("trace size", f"{size:.1f} bytes a span", "", "", "48", size <= 48)
