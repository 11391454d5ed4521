"""Reading saved summaries: encodings, edits by hand, and invalid files."""

import copy
import functools
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kprof.analysis.diff import metrics
from kprof.cli.diff import _metric_name
from support.diff_helpers import ON_DEVICE, compared, row, run_diff, series, single
from support.helpers import MS, assert_one_line_error


@pytest.fixture
def diff(run_main):
    return functools.partial(run_diff, run_main)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_baseline_reads_the_same_however_it_was_saved(encoding, diff):
    old, new = (series(*[[row(ms, "解く")]] * 3) for ms in (10, 20))
    text = json.dumps(old, indent=4, ensure_ascii=False).replace("\n", "\r\n")
    assert diff(text.encode(encoding), new) == diff(old, new)


def test_an_edit_to_the_top_level_values_of_a_repeated_baseline_is_applied():
    def baseline():
        data = series(100, 102, 104)
        for run in (data, *data["repeats"]):
            run["memory"] = [{"space": "Host", "peak_bytes": 800}]
        return data

    assert not compared(baseline(), baseline())["findings"]
    halved = baseline() | {"rows": [row(50)], "memory": [{"space": "Host", "peak_bytes": 400}]}
    for metric, old in (("total", 51 * MS), ("peak", 400)):
        result = compared(halved, baseline(), metric)
        assert (result["verdict"], result["old"]["runs"]) == ("regressed", 3)
        assert result["rows"][0]["old"] == pytest.approx(old, rel=0.001)
        assert [finding["code"] for finding in result["findings"]] == ["edited"]
    result = compared(baseline() | {"rows": [row(100, "renamed")]}, single(row(100, "renamed")))
    assert (result["old"]["runs"], result["removed"]) == (1, [])
    assert [finding["code"] for finding in result["findings"]] == ["edited"]


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        (b"", "empty"),
        (b'{"schema": 1,\n<<<<<<< HEAD', "line 2"),
        (b"\xff\xd8\xff", "not a trace"),
        (b"[" * 10**6, "not a trace"),
        ([], "not an object"),
        (single(schema=2), "upgrade kprof"),
        (single(row(1, total_ns="1")), "rows[0].total_ns"),
        (single(row(1, total_ns=math.nan)), "rows[0].total_ns"),
        (single(row(1), row(2)), "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_summary_is_a_one_line_error(content, expected_text, diff):
    assert_one_line_error(diff(content, single(row(1))), "0.json", expected_text)


@given(st.data(), st.sampled_from([None, 0, -1, 1.5, 10**38, 10**400, "x", [], [1], {}, True]))
def test_no_value_in_a_baseline_causes_a_traceback(diff, data, value):
    good = series(*[[row(9, **ON_DEVICE)] for _ in range(2)])
    bad = copy.deepcopy(good)
    target = data.draw(st.sampled_from([bad, bad["meta"], *bad["repeats"], *bad["rows"]]))
    target[data.draw(st.sampled_from([*target, "narrowing", "memory", "findings"]))] = value
    metric = data.draw(st.sampled_from(["total", "self", "p50", "device", "calls"]))
    done = diff(*data.draw(st.permutations([good, bad])), "--metric", metric)
    assert done.stdout or (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_a_metric_whose_name_ends_in_a_unit_can_be_chosen(monkeypatch):
    monkeypatch.setattr(metrics, "metric_phrases", lambda: {"read_bytes": "bytes read"})
    assert [_metric_name(text) for text in ("read-bytes", "peak_bytes")] == ["read_bytes", "peak"]
