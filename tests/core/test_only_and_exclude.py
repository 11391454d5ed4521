"""Choosing the names that a recording keeps."""

import json
from fnmatch import fnmatchcase

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof
from kprof.tracefile import layout as fmt
from support.helpers import MS, assert_one_line_error, c_engine_only, kinds, recorded


def solver(clock):
    with kprof.region("step"):
        clock.advance(1)
        with kprof.region("solve_x"):
            clock.advance(2)
            with kprof.kernel("axpy"):
                clock.advance(4)
        kprof.push_region("solve_y")
        clock.advance(8)
        kprof.pop_region()
        kprof.mark("done")


def self_ms(result):
    return {row["name"]: row["self_ns"] / MS for row in result["rows"]}


def test_an_excluded_span_gives_its_time_and_its_children_to_its_parent(clock):
    with recorded(exclude="solve*") as result:
        solver(clock)
        solver(clock)
    assert result.shape == {"step": {"axpy": {}}}
    assert self_ms(result) == {"step": 22, "axpy": 8}
    assert result["marks"] == [{"name": "done", "count": 2}]
    assert (result["complete"], result["dropped_events"], result.codes) == (True, 0, [])
    assert result["selection"] == {
        "only": [], "exclude": ["solve*"], "left_out": ["solve_x", "solve_y"], "unmatched": [],
    }  # fmt: skip
    text = " ".join(str(result.trace.summary()).split())
    assert 'Recorded with --exclude \'solve*\', which left out "solve_x", "solve_y".' in text


def test_only_keeps_what_matches_any_pattern_and_exclude_wins(clock):
    with recorded(only=["solve*", "axpy"], exclude="*_y") as result:
        solver(clock)
    assert self_ms(result) == {"solve_x": 2, "axpy": 4}
    assert (result["marks"], result["untracked_ns"], result["wall_ns"]) == ([], 9 * MS, 15 * MS)


def test_sections_are_chosen_by_name_too(clock):
    with recorded(exclude="io") as result:
        for name in ("io", "halo"):
            section = kprof.Section(name)
            section.start()
            clock.advance(1)
            section.stop()
    assert (result.calls, result.codes) == ({"halo": 1}, [])


def test_listeners_and_other_recordings_still_get_everything(clock, received):
    with recorded(only="axpy") as first, recorded(exclude="axpy") as second, recorded() as third:
        solver(clock)
    with recorded() as later:
        solver(clock)
    assert first.shape == {"axpy": {}}
    assert second.shape == {"step": {"solve_x": {}, "solve_y": {}}}
    assert third.shape == later.shape == {"step": {"solve_x": {"axpy": {}}, "solve_y": {}}}
    assert kinds(received).count("PushRegion") == kinds(received).count("PopRegion") == 6


def test_a_recording_that_starts_inside_an_excluded_span_stays_balanced():
    with recorded(exclude="outer"):
        for _ in range(2):  # the second time, the engine already knows that the name is left out
            with kprof.region("outer"), recorded() as inner, kprof.region("inner"):
                pass
            assert (inner.calls, inner.codes) == ({"inner": 1}, [])


def test_a_pattern_that_matches_nothing_is_reported_with_a_suggestion(clock):
    with recorded(only="solve") as result:
        solver(clock)
    (finding,) = result["findings"]
    assert (finding["code"], finding["data"]) == ("unmatched-pattern", {"pattern": "solve"})
    assert finding["message"].endswith('Did you mean "solve_x"?')
    assert "the patterns left out every name" in " ".join(str(result.trace.summary()).split())


def test_the_trace_lists_only_the_first_names_that_were_left_out():
    with recorded(exclude=["step *", "last"]) as result:
        for number in range(fmt.MAX_NOTED_EXCLUSIONS + 50):
            kprof.mark(f"step {number}")
        kprof.mark("last")
    assert len(result["selection"]["left_out"]) == fmt.MAX_NOTED_EXCLUSIONS + 1
    assert result["selection"]["unmatched"] == []


@settings(max_examples=60)
@given(st.text("ab*?[]!-é😀\\", min_size=1, max_size=6))
def test_a_pattern_matches_as_fnmatch_does_or_as_an_exact_name(pattern):
    letters = "ab[]!-é😀\\"
    names = {pattern, *letters, *(first + second for first in letters for second in letters)}
    with recorded(only=pattern) as result:
        for name in names:
            kprof.mark(name)
    expected = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
    assert {mark["name"] for mark in result["marks"]} == expected


def test_patterns_apply_to_numba_functions_but_their_compilation_is_kept():
    @numba.njit
    def wanted():
        return 1

    @numba.njit
    def unwanted():
        return 2

    with recorded(auto=True, exclude="*.unwanted") as result:
        assert [wanted(), unwanted(), wanted(), unwanted()] == [1, 2, 1, 2]
    assert result.calls == {"wanted": 2}
    assert result.row("unwanted", "compile")["calls"] == 1


@c_engine_only
def test_patterns_apply_inside_compiled_code_and_a_loop_follows_its_function():
    @numba.njit(parallel=True)
    def fill(x):
        for i in numba.prange(x.size):
            with kprof.region("cell"):
                x[i] = i

    x = np.zeros(8)
    with recorded(auto=True, exclude="cell") as without_cells:
        fill(x)
    with recorded(auto=True, exclude="*.fill") as without_function, kprof.region("step"):
        fill(x)
    assert {row["kind"] for row in without_cells["rows"]} == {"for", "loop", "compile"}
    assert {row["kind"] for row in without_function["rows"]} == {"region"}
    assert (without_function.shape, without_function.calls["cell"]) == ({"step": {"cell": {}}}, 8)


def test_diff_warns_that_runs_recorded_different_names(clock, run_main):
    for path, exclude in (("old", ()), ("new", "axpy")):
        with recorded(path, exclude=exclude):
            solver(clock)
    comparison = json.loads(run_main("diff", "old", "new", "--format", "json").stdout)
    assert "different-selection" in [finding["code"] for finding in comparison["findings"]]


def test_a_bad_pattern_is_refused_before_anything_runs(run_main, script):
    assert_one_line_error(run_main("run", "--only", "", script("")), "--only", "not a pattern")
    with pytest.raises(TypeError, match="a pattern must be a str"):
        kprof.record(exclude=[1])
    with pytest.raises(ValueError, match="not a pattern"):
        kprof.record(only="a\0")
