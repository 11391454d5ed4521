import copy
import json
import math
import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof
from kprof.analysis.diff.compare import compare
from kprof.analysis.diff.inputs import side_of
from kprof.analysis.diff.significance import students_t
from kprof.cli import main
from support.helpers import MS, assert_one_line_error, recorded


def row(ms, name="k", calls=1, **others):
    """A row whose calls all take the same time, with only the keys that the first release had."""
    total = round(ms * MS)
    times = {"total_ns": total, "self_ns": total, "min_ns": total // calls}
    base = {"name": name, "kind": "for", "space": "Serial", "calls": calls, "threads": 1}
    return base | times | {"p50_ns": total // calls} | others


def single(*rows, **others):
    meta = {"command": ["python", "a.py"], "exit_status": 0, "hosts": ["h"]}
    run = {"schema": 1, "complete": True, "wall_ns": 10**10, "meta": meta, "rows": list(rows)}
    return run | others


def series(*runs, reference=1000):
    """Each run is its rows, or the milliseconds of its only one."""
    runs = [run if isinstance(run, list) else [row(run)] for run in runs]
    facts = {"exit_status": 0, "reference_ns": reference, "reference_min_ns": 1000}
    repeats = [single(*run, **facts, shown=not n) for n, run in enumerate(runs)]
    return single(*runs[0], repeats=repeats)


def judged(old, new, metric="total", limit=10):
    return compare(side_of("old", old), side_of("new", new), metric, limit)


def verdict(*args, **options):
    return judged(*args, **options)["verdict"]


@pytest.fixture
def diff(capsys, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")

    def run(old, new, *flags, gate=("--fail-above", "10")):
        paths = [
            side if isinstance(side, str) else f"{n}.json" for n, side in enumerate((old, new))
        ]
        for path, side in zip(paths, (old, new), strict=True):
            if side is not path:
                Path(path).write_bytes(side if type(side) is bytes else json.dumps(side).encode())
        status = main(["diff", *paths, *gate, *flags])
        out, err = capsys.readouterr()
        return SimpleNamespace(
            returncode=status, stdout=out, stderr=err, text=" ".join(out.split())
        )

    return run


def test_a_committed_baseline_catches_a_slower_run_and_leaves_compilation_out(script, cli):
    program = script("""
        import sys, time, kprof
        from kprof.core.backend import engine
        from kprof.tracefile import layout

        now = time.monotonic_ns()
        def spend(ms):
            global now
            engine.set_time(now := now + ms * 10**6)

        spend(0)
        with kprof.kernel("k"):
            spend(int(sys.argv[1]))
        with kprof.kernel("steady"):
            spend(30)
            with engine.Span(layout.COMPILE, "steady", 0, "a.py", 1):
                spend(int(sys.argv[1]) ** 2)
    """)
    cli("run", "-o", "old", "--repeat", 2, program, 10)
    cli("run", "-o", "new", "--repeat", 2, program, 40)
    for path in Path().glob("*/repeat-*/run.json"):  # the loop's real times follow the load
        steady = {"reference": {"mean_ns": 1000, "min_ns": 1000}}
        path.write_text(json.dumps(json.loads(path.read_text()) | steady))
    cli("report", "old", "-o", "baseline.json")
    done = cli("diff", "baseline.json", "new", "--fail-above", "10%", "--format", "json")
    data = json.loads(done.stdout)
    assert (done.returncode, data["old"]["runs"], data["verdict"]) == (1, 2, "regressed")
    assert [(r["name"], r["change"], r["past_limit"]) for r in data["rows"]] == [
        ("k", 3, True),
        ("steady", 0, False),
    ]
    assert "Regression" in done.stderr

    reader, writer = os.pipe()
    os.close(reader)
    options = {"capture_output": False, "stdout": writer}
    assert cli("diff", "old", "new", "--fail-above", 10, **options).returncode == 1
    os.close(writer)


def test_only_a_change_past_both_the_threshold_and_the_noise_fails(diff):
    old = series(100, 101, 99, 100, 102)
    done = diff(old, series(130, 131, 129, 130, 133))
    assert (done.returncode, "WORSE" in done.text) == (1, True)
    assert "k 100 ms 130 ms +30.0%" in done.text
    assert diff(old, series(130, 131, 129, 130, 133), gate=()).returncode == 0
    assert verdict(old, series(130, 131, 129, 130, 133), limit=40) == "passed"
    assert judged(old, series(50, 51, 50, 49, 50))["rows"][0]["verdict"] == "better"
    assert not judged(old, old | {"meta": {"command": ["/env/python3", "a.py"]}})["findings"]
    assert judged(old, old)["rows"][0]["verdict"] == "same"
    done = diff(series(100, 160, 110, 150, 95), series(130, 170, 120, 165, 140))
    assert (done.returncode, "Cannot tell" in done.text) == (0, True)


def test_one_disturbed_repeat_neither_raises_an_alarm_nor_hides_one():
    assert verdict(series(100, 101, 99, 100, 102), series(100, 101, 900, 100, 99)) == "passed"
    assert verdict(series(100, 101, 900, 100, 99), series(130, 131, 129, 130, 133)) == "regressed"


def test_a_machine_that_got_slower_between_the_batches_is_no_regression():
    old, times = series(100, 101, 99, 100, 102), (150, 151, 149, 150, 153)
    result = judged(old, series(*times, reference=1500))
    assert (result["verdict"], result["findings"][0]["code"]) == ("unsure", "drift")
    assert verdict(old, series(*(2 * ms for ms in times), reference=1500)) == "regressed"
    new = series(*times)
    for one, reference in zip(new["repeats"], (500, 600, 1000, 1700, 2000), strict=True):
        one["reference_ns"] = reference
    assert verdict(old, new) == "regressed"  # the loop scattered, but the row did not


def test_noise_in_many_rows_seldom_alarms_and_a_doubled_row_always_does():
    generator = random.Random(1)

    def batch(factor=1):
        def time(number):
            interrupted = 1 + 3 * generator.random() * (generator.random() < 0.02)
            return 100 * generator.lognormvariate(0, 0.06) * interrupted * (1 if number else factor)

        return series(*([row(time(n), f"k{n}") for n in range(20)] for _ in range(8)))

    assert sum(verdict(batch(), batch(), limit=0) == "regressed" for _ in range(60)) <= 3
    for _ in range(20):
        first = judged(batch(), batch(2))["rows"][0]
        assert (first["name"], first["past_limit"]) == ("k0", True)


def test_the_calls_show_a_regression_that_interruptions_hide_in_the_totals():
    def busy(call_ms, *totals):
        times = {"min_ns": call_ms * MS, "p50_ns": call_ms * MS}
        return series(*([row(ms, calls=20, **times)] for ms in totals))

    old = busy(1, 40, 90, 30, 70, 100)
    (found,) = judged(old, busy(2, 45, 80, 50, 60, 90))["rows"]
    assert (found["past_limit"], found["evidence"]) == (True, "calls")
    assert found["change_by_calls"] == pytest.approx(1)
    assert verdict(old, busy(1, 90, 150, 100, 200, 170)) == "unsure"
    for call_ms, expected in ((1, "regressed"), (0.8, "unsure")):  # on a core 1.6 times as slow
        new = busy(call_ms, 45, 80, 50, 60, 90)
        for one in new["repeats"]:
            one["reference_ns"] = one["reference_min_ns"] = 1600
        assert verdict(busy(0.5, 40, 90, 30, 70, 100), new) == expected
    assert verdict(busy(1, *[60] * 5), busy(2, *[60] * 5)) == "passed"  # the tail has gone


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        (row(100), row(400), 1),
        (row(50), row(100), 1),
        (row(10), row(20), 0),  # a few interruptions
        (row(100), row(160), 0),
        (row(100), row(100), 0),
        (row(0.5), row(4), 0),  # one interruption
        (row(100, calls=20), row(200, calls=20), 1),
        (row(100, calls=20), row(160, calls=20), 0),
        (row(100, calls=20), row(400, calls=20, min_ns=5 * MS, p50_ns=5 * MS), 0),
        (row(100, calls=20), row(900, calls=20, min_ns=5 * MS, p50_ns=5 * MS), 1),
    ],
)
def test_single_runs_fail_only_on_a_large_change_and_otherwise_say_so(old, new, status, diff):
    done = diff(single(old), single(new))
    assert (done.returncode, "--repeat 5" in done.text) == (status, not status)


def test_no_number_of_repeats_is_advised_for_a_threshold_that_times_cannot_meet(diff):
    steady = series(*[100] * 5)
    done = diff(steady, steady, gate=("--fail-above", "0"))
    assert (done.returncode, "under 3%" in done.text, "more repeats" in done.text) == (
        0,
        True,
        False,
    )
    assert verdict(steady, steady, limit=3) == verdict(steady, steady, "calls", 0) == "passed"
    assert verdict(steady, series(*[104] * 5), limit=0) == "regressed"


def test_an_edit_to_the_plain_figures_of_a_repeated_baseline_counts():
    def baseline():
        data = series(100, 102, 104)
        for one in (data, *data["repeats"]):
            one["memory"] = [{"space": "Host", "peak_bytes": 800}]
        return data

    assert not judged(baseline(), baseline())["findings"]
    halved = baseline() | {"rows": [row(50)], "memory": [{"space": "Host", "peak_bytes": 400}]}
    for metric, old in (("total", 51 * MS), ("peak", 400)):
        result = judged(halved, baseline(), metric)
        assert (result["verdict"], result["old"]["runs"]) == ("regressed", 3)
        assert result["rows"][0]["old"] == pytest.approx(old, rel=0.001)
        assert [found["code"] for found in result["findings"]] == ["edited"]
    result = judged(baseline() | {"rows": [row(100, "renamed")]}, single(row(100, "renamed")))
    assert (result["old"]["runs"], result["removed"]) == (1, [])
    assert [found["code"] for found in result["findings"]] == ["edited"]


def test_small_rows_cannot_fail_unless_they_are_named(diff):
    old, new = (series(*[[row(1000, "big"), row(ms, "a[i]")]] * 3) for ms in (1, 5))
    assert (diff(old, new).returncode, "1 too small" in diff(old, new).text) == (0, True)
    assert [diff(old, new, "--only", name).returncode for name in ("a[i]", "a*", "b*")] == [1, 1, 0]
    assert verdict(series(0.01, 0.01), series(0.05, 0.05)) == "unsure"


def test_each_metric_reads_its_own_figure(diff):
    old, new = (
        single(
            row(n, calls=2 * n, self_ns=3 * n, p50_ns=4 * n, device_ns=5 * n, device_calls=2 * n),
            memory=[{"space": "Host", "peak_bytes": 6 * n}],
        )
        for n in (10, 11)
    )
    units = {"total": MS, "calls": 2, "self": 3, "p50_ns": 4, "device": 5, "peak-bytes": 6}
    for metric, unit in units.items():
        (found,) = json.loads(diff(old, new, "--metric", metric, "--format=json").stdout)["rows"]
        assert (found["old"], found["new"]) == (10 * unit, 11 * unit)
    for metric in ("calls", "peak"):  # exact, even from single runs
        assert [verdict(old, new, metric, limit) for limit in (9.9, 10)] == ["regressed", "passed"]
    old, new = (series(*([row(1, calls=n)] for n in runs)) for runs in ((10, 20), (15, 25)))
    assert verdict(old, new, "calls") == "unsure"


def test_rows_added_and_removed_are_listed_as_text(diff):
    odd = "\x1b[2J[/x]\n\ud800"
    old, new = single(row(5), row(7, "gone")), single(row(5), row(9, odd), row(1, kind="compile"))
    done = diff(old, new)
    assert (done.returncode, "\x1b" in done.stdout) == (0, False)
    assert "[2J[/x]" in done.text.partition("Added")[2]
    assert "Removed gone 7.00 ms" in done.text
    assert [one["name"] for one in judged(old, new)["added"]] == [odd]


TIMED = {"calls": 10, "device_ns": 100 * MS, "device_calls": 10}


@pytest.mark.parametrize(
    ("new", "metric", "status", "words"),
    [
        (single(row(9), complete=False), "total", 2, "1.json is incomplete"),
        (single(row(9), meta={"exit_status": 3}), "total", 2, "exit status 3"),
        (single(row(9, "other")), "total", 2, "nothing was compared"),
        (single(row(9), row(9, "j", **TIMED)), "device", 2, "Only one side"),
        (single(row(9), meta={"command": ["python", "b.py"]}), "total", 0, "python b.py now"),
        (single(row(9), meta={"hosts": ["other"]}), "total", 0, "other now"),
        (single(row(9), samples=[{}]), "total", 0, "off before, and on now"),
        (single(row(9), processes=4), "total", 0, "4 now"),
        (single(row(9, threads=4)), "total", 0, "(1 before, and 4 now)"),
        (single(row(9)), "total", 0, "--metric device"),
        (single(row(9, **TIMED | {"device_calls": 2})), "device", 1, "Only some calls"),
    ],
)
def test_what_spoils_a_comparison_never_passes_silently(new, metric, status, words, diff):
    old = single(row(9, **TIMED))
    done = diff(old, new, "--metric", metric)
    assert (done.returncode, words in done.text) == (status, True)
    assert words in diff(old, new, "--metric", metric, "--format", "json").stderr


def test_a_request_that_compares_nothing_is_an_error(diff):
    run = single(row(5, "solver.step"), row(5, "gpu", **TIMED))
    for flags, words in [
        (["--only", "gpu", "--only", "step"], 'mean "solver.step"'),
        (["--only", "sol*", "--metric", "device"], "no row that --only matches"),
        (["--metric", "peak"], "--memory"),
        (["--metric", "speed"], "total"),
        (["--fail-above", "nan"], "percentage"),
        (["--fail-above=-1"], "percentage"),
    ]:
        assert_one_line_error(diff(run, run, *flags), words)
    assert_one_line_error(diff(run, single(row(5)), "--metric", "device"), "1.json", "device time")
    assert_one_line_error(diff(run, single()), "no rows")
    assert_one_line_error(diff(run, "missing"), "missing")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_baseline_reads_the_same_however_it_was_saved(encoding, diff):
    old, new = (series(*[[row(ms, "解く")]] * 3) for ms in (10, 20))
    text = json.dumps(old, indent=4, ensure_ascii=False).replace("\n", "\r\n")
    assert diff(text.encode(encoding), new) == diff(old, new)


@pytest.mark.parametrize(
    ("content", "words"),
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
def test_a_file_that_is_no_summary_is_a_one_line_error(content, words, diff):
    assert_one_line_error(diff(content, single(row(1))), "0.json", words)


@given(st.data(), st.sampled_from([None, 0, -1, 1.5, 10**38, 10**400, "x", [], [1], {}, True]))
def test_no_value_in_a_baseline_causes_a_traceback(diff, data, value):
    good = series(*[[row(9, **TIMED)] for _ in range(2)])
    bad = copy.deepcopy(good)
    holder = data.draw(st.sampled_from([bad, bad["meta"], *bad["repeats"], *bad["rows"]]))
    holder[data.draw(st.sampled_from([*holder, "narrowing", "memory", "findings"]))] = value
    metric = data.draw(st.sampled_from(["total", "self", "p50", "device", "calls"]))
    done = diff(*data.draw(st.permutations([good, bad])), "--metric", metric)
    assert done.stdout or (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_both_sides_are_narrowed_alike(clock, diff):
    for path, first_ms in (("old", 10), ("new", 500)):
        with recorded(path):
            for ms in (first_ms, 10, 10):
                with kprof.region("step"):
                    clock.advance(ms)
    flags = ("--within", "step", "--skip-first", "1")
    assert [diff("old", "new", *some).returncode for some in ((), flags)] == [1, 0]
    part = kprof.load("old").summary(within="step", skip_first=1).to_dict()
    assert "step 20.0 ms 20.0 ms" in diff(part, "new", *flags).text
    assert_one_line_error(diff(part, "new"), "--within step --skip-first 1")
    assert_one_line_error(diff(single(row(1)), "new", *flags), "only a trace can be narrowed")
    assert_one_line_error(diff("old", "new", "--within", "stop"), 'mean "step"')


def test_students_t_agrees_with_the_tables():
    table = {(0.025, 1): 12.706, (0.025, 2): 4.303, (0.005, 5): 4.032, (0.001, 10): 4.144}
    for (risk, freedom), value in table.items():
        assert students_t(risk, freedom) == pytest.approx(value, abs=0.001)
