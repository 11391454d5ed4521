"""Formatting durations."""

import pytest

from kprof.common import units


@pytest.mark.parametrize(
    ("ns", "text"),
    [
        (0, "0"),
        (999, "999 ns"),
        (1000, "1.00 us"),
        (99_960, "100 us"),
        (999_600, "1.00 ms"),
        (61 * 10**9, "61.0 s"),
        (1200 * 10**9, "20.0 min"),
        (9000 * 10**9, "2.50 h"),
        (None, "-"),
    ],
)
def test_durations_have_three_digits(ns, text):
    assert units.duration(ns) == text
