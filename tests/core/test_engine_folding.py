"""The engine's fold, under what strains it: many threads, rare records, and too little room.

tests/analysis/folding/ compares folded and whole summaries of random programs.
"""

import asyncio
import contextlib
import random
import threading

import pytest

import kprof
from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.events import AllocDescriptor
from kprof.tracefile import fold_layout
from kprof.tracefile import layout as fmt
from support.folding import assert_same_summary, released_spans
from support.helpers import Result, c_engine_only, only_file


@contextlib.contextmanager
def recorded_both_ways(**options):
    """Record a block whole, and with `options`. Then check that the summaries are equal."""
    with kprof.record("whole", auto=False), kprof.record("folded", auto=False, **options):
        yield
    whole, folded = (kprof.load(name).summary(jobs=1).to_dict() for name in ("whole", "folded"))
    assert folded["complete"] and released_spans("folded")
    # The recordings differ in their start dates and their resource usage.
    assert_same_summary(folded | {"meta": None}, whole | {"meta": None})


def emit_spans(clock, count, name="step"):
    region = kprof.region(name)
    for number in range(count):
        with region:
            clock.advance(ns=100 + number % 7)


def emit(kind, label, **fields):
    tagged = tuple((getattr(fmt, f"FIELD_{name.upper()}"), value) for name, value in fields.items())
    engine.emit(kind, label, tagged, engine.live_epoch(), lambda *_: None)


@c_engine_only  # the other engine has one stream for all threads
@pytest.mark.parametrize("options", [{"max_size": "4M"}, {"totals_only": True}], ids=str)
def test_hundreds_of_idle_threads_leave_room_for_a_busy_one(clock, options):
    has_worked, may_finish = threading.Semaphore(0), threading.Event()

    def work_and_wait():
        with kprof.region("thread"):
            emit_spans(clock, 400)
            has_worked.release()
            may_finish.wait()

    threads = [threading.Thread(target=work_and_wait, daemon=True) for _ in range(300)]
    with recorded_both_ways(**options):
        for thread in threads:
            thread.start()
            has_worked.acquire()
        emit_spans(clock, 150_000)
        may_finish.set()
        for thread in threads:
            thread.join()
    assert Result("folded").calls == {"step": 270_000, "thread": 300}
    assert only_file("folded").stat().st_size <= 4 << 20


def test_threads_beyond_the_limit_share_their_totals(clock):
    count = fold_layout.MAX_FOLDED_THREADS + 20
    with kprof.record("t", auto=False, totals_only=True, max_size="512K"):
        for _ in range(count):
            thread = threading.Thread(target=emit_spans, args=(clock, 1))
            thread.start()
            thread.join()
        emit_spans(clock, 5000, "filler")  # so that the fold gets past all the threads
    row = Result("t").row("step")
    assert (row["calls"], row["total_ns"]) == (count, 100 * count)
    assert sorted(row["per_thread_ns"]) == [100] * fold_layout.MAX_FOLDED_THREADS + [2000]


