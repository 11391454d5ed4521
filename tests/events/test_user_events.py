"""Event types that users define, and send with `kprof.emit`."""

import os

import attrs
import pytest

import kprof
from kprof import emit
from kprof import events as ev
from kprof import listeners as kl
from support.helpers import kinds, recorded


@attrs.frozen
class Residual(ev.NamedEvent):
    value: float = 0.0


@attrs.frozen
class Restart(ev.Event):
    pass


def test_a_users_event_reaches_listeners_of_its_type_of_its_traits_and_of_all_events(
    clock, received
):
    residuals, named, marks = [], [], []
    recorder = kl.Recorder(Residual, matcher=kl.in_region("solve") & Residual(value=0.5))
    with (
        recorded() as result,
        kprof.register(residuals.append, Residual),
        kprof.register(named.append, ev.NamedEvent),
        kprof.register(kprof.EventSet(profile_event=marks.append)),
        kprof.register(recorder),
        kprof.register(lambda event: emit(Restart()), Restart),
    ):
        with kprof.region("solve"):
            emit(Residual("r", 0.5))
            emit(Restart())
        kprof.pause()
        emit(Restart())
        kprof.resume()
    assert kinds(received) == ["PushRegion", "Residual", "Restart", "PopRegion"]
    assert (kinds(named), marks) == (["PushRegion", "Residual"], [])
    assert residuals == recorder.events == [Residual("r", 0.5)]
    assert (residuals[0].time_ns, residuals[0].pid, residuals[0].track_id) == (
        clock.ns,
        os.getpid(),
        received[0].track_id,
    )
    assert kinds(result.trace.events()) == ["PushRegion", "PopRegion"]


def test_a_users_event_is_not_copied_if_no_listener_wants_it():
    instances = []

    @attrs.frozen
    class Counted(ev.Event):
        def __attrs_post_init__(self):
            instances.append(self)

    with recorded(), kprof.register(id, ev.PushRegionEvent):
        emit(Counted())
    assert len(instances) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: emit("text"), "not a str"),
        (lambda: emit(Restart), "not a class"),
        (lambda: emit(ev.PopRegionEvent()), "use kprof.region"),
        (lambda: emit(type("Plain", (ev.Event,), {})()), "Plain with @attrs.frozen"),
        (lambda: kprof.register(kprof.EventSet(push_region=id), Restart), "Restart has no slot"),
    ],
)
def test_an_invalid_event_is_refused_even_with_no_listener(call, message):
    with pytest.raises(TypeError, match=message):
        call()
