"""Prefetching, waiting, failing and closing. The tests synchronize explicitly, and never sleep."""

import dataclasses
import math
import threading
from collections import Counter
from pathlib import Path

import attrs
import numpy as np
import pytest

import kprof
from kprof.events import AllocateDataEvent, BeginFenceEvent, EndFenceEvent, PushRegionEvent
from kprof.workloads.pipeline import (
    Decoder,
    ExternalInput,
    Graph,
    Output,
    Pipeline,
    Resize,
    Uniform,
)
from support.helpers import MS, recorded
from support.pipeline_helpers import (  # noqa: F401
    SIDE,
    TIMEOUT_SECONDS,
    assert_samples,
    device_of,
    names,
    photos,
    reader,
)
from support.spaces_helpers import space, unoptimised  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("unoptimised")
DEVICE_FENCE = "wait for the device"


def with_hook(operator, hook):
    """Return an operator like this one, which calls `hook(step)` before each batch."""

    class Hooked(type(operator)):
        def run(self, stage, step):
            hook(step)
            return super().run(stage, step)

    return Hooked(**attrs.asdict(operator))


def on_fence(name, action):
    """Register a listener that calls `action` each time a fence with this name begins."""
    return kprof.register(lambda event: event.name == name and action(), BeginFenceEvent)


def outputs_on(space, name):
    return [Output(name, device_of(space))]


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("pipeline ")]


@pytest.mark.parametrize("slow", ["files", "images", "resize"])
def test_a_slow_stage_shows_as_the_consumers_wait_under_its_name(space, photos, clock, slow):
    gate = threading.Semaphore(0)

    def delay(step):
        if step.number < 3:
            assert gate.acquire(timeout=TIMEOUT_SECONDS)
            clock.advance(ms=50)

    resize = Resize("resize", "images", SIDE, SIDE, device=device_of(space))
    operators = [reader(), Decoder("images", "files"), resize]
    operators = [with_hook(each, delay) if each.name == slow else each for each in operators]
    graph = Graph(operators, [Output("resize", device_of(space))])
    starved = f"starved by {slow}"
    with recorded() as result, on_fence(starved, gate.release), Pipeline(graph, space) as pipeline:
        for _ in range(3):
            with kprof.region("consumer"):
                next(pipeline)
    (consumer,) = [node for node in result["tree"] if node["name"] == "consumer"]
    waits = [node for node in consumer["children"] if node["total_ns"]]
    assert [(n["name"], n["kind"], n["calls"], n["total_ns"]) for n in waits] == [
        (starved, "fence", 3, 150 * MS)
    ]
    assert result.row(slow, "region")["total_ns"] == 150 * MS and result.codes == []


@pytest.mark.parametrize("depth", [1, 3])
def test_prefetching_runs_in_the_background_to_its_depth_and_no_further(space, received, depth):
    changed, idle, begun = threading.Condition(), set(), Counter()

    def on_event(event):
        with changed:
            if isinstance(event, PushRegionEvent):
                begun[event.name] += 1
            elif isinstance(event, BeginFenceEvent) and event.name == "idle stage":
                idle.add(event.event_id)
            elif isinstance(event, EndFenceEvent):
                idle.discard(event.event_id)
            changed.notify()

    def wait_until_idle(count):
        with changed:
            assert changed.wait_for(
                lambda: begun["output u"] >= count and len(idle) == 2, TIMEOUT_SECONDS
            )
            return begun["u"]

    graph = Graph([Uniform("u")], outputs_on(space, "u"), depth=depth)
    with kprof.register(on_event), Pipeline(graph, space) as pipeline:
        pipeline.prefetch()
        for taken in range(depth + 5):
            assert wait_until_idle(taken + depth) == taken + depth
            next(pipeline)
    assert set(names(received, BeginFenceEvent)) - {DEVICE_FENCE} == {
        "idle stage",
        "close the pipeline",
    }
    assert (
        sum(isinstance(e, AllocateDataEvent) and e.alloc.name == "u" for e in received) == depth + 1
    )
    assert len({event.track_id for event in received if isinstance(event, PushRegionEvent)}) == 2


def test_with_depth_0_the_consumer_runs_the_stages(space, received):
    with Pipeline(Graph([Uniform("u")], outputs_on(space, "u"), depth=0), space) as pipeline:
        next(pipeline)
        assert workers() == []
    assert names(received, PushRegionEvent) == ["u", "output u"]
    assert names(received, BeginFenceEvent) == ([DEVICE_FENCE] if space.memory == "Cuda" else [])


