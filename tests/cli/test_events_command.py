"""`kprof events`: its lines and its filters."""

import re

import pytest

import kprof
from support.cli_helpers import record_solver
from support.helpers import assert_one_line_error


@pytest.fixture
def solver(clock):
    record_solver(clock)


def test_events_are_listed_with_time_and_nesting(solver, run_main):
    lines = run_main("events", "t").stdout.splitlines()
    fields = [re.fullmatch(r" *(\S+)  t.{3,}? ( *)(\w+: .*)", line).groups() for line in lines]
    assert [text for *_, text in fields] == [str(event) for event in kprof.load("t").events()]
    assert [len(indent) // 2 for _, indent, _ in fields] == [0, *[1] * 7, 2, 3, 2, 1, 0]
    assert [time for time, *_ in fields][1:3] == ["0.000000000", "0.010000000"]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (["--type", "ProfileEvent"], ["Profile"]),
        (["--type", "push_region,profile_event"], ["PushRegion", "PushRegion", "Profile"]),
        (["--type", "EndEvent"], ["EndParallelReduce"] * 3 + ["EndParallelFor"]),
        (["--name", "c*"], ["PushRegion", "Profile", "PopRegion"]),
        (["--name", "a[i]"], ["BeginParallelFor", "EndParallelFor"]),
        (["--name", "solve", "--name", "dot", "--type", "PopRegion"], ["PopRegion"]),
    ],
)
def test_event_filters(filters, expected, solver, run_main):
    assert re.findall(r"(\w+)Event: ", run_main("events", "t", *filters).stdout) == expected


def test_a_filter_that_is_wrong_or_matches_nothing_says_so(solver, run_main):
    assert_one_line_error(run_main("events", "t", "--type", "PushRegoin"), "mean PushRegionEvent?")
    assert "no event matches" in run_main("events", "t", "--name", "absent").stderr
