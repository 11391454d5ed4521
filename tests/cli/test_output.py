import contextlib
import csv
import io
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
from rich.cells import cell_len

import kprof
from kprof.common import units
from kprof.core.backend import engine
from kprof.report.canvas import Canvas
from support.awkward import SHORT
from support.helpers import assert_one_line_error, only_file, recorded


@pytest.fixture
def awkward():
    with recorded("t"):
        for name in SHORT:
            with kprof.kernel(name):
                kprof.mark(name)
                kprof.push_region(name)


@pytest.fixture
def solver(clock):
    with recorded("t"):
        with kprof.region("solve"):
            for ms in (10, 10, 40):
                with kprof.kernel("dot", "reduce", bytes=4000):
                    clock.advance(ms)
            with kprof.region("check"), kprof.kernel("a[i]"):
                clock.advance(5)
                kprof.mark("converged")
            clock.advance(10)
        clock.advance(25)


def on_a_terminal(*args, env=None):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, *args],
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"} | (env or {}),
    )
    os.close(theirs)
    output = b""
    with contextlib.suppress(OSError):
        while piece := os.read(ours, 65536):
            output += piece
    os.close(ours)
    assert process.wait() == 0
    return output.decode().replace("\r\n", "\n")


def test_the_text_report(solver, cli):
    report = re.sub(r"test_output.py:\d+", "PLACE", cli("report", "t").stdout)
    assert report.splitlines()[1:] == [
        "100 ms wall",
        "",
        "Where the time went                    calls    total     self   wall",
        "solve                                      1  75.0 ms  10.0 ms  75.0% ███████▌",
        "├ dot                                      3  60.0 ms  60.0 ms  60.0% ██████",
        "└ check                                    1  5.00 ms        0   5.0% ▌",
        "  └ a[i]                                   1  5.00 ms  5.00 ms   5.0% ▌",
        "(untracked)                                   25.0 ms           25.0% ██▌",
        "",
        "Top kernels                            calls    total     mean   wall",
        "dot                                        3  60.0 ms  20.0 ms  60.0% ██████",
        "  PLACE, reduce, median 10.0 ms, max 40.0 ms, 12.0 kB",
        "  <0.001 GB/s",
        "a[i]                                       1  5.00 ms  5.00 ms   5.0% ▌",
        "  PLACE",
        "",
        "Marks: converged (1)",
    ]


@pytest.mark.parametrize("columns", [60, 80])
def test_10_000_long_names_give_a_short_report_that_fits(columns, clock, cli):
    with recorded("t"):
        for number in range(10_000):
            name = f"{'求解.' * (number % 30)}name{number}"
            with kprof.region(name), kprof.kernel(name), kprof.Section(name):
                kprof.mark(name)
                kprof.push_region(name)
                clock.advance(ns=number)
    report = cli("report", "t", env={"COLUMNS": str(columns)}).stdout
    assert len(report.splitlines()) < 100
    assert max(map(cell_len, report.splitlines())) <= columns
    assert "name9999" in report
    assert "(9,990 more)" in report
    assert "(9,997 more)" in cli("report", "t", "--top", "3").stdout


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


def test_names_stay_text_in_a_terminal(awkward):
    coloured = on_a_terminal("-m", "kprof", "report", "t")
    assert "\x1b[" in coloured
    assert "\x1b[31mred" not in coloured
    lines = re.sub(r"\x1b\[[0-9;]*m", "", coloured).splitlines()
    for shown in SHORT.values():
        assert any(line.startswith(shown + "  ") for line in lines)


def test_names_survive_json(awkward, cli):
    text = cli("report", "t", "--format", "json").stdout
    assert {row["name"] for row in json.loads(text)["rows"]} == set(SHORT)
    assert text.isascii()
    assert "</" not in text


def test_names_stay_text_in_a_spreadsheet(awkward, cli):
    assert cli("report", "t", "-o", "rows.csv").stdout == ""
    table = csv.DictReader(io.StringIO(Path("rows.csv").read_text(encoding="utf-8")))
    assert {row["name"] for row in table} == {*SHORT.values(), "'=1+1"} - {"=1+1"}


