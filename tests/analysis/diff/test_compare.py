"""The verdicts, findings and errors of `kprof diff`."""

import functools
import json

import pytest

import kprof
from support.diff_helpers import ON_DEVICE, compared, row, run_diff, series, single, verdict
from support.helpers import MS, assert_one_line_error, recorded


@pytest.fixture
def diff(run_main):
    return functools.partial(run_diff, run_main)


def test_only_a_change_past_both_the_threshold_and_the_noise_fails(diff):
    old = series(100, 101, 99, 100, 102)
    done = diff(old, series(130, 131, 129, 130, 133))
    assert (done.returncode, "WORSE" in done.text) == (1, True)
    assert "k 100 ms 130 ms +30.0%" in done.text
    assert diff(old, series(130, 131, 129, 130, 133), gate=()).returncode == 0
    assert verdict(old, series(130, 131, 129, 130, 133), limit=40) == "passed"
    assert compared(old, series(50, 51, 50, 49, 50))["rows"][0]["verdict"] == "better"
    assert not compared(old, old | {"meta": {"command": ["/env/python3", "a.py"]}})["findings"]
    assert compared(old, old)["rows"][0]["verdict"] == "same"
    done = diff(series(100, 160, 110, 150, 95), series(130, 170, 120, 165, 140))
    assert (done.returncode, "Cannot tell" in done.text) == (0, True)


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        (row(100), row(400), 1),
        (row(50), row(100), 1),
        (row(10), row(20), 0),  # a few preemptions could explain it
        (row(100), row(160), 0),
        (row(100), row(100), 0),
        (row(0.5), row(4), 0),  # one preemption could explain it
        (row(100, calls=20), row(200, calls=20), 1),
        (row(100, calls=20), row(160, calls=20), 0),
        (row(100, calls=20), row(400, calls=20, min_ns=5 * MS, p50_ns=5 * MS), 0),
        (row(100, calls=20), row(900, calls=20, min_ns=5 * MS, p50_ns=5 * MS), 1),
    ],
)
def test_single_runs_fail_only_on_a_large_change_and_otherwise_say_so(old, new, status, diff):
    done = diff(single(old), single(new))
    assert (done.returncode, "--repeat 5" in done.text) == (status, not status)


def test_more_repeats_are_not_advised_for_a_threshold_below_the_minimum_margin(diff):
    steady = series(*[100] * 5)
    done = diff(steady, steady, gate=("--fail-above", "0"))
    assert done.returncode == 0
    assert "under 3%" in done.text and "more repeats" not in done.text
    assert verdict(steady, steady, limit=3) == verdict(steady, steady, "calls", 0) == "passed"
    assert verdict(steady, series(*[104] * 5), limit=0) == "regressed"


def test_small_rows_cannot_fail_unless_they_are_named(diff):
    old, new = (series(*[[row(1000, "big"), row(ms, "a[i]")]] * 3) for ms in (1, 5))
    assert (diff(old, new).returncode, "1 too small" in diff(old, new).text) == (0, True)
    assert [diff(old, new, "--only", name).returncode for name in ("a[i]", "a*", "b*")] == [1, 1, 0]
    assert verdict(series(0.01, 0.01), series(0.05, 0.05)) == "unsure"


def test_each_metric_reads_its_own_column(diff):
    old, new = (
        single(
            row(n, calls=2 * n, self_ns=3 * n, p50_ns=4 * n, device_ns=5 * n, device_calls=2 * n),
            memory=[{"space": "Host", "peak_bytes": 6 * n}],
        )
        for n in (10, 11)
    )
    factors = {"total": MS, "calls": 2, "self": 3, "p50_ns": 4, "device": 5, "peak-bytes": 6}
    for metric, factor in factors.items():
        (change,) = json.loads(diff(old, new, "--metric", metric, "--format=json").stdout)["rows"]
        assert (change["old"], change["new"]) == (10 * factor, 11 * factor)
    for metric in ("calls", "peak"):  # exact, even from single runs
        assert [verdict(old, new, metric, limit) for limit in (9.9, 10)] == ["regressed", "passed"]
    old, new = (series(*([row(1, calls=n)] for n in runs)) for runs in ((10, 20), (15, 25)))
    assert verdict(old, new, "calls") == "unsure"


