"""The concurrent tasks of every common scheduler have tracks of their own."""

import asyncio
import contextvars
import functools
import gc
import sys
import time
import traceback
import warnings
import weakref

import anyio
import gevent
import greenlet
import numpy as np
import pytest
import trio

import kprof
from kprof.events import PushRegionEvent
from support.helpers import MS, c_engine_only, recorded
from support.raw_samples import needs_sampler, read_samples
from support.span_programs import Spans, assert_spans_match_report

needs_curio = pytest.mark.skipif(sys.version_info >= (3, 12), reason="curio 1.6 does not import")

# Each scheduler runs some generators concurrently, and switches tasks at every `yield`.


def blocking(generator, sleep):
    for _ in generator:
        sleep(0)


async def awaiting(generator, sleep):
    for _ in generator:
        await sleep(0)


def on_greenlet(generators):
    scheduler = greenlet.getcurrent()
    jobs = (functools.partial(blocking, each, scheduler.switch) for each in generators)
    tasks = [greenlet.greenlet(job) for job in jobs]
    while tasks := [task for task in tasks if not task.dead]:
        for task in tasks:
            task.switch()


def on_gevent(generators):
    tasks = [gevent.spawn(blocking, each, gevent.sleep) for each in generators]
    gevent.joinall(tasks, raise_error=True)
    gevent.sleep(0)  # until its hub runs again, that refers to the last task


def on_eventlet(generators):
    with warnings.catch_warnings(action="ignore"):  # it announces that it is deprecated
        import eventlet

    for task in [eventlet.spawn(blocking, each, eventlet.sleep) for each in generators]:
        task.wait()


def on_asyncio(generators):
    async def main():
        await asyncio.gather(*(awaiting(each, asyncio.sleep) for each in generators))

    asyncio.run(main())


def on_trio(generators):
    async def main():
        async with trio.open_nursery() as nursery:
            for each in generators:
                nursery.start_soon(awaiting, each, trio.sleep)

    trio.run(main)


def on_anyio(generators, backend):
    async def main():
        async with anyio.create_task_group() as group:
            for each in generators:
                group.start_soon(awaiting, each, anyio.sleep)

    anyio.run(main, backend=backend)


def on_curio(generators):
    import curio

    async def main():
        for task in [await curio.spawn(awaiting, each, curio.sleep) for each in generators]:
            await task.join()

    curio.run(main)


def inside(outer, inner):
    """Return a scheduler that runs `inner` inside one task of `outer`, as in a notebook."""

    def run(generators):
        def cell():
            with kprof.region("cell"):
                yield inner(generators)

        outer([cell()])

    return run


SCHEDULERS = {
    "greenlet": on_greenlet,
    "gevent": on_gevent,
    "eventlet": on_eventlet,
    "asyncio": on_asyncio,
    "trio": on_trio,
    "curio": on_curio,
    "anyio on asyncio": functools.partial(on_anyio, backend="asyncio"),
    "anyio on trio": functools.partial(on_anyio, backend="trio"),
    "gevent in asyncio": inside(on_asyncio, on_gevent),
    "trio in asyncio": inside(on_asyncio, on_trio),
    "curio in asyncio": inside(on_asyncio, on_curio),
    "asyncio in greenlet": inside(on_greenlet, on_asyncio),
}


def with_schedulers(*names):
    cases = [
        pytest.param(SCHEDULERS[name], id=name, marks=[needs_curio] if "curio" in name else [])
        for name in names
    ]
    return pytest.mark.parametrize("run", cases)


def overlapping(clock):
    """Return two tasks. `short` begins first, and ends while `long` is open."""
    steps = []

    def wait_for(step):
        while step not in steps:
            yield

    def short():
        with kprof.region("short"):
            steps.append("short began")
            yield from wait_for("long began")
            with kprof.kernel("first"):
                clock.advance(100)
        steps.append("short ended")

    def long():
        yield from wait_for("short began")
        with kprof.region("long"):
            steps.append("long began")
            yield from wait_for("short ended")
            with kprof.kernel("second"):
                clock.advance(200)

    return [short(), long()]


@with_schedulers(*SCHEDULERS)
def test_tasks_that_overlap_keep_their_own_spans(clock, run):
    with recorded() as result, kprof.register(Spans()) as spans, kprof.region("main"):
        run(overlapping(clock))
        kprof.fence("after")
    shape = result.shape
    assert shape.pop("cell", {}) == {}
    assert shape == {"main": {"after": {}}, "short": {"first": {}}, "long": {"second": {}}}
    assert [result.row(name)["total_ns"] for name in ("short", "long")] == [100 * MS, 300 * MS]
    assert result.codes == []
    assert_spans_match_report(spans, result.trace)

    track_ids = {span.name: span.track_id for span in spans}
    assert len({track_ids[name] for name in ("main", "short", "long")}) == 3
    timeline = result.trace.spans()
    tracks = dict(zip(timeline["name"], timeline["track"], strict=True))
    assert tracks["first"] == tracks["short"] == f"task {track_ids['short']}"
    assert tracks["after"] == tracks["main"] == f"thread {track_ids['main']}"


