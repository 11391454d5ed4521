"""`waiting` and `copying`: the program's own waits and copies, as fences and deep copies."""

import numba
import numpy as np
import pytest

import kprof
from kprof.events import (
    AllocDescriptor,
    BeginDeepCopyEvent,
    BeginFenceEvent,
    EndDeepCopyEvent,
    EndFenceEvent,
    space_name,
)
from support.helpers import MS, c_engine_only, recorded


def test_a_wait_is_a_fence_that_lasts_as_long_as_its_block(clock, received):
    @kprof.waiting("reply")
    def receive():
        clock.advance(ms=2)

    with recorded() as result, kprof.region("step"):
        with kprof.waiting("queue"):
            clock.advance(ms=5)
        receive()
    begin, end = received[1:3]
    assert (type(begin), begin.name) == (BeginFenceEvent, "queue")
    assert end == EndFenceEvent(begin.event_id) and space_name(begin.dev_id) == "Serial"
    times = [result.row(name, "fence")["total_ns"] for name in ("queue", "reply")]
    assert times == [5 * MS, 2 * MS] and result.row("step")["self_ns"] == 0
    assert result.row("queue")["file"] == __file__


def test_a_copy_has_its_labels_spaces_bytes_and_time(clock, received):
    copy = kprof.copying("batch", "tensor", np.int64(4000), src_space="Cuda")
    with recorded() as result:
        for _ in range(2):
            with copy as nothing:
                clock.advance(ms=1)
    blocks = AllocDescriptor("Host", "batch", 0, 4000), AllocDescriptor("Cuda", "tensor", 0, 4000)
    assert received == [BeginDeepCopyEvent(*blocks), EndDeepCopyEvent()] * 2 and nothing is None
    row = result.row("tensor -> batch", "copy")
    assert (row["calls"], row["bytes"], row["total_ns"]) == (2, 8000, 2 * MS)
    assert (row["src_space"], row["dst_space"], row["file"]) == ("Cuda", "Host", __file__)


def test_an_exception_ends_both_spans_and_propagates():
    with recorded() as result, pytest.raises(KeyError), kprof.waiting("w"):  # noqa: SIM117
        with kprof.copying("b", "a", 1):
            raise KeyError
    assert result.calls == {"w": 1, "a -> b": 1} and result.codes == []


def test_bad_arguments_say_what_to_write():
    with pytest.raises(TypeError, match=r"kprof\.waiting needs a str"):
        kprof.waiting(print)
    with pytest.raises(TypeError, match=r"not a ndarray.*kprof\.deep_copy"):
        kprof.copying(np.zeros(1), "a", 8)
    with pytest.raises(ValueError, match="bytes must be from 0"):
        kprof.copying("b", "a", -1)


def test_use_in_compiled_code_is_an_error_that_says_to_annotate_from_python():
    def waits():
        with kprof.waiting("w"):
            pass

    def copies():
        with kprof.copying("b", "a", 1):
            pass

    for function in (waits, copies):
        with pytest.raises(numba.core.errors.NumbaError, match="around the call, in Python"):
            numba.njit(function)()


@c_engine_only
def test_a_wait_above_njit_is_a_fence_in_compiled_callers_too():
    inner = kprof.waiting("spin")(numba.njit(lambda: 1))
    outer = numba.njit(lambda: inner() + inner())
    with recorded() as result:
        assert inner() + outer() == 3
    assert result.row("spin", "fence")["calls"] == 3 and result.codes == []