def test_rows_added_and_removed_are_listed_as_text(diff):
    awkward_name = "\x1b[2J[/x]\n\ud800"
    old, new = (
        single(row(5), row(7, "gone")),
        single(row(5), row(9, awkward_name), row(1, kind="compile")),
    )
    done = diff(old, new)
    assert (done.returncode, "\x1b" in done.stdout) == (0, False)
    assert "[2J[/x]" in done.text.partition("Added")[2]
    assert "Removed gone 7.00 ms" in done.text
    assert [added["name"] for added in compared(old, new)["added"]] == [awkward_name]


@pytest.mark.parametrize(
    ("new", "metric", "status", "expected_text"),
    [
        (single(row(9), complete=False), "total", 2, "1.json is incomplete"),
        (single(row(9), meta={"exit_status": 3}), "total", 2, "exit status 3"),
        (single(row(9, "other")), "total", 2, "nothing was compared"),
        (single(row(9), row(9, "j", **ON_DEVICE)), "device", 2, "Only one side"),
        (single(row(9), meta={"command": ["python", "b.py"]}), "total", 0, "python b.py now"),
        (single(row(9), meta={"hosts": ["other"]}), "total", 0, "other now"),
        (single(row(9), samples=[{}]), "total", 0, "off before, and on now"),
        (single(row(9), processes=4), "total", 0, "4 now"),
        (single(row(9, threads=4)), "total", 0, "(1 before, and 4 now)"),
        (single(row(9)), "total", 0, "--metric device"),
        (single(row(9, **ON_DEVICE | {"device_calls": 2})), "device", 1, "Only some calls"),
    ],
)
def test_anything_that_could_mislead_is_reported(new, metric, status, expected_text, diff):
    old = single(row(9, **ON_DEVICE))
    done = diff(old, new, "--metric", metric)
    assert (done.returncode, expected_text in done.text) == (status, True)
    assert expected_text in diff(old, new, "--metric", metric, "--format", "json").stderr


def test_a_request_that_compares_nothing_is_an_error(diff):
    run = single(row(5, "solver.step"), row(5, "gpu", **ON_DEVICE))
    for flags, expected_text in [
        (["--only", "gpu", "--only", "step"], 'mean "solver.step"'),
        (["--only", "sol*", "--metric", "device"], "no row that --only matches"),
        (["--metric", "peak"], "--memory"),
        (["--metric", "speed"], "total"),
        (["--fail-above", "nan"], "percentage"),
        (["--fail-above=-1"], "percentage"),
    ]:
        assert_one_line_error(diff(run, run, *flags), expected_text)
    assert_one_line_error(diff(run, single(row(5)), "--metric", "device"), "1.json", "device time")
    assert_one_line_error(diff(run, single()), "no rows")
    assert_one_line_error(diff(run, "missing"), "missing")


def test_both_inputs_get_the_same_filter(clock, diff):
    for path, first_ms in (("old", 10), ("new", 500)):
        with recorded(path):
            for ms in (first_ms, 10, 10):
                with kprof.region("step"):
                    clock.advance(ms)
    flags = ("--within", "step", "--skip-first", "1")
    assert [diff("old", "new", *extra).returncode for extra in ((), flags)] == [1, 0]
    filtered = kprof.load("old").summary(within="step", skip_first=1).to_dict()
    assert "step 20.0 ms 20.0 ms" in diff(filtered, "new", *flags).text
    assert_one_line_error(diff(filtered, "new"), "--within step --skip-first 1")
    assert_one_line_error(diff(single(row(1)), "new", *flags), "only a trace can be filtered")
    assert_one_line_error(diff("old", "new", "--within", "stop"), 'mean "step"')