@pytest.mark.parametrize("depth", [0, 2])
def test_a_stages_error_is_raised_after_the_good_batches_and_on_each_later_call(
    space, photos, depth
):
    Path("photo 2.jpg").write_bytes(Path("photo 2.jpg").read_bytes()[:700])
    outputs = [Output("images", device_of(space))]
    graph = Graph([reader(), Decoder("images", "files")], outputs, depth=depth)
    with recorded() as result, Pipeline(graph, space) as pipeline:
        for pixels in photos[:2]:
            assert_samples(next(pipeline)["images"], [pixels])
        for _ in range(2):
            with pytest.raises(ValueError, match=r"photo 2\.jpg cannot be decoded") as caught:
                next(pipeline)
            assert caught.value.__notes__ == ["in stage 'images' of the pipeline, for batch 2"]
        assert pipeline.batches == 2
    assert workers() == [] and result.codes == []


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "seen"),
    [(SystemExit, SystemExit), (StopIteration, RuntimeError), (FrozenError, FrozenError)],
)
def test_no_exception_is_mistaken_for_the_end_of_the_data(space, error, seen):
    def fail(step):
        raise error

    graph = Graph([with_hook(Uniform("u"), fail)], outputs_on(space, "u"))
    with Pipeline(graph, space) as pipeline, pytest.raises(seen):
        list(pipeline)


def test_inputs_must_agree_in_size(space):
    graph = Graph([ExternalInput("a"), ExternalInput("b")], outputs_on(space, "a"), 3)
    with Pipeline(graph, space) as pipeline:
        pipeline.feed("a", np.ones(2))
        pipeline.feed("b", np.ones(3))
        with pytest.raises(ValueError, match="'b' was fed 3 samples, but 'a' was fed 2"):
            next(pipeline)


@pytest.mark.parametrize("depth", [0, 2])
def test_a_blocking_input_waits_for_another_thread_to_feed_or_to_close(space, depth):
    graph = Graph([ExternalInput("x", blocking=True)], outputs_on(space, "x"), depth=depth)
    pipeline = Pipeline(graph, space)
    feeder = threading.Thread(target=pipeline.feed, args=("x", np.ones(1)))
    with on_fence("starved by x", feeder.start):
        assert_samples(next(pipeline)["x"], np.ones(1))
    closer = threading.Thread(target=pipeline.close, args=(TIMEOUT_SECONDS,))
    with on_fence("starved by x", closer.start), pytest.raises(RuntimeError, match="is closed"):
        next(pipeline)
    feeder.join()
    closer.join()
    assert workers() == []
    with pytest.raises(RuntimeError, match="is closed"):
        pipeline.feed("x", np.ones(1))


def test_closing_does_not_wait_for_a_stuck_stage_and_names_it(space):
    entered, gate = threading.Event(), threading.Event()
    stuck = with_hook(Uniform("u"), lambda step: (entered.set(), gate.wait(TIMEOUT_SECONDS)))
    pipeline = Pipeline(Graph([stuck], outputs_on(space, "u")), space)
    pipeline.prefetch()
    assert entered.wait(TIMEOUT_SECONDS)
    with pytest.warns(RuntimeWarning, match="left to finish: pipeline u"):
        pipeline.close(timeout=0.01)
    pipeline.close()
    gate.set()
    for thread in workers():
        thread.join(TIMEOUT_SECONDS)
    assert workers() == []


def test_a_pipeline_that_is_dropped_stops_its_threads(space):
    pipeline = Pipeline(Graph([Uniform("u")], outputs_on(space, "u")), space)
    next(pipeline)
    threads = workers()
    del pipeline
    for thread in threads:
        thread.join(TIMEOUT_SECONDS)
    assert len(threads) == 2 and workers() == []


def test_closing_needs_no_lock_and_no_finite_timeout():
    pipeline = Pipeline(Graph([Uniform("u")], ["u"]))
    next(pipeline)
    with pipeline._executor._changed:  # hold the lock, like a daemon thread stopped at exit
        closer = threading.Thread(target=pipeline._executor.stop, daemon=True)
        closer.start()
        closer.join(TIMEOUT_SECONDS)
        assert not closer.is_alive()
    pipeline.close(math.inf)
    assert workers() == []


def test_a_start_that_failed_half_way_is_finished_by_the_next_call(monkeypatch):
    start = threading.Thread.start

    def first_only(thread):
        if workers():
            raise RuntimeError("can't start new thread")
        start(thread)

    with Pipeline(Graph([Uniform("u")], ["u"])) as pipeline:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="new thread"):
            patch.setattr(threading.Thread, "start", first_only)
            next(pipeline)
        pipeline.prefetch()
        assert len(workers()) == 2 and len(next(pipeline)["u"]) == 1
