"""The `bytes` and `flops` that a launch declares."""

import numpy as np
import pytest

from kprof import parallel_for, parallel_reduce, parallel_scan
from support.helpers import recorded
from support.spaces_helpers import space, unoptimised, view_of  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("unoptimised")


def element(i, x):
    return x[i]


def test_each_launch_declares_its_own_work(space):
    x = view_of(np.arange(4), space)
    with recorded() as result:
        for amount in (10, 10, np.int64(5), 2.6, None):  # all but the first take a shortcut
            parallel_for("for", 4, element, x, bytes=amount)
            assert parallel_reduce("reduce", 4, element, x, flops=amount) == 6
            parallel_scan("scan", 4, element, x, out=x.mirror(space), bytes=amount, flops=0)
        parallel_for("silent", 4, element, x)
    rows = [result.row(name) for name in ("for", "reduce", "scan", "silent")]
    assert [(row["calls"], row["bytes"], row["flops"]) for row in rows] == [
        (5, 28, None),
        (5, None, 28),
        (5, 28, 0),
        (1, None, None),
    ]
    assert {row["space"] for row in rows} == {type(space).__name__}


def test_a_wrong_amount_or_name_launches_nothing(received):
    x = np.arange(4)
    parallel_for("k", 4, element, x, bytes=1)
    received.clear()
    with pytest.raises(ValueError, match="bytes must be from 0"):
        parallel_for("k", 4, element, x, bytes=-1)
    with pytest.raises(TypeError, match="flops must be a number"):
        parallel_reduce("k", 4, element, x, flops="many")
    for options in ({}, {"bytes": 1}):
        with pytest.raises(TypeError, match="needs a str for a name"):
            parallel_for(("k", 1, -1), 4, element, x, **options)
    assert not received
