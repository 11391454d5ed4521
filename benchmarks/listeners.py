"""What the built-in listeners add to a span, and what the pytest plugin adds to a test run."""

import tempfile
import time
from pathlib import Path

import attrs

import kprof
from benchmarks.harness import Result, medians, run_python
from kprof import emit, listeners
from kprof.events import Event

SPANS = 10_000


class HandWrittenTimer:
    """A minimal timer of kernels by name: one process, no lock, no compilation, no device."""

    def __init__(self):
        self.open, self.totals = {}, {}

    def begin_parallel_for(self, event):
        self.open[event.event_id] = event

    def end_parallel_for(self, event):
        begin = self.open.pop(event.event_id)
        self.totals[begin.name] = self.totals.get(begin.name, 0) + event.time_ns - begin.time_ns


@attrs.frozen
class Tick(Event):
    pass


def ns_each(function, *args):
    start = time.perf_counter_ns()
    for _ in range(SPANS):
        function(*args)
    return (time.perf_counter_ns() - start) / SPANS


def listening(make):
    kernel = kprof.kernel("k")(lambda: None)

    def measure():
        with kprof.register(make()), kprof.region("solve"):
            return ns_each(kernel)

    return measure


def compared(measure, ours, peer_name, peer, unit="ns"):
    return Result(
        measure, f"{ours:,.0f} {unit}", f"{peer_name}: {peer:,.0f} {unit}", f"{ours / peer:.2f}"
    )


def run():
    append, by_hand = "list.append", "a timer written by hand"
    cases = {
        "Recorder": (listeners.Recorder, append),
        "Recorder, in_region & named": (
            lambda: listeners.Recorder(matcher=listeners.in_region("solve") & "k"),
            append,
        ),
        "KernelTimer": (listeners.KernelTimer, by_hand),
        "KernelTimer, every 100th": (
            lambda: listeners.every_nth(listeners.KernelTimer(), 100),
            by_hand,
        ),
    }
    makers = {append: lambda: [].append, by_hand: HandWrittenTimer}
    makers |= {name: make for name, (make, _) in cases.items()}
    ns = medians({name: listening(make) for name, make in makers.items()}, 7)
    for name, (_, peer) in cases.items():
        yield compared(f"a kernel, with {name}", ns[name], peer, ns[peer])

    tick = Tick()
    ns = medians({"emit": lambda: ns_each(emit, tick), "make": lambda: ns_each(Tick)}, 7)
    yield compared("kprof.emit, nobody listening", ns["emit"], "making the event", ns["make"])

    with tempfile.TemporaryDirectory() as folder:
        (test := Path(folder, "test_one.py")).write_text("def test_one(): pass")
        pytest = ("-m", "pytest", "-q", "--rootdir", folder, test)
        runs = {"with": pytest, "without": (*pytest, "-p", "no:kprof")}
        ms = medians(
            {k: lambda args=args: run_python(*args)[0] * 1e3 for k, args in runs.items()}, 7
        )
    yield compared("a pytest run of one test", ms["with"], "-p no:kprof", ms["without"], "ms")
