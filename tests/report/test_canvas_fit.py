"""Shortening a name to fit a column."""

import pytest

from kprof.report.canvas import Canvas


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("quantecon.markov.core.sample", "quan…kov.core.sample"),
        ("quantecon.core.generate_the_paths", "q…generate_the_paths"),
        ("quantecon.gini_index: loop at line 80", "gini_inde…at line 80"),
    ],
)
def test_a_long_name_loses_its_package_first(name, shown):
    assert Canvas().fit(name, 20) == shown