@with_schedulers("greenlet", "gevent", "asyncio", "trio", "curio")
def test_a_finished_task_is_freed_and_its_forgotten_region_ends_with_it(clock, run):
    def forgetful():
        kprof.push_region("forgotten")
        yield clock.advance(3)

    with recorded() as result:
        run([forgetful()])
        gc.collect()
        clock.advance(50)
    assert result.row("forgotten")["total_ns"] == 3 * MS


def test_a_greenlet_that_is_dropped_in_mid_span_is_freed_at_once(clock):
    @kprof.region("dropped")
    def work():
        greenlet.getcurrent().parent.switch()

    with recorded() as result, kprof.region("main"):
        task = greenlet.greenlet(work)
        task.switch()
        clock.advance(2)
        reference = weakref.ref(task)
        del task
        assert reference() is None
        clock.advance(5)
    assert (result.row("dropped")["total_ns"], result.codes) == (2 * MS, [])


def test_a_greenlet_that_runs_part_of_a_task_stays_on_its_track():
    async def query():
        with kprof.region("query"):
            helper = greenlet.greenlet(lambda: kprof.fence("driver"))
            helper.gr_context = greenlet.getcurrent().gr_context  # as SQLAlchemy's does
            helper.switch()

    with recorded() as result:
        asyncio.run(query())
    assert result.shape == {"query": {"driver": {}}}


def test_a_greenlet_keeps_its_track_in_another_context(received):
    def work():
        with kprof.region("outer"):
            contextvars.Context().run(kprof.region("inner")(lambda: None))

    greenlet.greenlet(work).switch()
    assert len({event.track_id for event in received if type(event) is PushRegionEvent}) == 1


@needs_curio
def test_curio_may_be_imported_after_a_listener_or_be_running_before_a_recording(python, script):
    program = """
        import sys

        import kprof

        class Tool:
            def on_span(self, span):
                print(*span.path)

        async def task(name):
            with kprof.region(name):
                await curio.sleep(0)

        async def main():
            if sys.argv[1] == "late":
                kprof.register(Tool())
            with kprof.region("main"):
                for each in [await curio.spawn(task, name) for name in "ab"]:
                    await each.join()

        if sys.argv[1] == "early":
            kprof.register(Tool())
        kprof.push_region("thread")
        import curio
        curio.run(main)
    """
    for when in ("early", "late"):
        done = python(script(program), when)
        assert (done.stdout.splitlines(), done.stderr) == (["a", "b", "main"], "")


@needs_curio
def test_a_curio_tasks_traceback_has_no_frame_of_kprofs():
    import curio

    async def fail():
        raise KeyError

    with recorded(), pytest.raises(KeyError) as raised:
        curio.run(fail)
    names = [frame.name for frame in traceback.extract_tb(raised.tb)]
    assert "send" in names
    assert "send_on_own_track" not in names


@c_engine_only
@with_schedulers("greenlet", "trio", "curio")
def test_an_array_that_is_made_just_after_a_switch_is_its_tasks(run):
    def task(size):
        with kprof.region(f"task {size}"):
            yield
            yield np.empty(size, np.uint8)

    with recorded(memory=True) as result:
        run([task(100), task(2000)])
    assert [result.row(f"task {size}")["allocated_bytes"] for size in (100, 2000)] == [100, 2000]


@needs_sampler
@with_schedulers("greenlet", "asyncio", "trio", "curio")
def test_a_sample_just_after_a_switch_has_its_tasks_spans(run):
    def first(seconds):
        spin(seconds)

    def second(seconds):
        spin(seconds)
        time.sleep(seconds)

    def spin(seconds):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass

    def task(work, seconds):
        with kprof.region(work.__name__):
            yield
            yield work(seconds)

    for seconds in (0.03, 0.1, 0.3, 1, 3):
        with kprof.record(auto=False, lines=True) as recording, kprof.region("main"):
            run([task(first, seconds), task(second, seconds)])
        found = {
            (name, sample.is_waiting, sample.spans)
            for sample in read_samples(str(recording.path)).samples
            for name in {"first", "second"} & set(sample.functions)
        }
        assert all(spans == (name,) for name, _, spans in found), found
        if {("first", False), ("second", False), ("second", True)} <= {one[:2] for one in found}:
            return
    raise AssertionError(f"too few samples: {found}")
