"""Merging the timeline's short spans into bars."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kprof.analysis.timeline import downsample


def bars_of(spans):
    """Return consecutive bars, given the (lane, gap before it, length, name) of each."""
    lane, gap, length, name = np.array(spans).T
    end = (gap + length).cumsum()
    ones = np.ones_like(lane)
    return downsample.Bars(lane, end - length, end, ones, length, length, name, np.zeros_like(lane))


SIZES = st.integers(0, 9) | st.integers(0, 5000)
SPANS = st.lists(st.tuples(st.integers(0, 2), SIZES, SIZES, st.integers(0, 2)), min_size=1)


@given(SPANS, st.integers(3, 12), st.integers(0, 14))
def test_merging_takes_the_finest_grain_that_fits_and_can_be_done_in_steps(
    spans, max_bars, first_grain
):
    exact = downsample.sort_bars(bars_of(spans))
    grain = downsample.finest_grain(exact, max_bars)
    once = downsample.merge_bars(exact, grain)
    assert len(once.lane) <= max_bars
    assert grain == downsample.EXACT or len(downsample.merge_bars(exact, grain - 1).lane) > max_bars

    first = downsample.merge_bars(bars_of(spans), min(first_grain, grain))
    twice = downsample.merge_bars(downsample.sort_bars(first), grain)
    assert all(map(np.array_equal, once._replace(name=0), twice._replace(name=0)))

    index = 0
    for lane, start, end, count, busy, longest, name, flags in zip(*once, strict=True):
        inside = exact.take(slice(index, index + count))
        index += count
        assert (set(inside.lane), start, end) == ({lane}, inside.start_ns[0], inside.end_ns[-1])
        assert (busy, longest) == (inside.busy_ns.sum(), inside.busy_ns.max())
        assert name in inside.name[inside.busy_ns == longest]
        assert bool(flags & downsample.MIXED) == (len(set(inside.name)) > 1)
        assert count == 1 or longest < 2**grain
    assert index == len(spans)
