"""The host spaces: their ids and events, their use of threads, and errors in a launch."""

import threading

import numba
import numpy as np
import pytest

import kprof
from kprof import Serial, Threads, View, parallel_for, parallel_reduce
from kprof.events import BeginEvent, BeginFenceEvent, space_name
from support.helpers import recorded
from support.spaces_helpers import unoptimised  # noqa: F401

pytestmark = pytest.mark.usefixtures("unoptimised")


def element(i, x):
    return x[i]


def test_each_space_has_its_own_dev_id(received):
    spaces = [Serial(), Threads(), Threads(1)]
    for space in spaces:
        space.fence()
    fences = [event for event in received if isinstance(event, BeginFenceEvent)]
    assert [event.name for event in fences] == ["Serial.fence", "Threads.fence", "Threads.fence"]
    assert [space_name(event.dev_id) for event in fences] == ["Serial", "Threads", "Threads"]
    assert len({event.dev_id for event in fences}) == len(set(spaces)) == 3
    assert (Serial.count(), Threads.count(), Threads()) == (1, 1, Threads())


def test_the_default_space_is_that_of_the_views_and_else_threads(received):
    plain = np.ones(3)
    serial, single = View("s", 3, space=Serial()), View("t", 3, space=Threads(1))
    launches = [(plain, None), (serial, None), (single, None), (View("any", 3), None)]
    launches += [(serial, Threads()), (plain, Serial())]
    for x, space in launches * 2:
        parallel_reduce("k", 3, element, x, space=space)
    expected = [Threads(), Serial(), Threads(1), Threads(), Threads(), Serial()] * 2
    assert [e.dev_id for e in received if isinstance(e, BeginEvent)] == [s.dev_id for s in expected]


def test_reduce_and_scan_run_on_every_thread():
    def mark_thread(i):
        seen[numba.get_thread_id()] = 1
        return 1

    seen = np.zeros(Threads().n)
    assert parallel_reduce("k", 1000, mark_thread) == 1000 and seen.all()
    seen[:] = 0
    assert (
        kprof.parallel_scan("k", 1000, mark_thread, out=np.zeros(1000, int)) == 1000 and seen.all()
    )
    seen[:] = 0
    numba.set_num_threads(1)
    try:
        assert parallel_reduce("k", 1000, mark_thread) == 1000 and seen.sum() == 1
    finally:
        numba.set_num_threads(len(seen))


def test_other_python_threads_run_during_a_launch():
    def wait(i, flags):
        kprof.atomic_add(flags, 0, 1)
        for _ in range(10**9):
            if kprof.atomic_add(flags, 1, 0):
                return 1
        return 0

    def answer():
        while not flags[0]:
            pass
        flags[1] = 1

    flags = np.ones(2, np.int64)
    parallel_reduce("compile", 1, wait, flags)
    flags[:] = 0
    threading.Thread(target=answer, daemon=True).start()
    assert parallel_reduce("wait", 1, wait, flags) == 1


@pytest.mark.parametrize("space", [Serial(), Threads()], ids=repr)
@pytest.mark.parametrize("failing_index", [0, 99])
def test_an_exception_in_a_body_reaches_the_caller(space, failing_index):
    def body(i):
        if i == failing_index:
            raise ArithmeticError("at", i)
        return i

    with recorded() as result:
        with pytest.raises(ArithmeticError) as raised:
            parallel_reduce("fails", 100, body, space=space)
        assert parallel_reduce("works", range(1, 99), body, space=space) == 4851
    assert raised.value.args == ("at", failing_index)
    assert (result.shape, result.codes) == ({"fails": {}, "works": {}}, [])


@pytest.mark.parametrize(
    ("launch", "error", "message"),
    [
        (lambda: parallel_for(3, element, np.ones(3)), TypeError, "needs a str for a name"),
        (lambda: parallel_for("k", 2.0, element), TypeError, "a count, a range"),
        (lambda: parallel_for("k", -1, element), ValueError, "negative"),
        (lambda: parallel_for("k", (1, 1, 1, 1), element), ValueError, "1 to 3 dimensions"),
        (lambda: parallel_for("k", (2**40, 2**40), element), ValueError, "beyond"),
        (lambda: parallel_for("k", 1, np.ones(3)), TypeError, "must be a Python function"),
        (lambda: parallel_for("k", 1, element, [1]), TypeError, "argument 1 is a list"),
        (lambda: parallel_for("k", 1, element, object()), TypeError, "argument 1 is of type"),
        (lambda: parallel_for("k", 1, element, np.ones(1, "f2")), TypeError, "uint16"),
        (lambda: parallel_for("k", 1, element, 1, space="cuda"), TypeError, "space must be"),
        (lambda: parallel_reduce("k", 1, element, 1, op="mean"), ValueError, "op must be"),
        (lambda: parallel_reduce("k", 1, element, 1, out=0.0), TypeError, "View or an array"),
        (lambda: Threads(10**6), ValueError, "NUMBA_NUM_THREADS"),
        (lambda: kprof.atomic_add(np.ones(1), 0, 1), TypeError, "inside the body"),
    ],
)
def test_a_bad_launch_says_what_is_wrong(launch, error, message, received):
    with pytest.raises(error, match=message):
        launch()
    assert not any(isinstance(event, BeginEvent) for event in received)
