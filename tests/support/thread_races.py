"""Threads that do one thing as fast as they can, on the state that they share in the engine.

python thread_races.py ROUNDS [CHECK ...]

engine_stress.py mixes many slow actions. Here each check aims at one kind of shared state, and
fails if a count is wrong. The races that they look for need free-threaded Python, but the results
must be the same with a GIL.
"""

import asyncio
import collections
import faulthandler
import functools
import gc
import os
import sys
import threading
import time
import traceback

import numpy as np

import kprof
from kprof import events as ev
from kprof.core.backend import engine
from kprof.tracefile import layout as fmt

THREADS = 4
TIMEOUT = 300  # seconds, after which the process is taken to be deadlocked
CHECKS = {}


def check(function):
    """Add a function to CHECKS. It takes the number of rounds, which sets how long it runs."""
    CHECKS[function.__name__] = function
    return function


def in_threads(work, meanwhile=None, end_together=False):
    """Call `work(index)` on each of THREADS threads at once. Repeat `meanwhile` until they end.

    A thread takes libkprof's lock as it starts and as it ends. So if the threads happen to run one
    after another, ThreadSanitizer finds no race between them. `end_together` prevents that.
    """
    barrier = threading.Barrier(THREADS)

    def run(index):
        barrier.wait()
        work(index)
        if end_together:
            barrier.wait()

    threads = [threading.Thread(target=run, args=[index]) for index in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        while meanwhile and thread.is_alive():
            meanwhile()
        thread.join()


def calls_in(recording):
    """Return the calls of each row of a recording, in which every span must have been paired."""
    summary = recording.summary().to_dict()
    assert not {"unbalanced", "unfinished"} & {each["code"] for each in summary["findings"]}
    return {row["name"]: row["calls"] for row in summary["rows"]}


class PairChecker:
    """A listener that counts regions, and notes any that it does not get in order."""

    def __init__(self):
        self.open_names = collections.defaultdict(list)  # by track
        self.begun = []
        self.faults = []

    def __call__(self, event):
        open_names = self.open_names[event.track_id]
        if type(event) is ev.PushRegionEvent:
            if event.name in open_names:
                self.faults.append(f"{event.name} began twice")
            open_names.append(event.name)
            self.begun.append(event.name)
        elif type(event) is ev.PopRegionEvent:
            if open_names:
                open_names.pop()
            else:
                self.faults.append("an end came without its begin")


@check
def new_and_shared_spans(rounds):
    """Each `with` block gets a span and a token, and a shared span finds its label when used."""
    names = [f"thread {index}" for index in range(THREADS)]
    shared = [kprof.region("shared")(lambda: None) for _ in range(500)]

    def work(index):
        for function in shared * rounds:
            with kprof.region(names[index]), kprof.region("inner"):
                function()
        # These are all alive at once, so none can be an earlier span that is used again.
        assert len({kprof.region(names[index]) for _ in range(100)}) == 100

    with kprof.record(auto=False) as recording:
        in_threads(work, end_together=True)
    each = len(shared) * rounds
    expected = dict.fromkeys(names, each) | dict.fromkeys(["inner", "shared"], each * THREADS)
    assert calls_in(recording) == expected


@check
def call_sites(rounds):
    """There are more names than the cache of call sites holds, so its entries keep changing."""
    names = [f"name {number}" for number in range(1000)]

    def work(index):
        for name in names * rounds:
            for _ in range(2):  # the second finds the entry, unless it has just been replaced
                kprof.push_region(name)
                kprof.pop_region()

    with kprof.record(auto=False) as recording:
        in_threads(work, end_together=True)
    assert calls_in(recording) == dict.fromkeys(names, 2 * rounds * THREADS)


@check
def allocation_sites(rounds):
    """Each line allocates a size of its own, and there are more lines than the cache holds."""
    if engine.NAME != "c":
        return
    line_count = 1500
    source = "".join(f"empty({line}, 'u1')\n" for line in range(1, line_count + 1))
    allocate = compile(source, "sites.py", "exec")
    allocations = []

    def work(index):
        for _ in range(rounds // 4 + 1):
            exec(allocate, {"empty": np.empty})

    def start_another_recording():  # this replaces the rules by which sites are named
        assert gc.isenabled()
        with kprof.record(memory=True, auto=False):
            pass

    with kprof.record(memory=True, auto=False) as recording:
        in_threads(work, start_another_recording)
    for event in recording.trace().events():
        if type(event) is ev.AllocateDataEvent:
            allocations.append(event.alloc)
    assert len(allocations) == line_count * (rounds // 4 + 1) * THREADS
    assert [each for each in allocations if each.name != f"sites.py:{each.size}"] == []


@check
def allocations_in_tasks(rounds):
    """Each thread runs an event loop, and an allocator has to find the running task."""
    if engine.NAME != "c":
        return

    async def task():
        with kprof.region("task"):
            await asyncio.sleep(0)
            np.empty(100, np.uint8)

    async def main():
        for _ in range(rounds):
            await asyncio.gather(*(task() for _ in range(20)))

    with kprof.record(memory=True, auto=False) as recording:
        in_threads(lambda index: asyncio.run(main()))
    (row,) = recording.summary().to_dict()["rows"]
    assert (row["calls"], row["allocated_bytes"]) == (
        20 * rounds * THREADS,
        2000 * rounds * THREADS,
    )


@check
def listeners_that_come_and_go(rounds):
    """The table of listeners is replaced while other threads deliver events through it."""
    brief_listeners = []

    def work(index):
        for _ in range(300 * rounds):
            with kprof.region("outer"), kprof.region("inner"):
                pass

    def listen_briefly():
        with kprof.register(PairChecker()) as brief:
            brief_listeners.append(brief)

    with kprof.register(PairChecker()) as steady:
        in_threads(work, listen_briefly)
    assert [fault for each in [steady, *brief_listeners] for fault in each.faults] == []
    assert len(steady.begun) == 600 * rounds * THREADS


@check
def queued_events(rounds):
    """Native code queues its events, so Python's must wait behind them, and one thread drains."""

    def work(index):
        for number in range(300 * rounds):
            with kprof.region(f"outer {index}"), kprof.region("inner"):
                if number % 10 == 0:
                    engine.emit_native_spans(1)

    with kprof.register(PairChecker(), ev.PushRegionEvent, ev.PopRegionEvent) as listener:
        in_threads(work)
    assert listener.faults == []
    assert not any(listener.open_names.values())
    assert listener.begun.count("inner") == 300 * rounds * THREADS


@check
def a_slow_listener(rounds):
    """Threads that queue events faster than a listener takes them must wait, and lose none."""
    if engine.NAME != "c":
        return
    count = 4000 * rounds  # from 15 rounds on, the queue cannot hold all the events

    class SlowChecker(PairChecker):
        def __call__(self, event):
            super().__call__(event)
            if engine.is_delivering_queued() and len(self.begun) % 200 == 0:
                time.sleep(0.001)

    def work(index):
        for number in range(count):
            with kprof.region("outer"), kprof.region("inner"):
                if number % 100 == 0:
                    engine.emit_native_spans(1)

    with kprof.register(SlowChecker(), ev.PushRegionEvent, ev.PopRegionEvent) as listener:
        in_threads(work)
    assert collections.Counter(listener.faults) == {}
    assert len(listener.begun) == (2 * count + count // 100) * THREADS


@check
def hooks_that_come_and_go(rounds):
    """Hooks are removed, and their spans freed, while other threads call through them."""
    ufunc, spans = np.frompyfunc(abs, 1, 1), {}

    def new_span(subject, *_):
        return spans.setdefault(id(subject), engine.Span(fmt.FOR, "hooked", 0, "", 0))

    class Hooked(functools.partial):
        __call__ = engine.hook(functools.partial.__call__, spans, new_span)

    hooked = Hooked(abs)

    def work(index):
        for _ in range(1000 * rounds):
            assert hooked(-1) == ufunc(-1) == 1

    def change_hooks():
        engine.intercept(ufunc, engine.Span(fmt.FOR, "intercepted", 0, "", 0))
        spans.clear()
        engine.end_intercepts()

    with kprof.record(auto=False) as recording:
        in_threads(work, change_hooks)
    assert calls_in(recording)["hooked"] == 1000 * rounds * THREADS


@check
def the_sampler_starts_on_each_thread(rounds):
    """Whichever thread comes first sets the sampler up, under the engine's lock for that."""
    if not hasattr(engine, "start_sampler") or engine.NAME != "c":
        return

    def work(index):
        assert engine.start_sampler(0, 250) is None

    with kprof.record(auto=False):
        in_threads(work, end_together=True)
        engine.stop_sampler(0)


@check
def recordings_on_each_thread(rounds):
    """Threads start and stop recordings at once, and so install and remove the same hooks."""
    finders = sys.meta_path.copy()

    def work(index):
        for _ in range(rounds // 2 + 1):
            with (
                kprof.record(memory=engine.NAME == "c", lines=True) as recording,
                kprof.region(f"thread {index}"),
            ):
                pass
            assert recording.summary().to_dict()["dropped_events"] == 0

    in_threads(work)
    assert sys.meta_path == finders
    assert not hasattr(sys.modules["_signal"].signal, "__wrapped__")


def exit_on_error(failure):
    """Exit at once after an exception in any thread or finalizer."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(TIMEOUT, exit=True)
    threading.excepthook = sys.unraisablehook = exit_on_error
    sys.setswitchinterval(1e-5)
    for name in sys.argv[2:] or CHECKS:
        CHECKS[name](int(sys.argv[1]))
