"""Begins and ends stay paired through misuse, threads, tasks, pauses and interrupts."""

import asyncio
import contextlib
import functools
import gc
import signal
import sys
import threading

import pytest

import kprof
from kprof import events as ev
from kprof.tracefile import layout
from support.helpers import MS, Result, kinds, next_line, only_file, recorded

work = kprof.kernel("work")(lambda: None)


def start_threads(count, function):
    """Start `count` threads that each call `function`, and return them."""
    threads = [threading.Thread(target=function) for _ in range(count)]
    for thread in threads:
        thread.start()
    return threads


def test_a_stray_pop_is_one_finding_with_its_location(received):
    with recorded() as result:
        kprof.push_region("r")
        kprof.pop_region()
        line = next_line()
        kprof.pop_region()
        for _ in range(5):
            work()
    (finding,) = result["findings"]
    assert (finding["code"], finding["data"]["file"]) == ("unbalanced", __file__)
    assert f"test_span_pairing.py:{line}" in finding["message"]
    assert result.calls == {"r": 1, "work": 5}
    assert kinds(received).count("PopRegion") == 1


def test_a_pop_cannot_end_a_with_block(clock):
    with recorded() as result, kprof.region("block"):
        kprof.pop_region()
        clock.advance(3)
    assert (result.row("block")["total_ns"], result.codes) == (3 * MS, ["unbalanced"])


def test_leaving_a_region_closes_what_is_open_inside_it(received):
    with recorded() as result:
        with kprof.region("outer"):
            line = next_line()
            kprof.push_region("forgotten")
        work()
    assert kinds(received)[:4] == ["PushRegion", "PushRegion", "PopRegion", "PopRegion"]
    assert result.shape == {"outer": {"forgotten": {}}, "work": {}}
    (finding,) = result["findings"]
    assert (finding["code"], finding["name"]) == ("unbalanced", "forgotten")
    assert finding["data"]["line"] == line


def test_a_finished_tasks_forgotten_push_ends_with_the_task(clock):
    async def forgets():
        kprof.push_region("forgotten")
        clock.advance(2)

    with recorded() as result:
        asyncio.run(forgets())
        gc.collect()
        clock.advance(100)
    row = result.row("forgotten")
    assert (row["unfinished"], row["total_ns"], result.codes) == (1, 2 * MS, ["unbalanced"])
    assert kinds(result.trace.events()) == ["PushRegion"]


