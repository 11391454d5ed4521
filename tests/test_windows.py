"""`View.window`. slow/test_pipeline_whole.py runs these under the simulator too."""

# ruff: noqa: F811

import gc

import numpy as np
import pytest
from spaces_helpers import assert_same, contents, space, view_of  # noqa: F401

import kprof
from kprof.events import DeallocateDataEvent


def check_windows(space):
    expected = np.arange(24, dtype=np.int16)
    whole = view_of(expected.reshape(4, 6), space)
    for start, shape in [(0, (24,)), (5, (2, 3)), (23, ()), (24, (0, 3))]:
        part = whole.window(start, shape)
        assert_same(contents(part), expected[start:][: part.size].reshape(shape))
        assert (part.label, part.space) == ("x", space)
    kprof.deep_copy(whole.window(4, (2, 4)).window(2, 3), np.int16([-1, -2, -3]))
    expected[6:9] = -1, -2, -3
    assert_same(contents(whole), expected.reshape(4, 6))


def check_lifetime(space, heard):
    whole = kprof.View("whole", 8, space=space)
    gc.collect()
    heard.clear()
    part = whole.window(2, 3, "part")
    del whole
    gc.collect()
    assert part.label == "part" and heard == []
    del part
    gc.collect()
    assert [(type(e), e.alloc.name) for e in heard] == [(DeallocateDataEvent, "whole")]


def test_a_window_shares_the_elements_that_it_covers(space):
    check_windows(space)


def test_a_window_emits_nothing_and_keeps_the_storage_alive(space, heard):
    check_lifetime(space, heard)


@pytest.mark.cuda
def test_windows_hold_on_the_drivers_pointers(stub, heard):
    check_windows(kprof.Cuda())
    check_lifetime(kprof.Cuda(), heard)


def test_a_window_that_cannot_be_made_says_why(space):
    x = kprof.View("x", (2, 3), space=space)
    for start in (-1, 3):
        with pytest.raises(ValueError, match=f"has 6 elements.*cannot start at {start}"):
            x.window(start, 4)
    with pytest.raises(TypeError, match="starts at an int"):
        x.window(1.0, 1)
    with pytest.raises(ValueError, match="not contiguous in C order"):
        kprof.View("f", (2, 3), space=space, layout="F").window(0, 1)
    with pytest.raises(ValueError, match="no storage"):
        kprof.View("n", 3, space=space, allocate=False).window(0, 1)
