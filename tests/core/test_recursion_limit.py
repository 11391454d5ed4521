"""The Python code that the C engine runs for a program needs none of the program's stack room."""

import asyncio
import sys

import numba

import kprof
from support.helpers import c_engine_only, kinds, recorded

pytestmark = c_engine_only


def call_at_depth(depth, function):
    return call_at_depth(depth - 1, function) if depth else function()


def call_near_the_limit(function, spare_frames=2):
    """Call `function` from a stack that has room for only so many more frames."""
    depth = sys.getrecursionlimit()
    while True:
        try:
            call_at_depth(depth, lambda: None)
        except RecursionError:
            depth -= 1
        else:
            return call_at_depth(depth - spare_frames, function)


def region():
    with kprof.region("r"):
        pass


def test_a_listener_gets_its_events():
    events = []

    def listener(event):
        call_at_depth(10, lambda: events.append(event))

    with kprof.register(listener):
        call_near_the_limit(region)
    assert kinds(events) == ["PushRegion", "PopRegion"]


def test_the_first_event_of_a_task_is_recorded():
    async def task():
        call_near_the_limit(region, spare_frames=1)

    with recorded() as result:
        asyncio.run(task())
    assert result.calls == {"r": 1}


def test_the_first_call_of_a_numba_function_is_recorded():
    @numba.njit("int64()")
    def one():
        return 1

    with recorded(auto=True) as result:
        assert call_near_the_limit(lambda: one()) == 1
    assert result.calls == {"one": 1}