@pytest.mark.parametrize("totals_only", [False, True])
def test_the_rarer_kinds_of_record_are_folded_exactly(clock, totals_only):
    pick = random.Random(3)
    loop, kernel = engine.Span(fmt.LOOP, "loop", 0, "", 0), engine.Span(fmt.FOR, "gpu", 0, "", 0)
    stacks = [engine.Span(fmt.FRAME, f"{n} own f{n}", n - 1, "a.py", n) for n in (1, 2, 3)]

    def parallel_loop():
        start_ns, busy = clock.ns, [pick.randrange(1, 900) for _ in range(3)]
        clock.advance(ns=1000)
        emit(fmt.LOOP_END, loop, started=start_ns, idle=4 * max(busy) - sum(busy))
        for thread, busy_ns in enumerate(busy, 1):
            emit(fmt.LOOP_WORKER, loop, thread=thread, busy=busy_ns, preempted=busy_ns // 3)

    def launch():
        with detailed_events.launching(kernel, (pick.randrange(1, 4),), (32,)):
            clock.advance(ns=50)
        emit(fmt.DEVICE_TIME, kernel, started=clock.ns, busy=pick.randrange(999), launch=1)

    def allocate():
        space, size = pick.choice(["Host", "Cuda"]), pick.randrange(9999)
        block = AllocDescriptor(space, pick.choice("xy"), pick.randrange(20), size)
        token = detailed_events.emit_allocation(block)
        if pick.random() < 0.3:
            emit(fmt.RENAME, engine.Span(fmt.MEMORY, "named", 0, space), address=block.ptr)
        if pick.random() < 0.5:
            clock.advance(ns=10)
            detailed_events.emit_deallocation(block, token)

    def declared():
        with kprof.kernel("declared", bytes=pick.randrange(2**62), flops=5):
            clock.advance(ns=70)

    def hook_sample():
        emit(fmt.SAMPLE, pick.choice(stacks))

    actions = [parallel_loop, launch, allocate, declared, hook_sample, kprof.pop_region]
    with recorded_both_ways(max_size="256K", totals_only=totals_only):
        for stack in stacks:
            emit(fmt.CALLER, stack)
        for _ in range(900):
            with kprof.region(pick.choice("ab")):
                for action in pick.sample(actions, 3):
                    clock.advance(ns=pick.randrange(1, 600_000))
                    action()


@c_engine_only  # the other engine would take seconds to fill the file
def test_long_names_and_deep_stacks_fit_in_a_file_that_has_long_been_folding(clock):
    with recorded_both_ways(max_size="2M"), contextlib.ExitStack() as open_regions:
        for letter in "xyz":
            emit_spans(clock, 70_000)
            for _ in range(150):
                open_regions.enter_context(kprof.region(letter))
            emit_spans(clock, 1, letter * fmt.MAX_NAME_BYTES)


@c_engine_only  # the other engine's checkpoints are all small
def test_the_totals_are_right_at_any_stage_of_a_large_checkpoint(clock):
    regions = [kprof.region(f"name {number}") for number in range(500)]
    with kprof.record("t", auto=False, totals_only=True):
        for rounds in range(1, 61):
            for region in regions:
                with region:
                    clock.advance(ns=rounds * 1000)
            if rounds % 6 == 0:
                sums = {(row["calls"], row["total_ns"]) for row in Result("t")["rows"]}
                assert sums == {(rounds, 500 * rounds * (rounds + 1))}
    assert released_spans("t")


def test_events_are_dropped_and_counted_once_the_totals_fill_the_file(clock, capfd):
    with kprof.record("t", auto=False, max_size=fmt.MIN_FOLDED_SIZE):
        emit_spans(clock, 3000)
        for number in range(1000):
            emit_spans(clock, 1, f"name {number}")
    result = Result("t")
    kept = sum(2 * row["calls"] + row["unfinished"] for row in result["rows"])
    assert (result.calls["step"], result["complete"]) == (3000, False)
    assert kept + result["dropped_events"] == 2 * 4000
    assert only_file("t").stat().st_size <= fmt.MIN_FOLDED_SIZE
    assert "the size limit was reached" in capfd.readouterr().err


@c_engine_only
def test_tasks_and_blocks_that_have_ended_take_no_room(clock):
    @kprof.region("task")
    async def task(address):
        block = AllocDescriptor("Host", "x", address, 8)
        detailed_events.emit_deallocation(block, detailed_events.emit_allocation(block))

    async def main():
        await asyncio.gather(*map(task, range(10_000)))

    with kprof.record("t", auto=False, max_size="256K"):
        asyncio.run(main())
    result = Result("t")
    assert (result["complete"], result.calls) == (True, {"task": 10_000})
    assert (result["memory"][0]["peak_bytes"], result["memory"][0]["allocations"]) == (8, 10_000)