@pytest.mark.parametrize("env", [{"TERM": "dumb"}, {"NO_COLOR": "1"}])
def test_no_escape_codes_where_they_are_not_wanted(env, awkward):
    report = on_a_terminal("-m", "kprof", "report", "t", env=env)
    assert "Top kernels" in report
    assert "\x1b" not in report


@pytest.mark.parametrize("args", [["report"], ["report", "--format", "csv"], ["events"]])
def test_ascii_output(args, awkward, cli):
    done = cli(*args, "t", env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.isascii()
    assert r"\u6c42\u89e3" in done.stdout
    assert "\\u258" not in done.stdout  # bars have an ASCII form


def test_a_file_gets_the_same_plain_report(awkward, cli):
    cli("report", "t", "-o", "report.txt")
    text = Path("report.txt").read_text(encoding="utf-8")
    assert text == cli("report", "t").stdout
    assert "\x1b" not in text


def test_an_output_that_cannot_or_must_not_be_written(solver, cli):
    assert_one_line_error(cli("report", "t", "-o", "no/such/file"), "cannot write no/such/file")
    for path in (only_file("t"), "t/run.json"):
        assert_one_line_error(cli("report", "t", "-o", path), "part of a trace")
    with open("/dev/full", "w") as full:
        done = cli("report", "t", capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert_one_line_error(done, "No space left")


@pytest.mark.parametrize("args", [["report"], ["report", "--format", "json"], ["events"]])
def test_a_closed_pipe_is_no_error(args, solver, cli):
    reading, writing = os.pipe()
    os.close(reading)
    done = cli(*args, "t", capture_output=False, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_large_trace_gets_a_progress_bar_on_a_terminal_only(solver, python):
    as_if_large = (
        "from kprof.cli import main, terminal; terminal._PROGRESS_BAR_MIN_BYTES = 0;"
        "main(['report', 't'])"
    )
    assert "Reading the trace" in on_a_terminal("-c", as_if_large)
    assert "Reading the trace" not in on_a_terminal("-m", "kprof", "report", "t")
    assert python("-c", as_if_large).stderr == ""


def test_events_are_listed_with_time_and_nesting(solver, cli):
    lines = cli("events", "t").stdout.splitlines()
    parts = [re.fullmatch(r" *(\S+)  t.{3,}? ( *)(\w+: .*)", line).groups() for line in lines]
    assert [text for *_, text in parts] == [str(event) for event in kprof.load("t").events()]
    assert [len(indent) // 2 for _, indent, _ in parts] == [0, *[1] * 7, 2, 3, 2, 1, 0]
    assert [time for time, *_ in parts][1:3] == ["0.000000000", "0.010000000"]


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
def test_event_filters(filters, expected, solver, cli):
    assert re.findall(r"(\w+)Event: ", cli("events", "t", *filters).stdout) == expected


def test_a_filter_that_is_wrong_or_matches_nothing_says_so(solver, cli):
    assert_one_line_error(cli("events", "t", "--type", "PushRegoin"), "mean PushRegionEvent?")
    assert "no event matches" in cli("events", "t", "--name", "absent").stderr


def test_doctor(cli):
    done = cli("doctor", env={"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "3"})
    facts = {line[:17].strip(): line[17:] for line in done.stdout.splitlines()}
    assert facts["engine"].lower().startswith(engine.NAME)
    assert re.fullmatch(rf"{engine.clock_name()}, [1-9]\d* ns a reading", facts["clock"])
    assert facts["threading layer"] == "workqueue, 3 threads"
    assert not facts["GPU"].startswith("unknown")


def test_doctor_survives_a_library_that_crashes(script, cli):
    script("import os; os._exit(9)", "site/numba.py")
    done = cli("doctor", env={"PYTHONPATH": os.path.abspath("site")})
    assert done.returncode == 0
    assert "GPU              unknown: the check crashed (status 9)" in done.stdout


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