def test_each_asyncio_task_has_its_own_nesting(clock):
    async def task(name, wake):
        with kprof.region(name):
            await wake.wait()
            with kprof.kernel(f"{name} kernel"):
                pass

    async def main():
        wakes = {name: asyncio.Event() for name in ("30", "10", "20")}
        tasks = {name: asyncio.create_task(task(name, wakes[name])) for name in wakes}
        await asyncio.sleep(0)
        for name in sorted(tasks):
            clock.advance(10)
            wakes[name].set()
            await tasks[name]

    with recorded() as result:
        asyncio.run(main())
    assert result.shape == {name: {f"{name} kernel": {}} for name in ("10", "20", "30")}
    assert [result.row(name)["total_ns"] // MS for name in ("10", "20", "30")] == [10, 20, 30]
    assert (result.codes, result["untracked_ns"], result.row("10")["threads"]) == ([], 0, 1)


def test_eight_threads_lose_nothing_and_share_no_id():
    barrier = threading.Barrier(8)

    def run():
        barrier.wait()
        for _ in range(10_000):
            work()

    with recorded() as result:
        for thread in start_threads(8, run):
            thread.join()
    row = result.row("work")
    assert (row["calls"], row["threads"], sum(row["per_thread_ns"])) == (80_000, 8, row["total_ns"])
    events = list(result.trace.events())
    assert len({e.event_id for e in events if isinstance(e, ev.BeginEvent)}) == 80_000
    assert [e.time_ns for e in events] == sorted(e.time_ns for e in events)


def test_recordings_start_and_stop_while_eight_threads_emit(request):
    # Frequent switches give more interleavings, and keep this thread from waiting long for the GIL.
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(2e-4)
    stop = threading.Event()
    progress = threading.Semaphore(0)  # released after every 100 spans

    def run():
        while not stop.is_set():
            for _ in range(100):
                with kprof.region("r"):
                    work()
            progress.release()

    threads = start_threads(8, run)
    recordings = []
    try:
        for _ in range(3):
            with kprof.record(auto=False) as recording:
                # A new count: the threads may add to the old one faster than this can drain it.
                progress = threading.Semaphore(0)
                for _ in range(20):
                    progress.acquire()
            recordings.append(recording)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    for result in map(Result, recordings):
        assert result["complete"]
        assert result.calls["work"] >= 1000
        assert set(result.codes) <= {"unfinished"}


def test_3000_short_threads_make_a_small_trace():
    with recorded("t") as result:
        for _ in range(300):
            for thread in start_threads(10, work):
                thread.join()
    assert (result.row("work")["calls"], result.row("work")["threads"]) == (3000, 3000)
    assert only_file("t").stat().st_size < 1_000_000


@pytest.mark.parametrize("style", ["with", "push"])
def test_starting_pausing_and_stopping_inside_a_region_is_not_reported_as_misuse(style, clock):
    def enter(name):
        if style == "with":
            region = kprof.region(name)
            region.__enter__()
            return lambda: region.__exit__(None, None, None)
        kprof.push_region(name)
        return kprof.pop_region

    leave_early = enter("before the start")
    with recorded() as result:
        work()
        leave_early()
        leave = enter("across a pause")
        kprof.pause()
        clock.advance(2)
        leave()
        leave = enter("across a resume")
        kprof.resume()
        work()
        leave()
        leave_late = enter("across the stop")
        clock.advance(3)
    with recorded() as second:
        leave_late()
    assert result.calls == {"work": 2, "across a pause": 1, "across the stop": 0}
    assert [result.row(f"across {x}")["total_ns"] for x in ("a pause", "the stop")] == [
        2 * MS,
        3 * MS,
    ]
    assert (result.codes, result["complete"]) == (["unfinished"], True)
    assert (second["rows"], second.codes) == ([], [])


def test_a_with_block_in_a_suspended_generator_does_not_disturb_later_spans():
    def generator():
        with kprof.region("inside"):
            yield

    with recorded() as result:
        running = generator()
        with kprof.region("first"):
            next(running)
        with kprof.region("second"):
            running.close()
            work()
    assert result.shape == {"first": {"inside": {}}, "second": {"work": {}}}


def test_a_finalizer_may_emit_at_any_moment():
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            work()

    thresholds = gc.get_threshold()
    with recorded() as result:
        gc.set_threshold(1, 1, 10**6)
        for _ in range(2000):
            Garbage()
            with kprof.region("r"):
                pass
        gc.set_threshold(*thresholds)
        gc.collect()
    assert (result.calls, result.codes) == ({"work": 2000, "r": 2000}, [])


def test_past_the_depth_limit_spans_are_counted_as_dropped_and_pairing_recovers():
    extra = 10
    region = kprof.region("deep")
    with recorded() as result:
        with contextlib.ExitStack() as stack:
            for _ in range(layout.MAX_DEPTH + extra):
                stack.enter_context(region)
            kprof.push_region("deeper")
            kprof.pop_region()
        work()
    assert result.calls == {"deep": layout.MAX_DEPTH, "work": 1}
    assert result.shape == {"deep": {}, "work": {}}
    assert (result["dropped_events"], result.codes) == (2 * (extra + 1), ["dropped"])


@pytest.mark.parametrize("listening", [False, True])
@pytest.mark.parametrize("recursion_limit", [400, 401])
def test_runaway_recursion_is_still_a_recursion_error(listening, recursion_limit):
    @kprof.region
    def forever():
        forever()

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(recursion_limit)
    try:
        with recorded() as result, kprof.register(id) if listening else contextlib.nullcontext():
            with pytest.raises(RecursionError):
                forever()
            work()
    finally:
        sys.setrecursionlimit(limit)
    assert result.shape == {"forever": {}, "work": {}}


def test_interrupts_at_any_moment_leave_the_trace_well_paired(request):
    class Interrupt(Exception):
        pass

    def interrupt(*_):
        raise Interrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    # An interrupt inside another test's finalizer, or hypothesis's gc callback, would be swallowed.
    gc.disable()
    request.addfinalizer(gc.enable)
    with recorded() as result:
        for attempt in range(300):
            with kprof.region("attempt"), pytest.raises(Interrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + attempt * 1e-7)
                for _ in range(10**6):
                    work()
    signal.signal(signal.SIGALRM, previous)
    assert (result.calls["attempt"], list(result.shape)) == (300, ["attempt"])
    assert "unfinished" not in result.codes
