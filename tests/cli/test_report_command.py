"""`kprof report`: its text, its formats, and what it prints on a terminal."""

import contextlib
import csv
import gc
import io
import json
import os
import pty
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from rich.cells import cell_len

import kprof
from kprof.cli import main, terminal
from kprof.cli.report import read_summary
from support.awkward import SHORT
from support.cli_helpers import record_awkward_names, record_solver
from support.helpers import assert_one_line_error, only_file, recorded
from support.terminal_helpers import read_until_closed


@pytest.fixture
def solver(clock):
    record_solver(clock)


@pytest.fixture
def awkward():
    record_awkward_names()


@pytest.fixture
def report_on_terminal(monkeypatch):
    """A function that runs `kprof report t` on a pseudo-terminal, and returns what it printed."""

    def run(*flags, **variables):
        for name, value in {"TERM": "xterm", **variables}.items():
            monkeypatch.setenv(name, value)
        master, slave = pty.openpty()
        with ThreadPoolExecutor(1) as pool:
            output = pool.submit(read_until_closed, master)
            with (
                open(slave, "w", encoding="utf-8") as stream,
                contextlib.redirect_stdout(stream),
                contextlib.redirect_stderr(stream),
            ):
                status = main(["report", "t", *flags])
        os.close(master)
        assert status == 0
        return output.result().decode().replace("\r\n", "\n")

    return run


def report_lines(run_main, *flags):
    report = run_main("report", "t", *flags).stdout
    return re.sub(r"cli_helpers.py:\d+", "cli_helpers.py:NN", report).splitlines()[1:]


def test_the_default_report(solver, run_main):
    assert report_lines(run_main) == [
        "100 ms wall",
        "",
        "Where the time went                    calls    total     self  % of wall time",
        "solve                                      1  75.0 ms  10.0 ms  75.0% ███████▌",
        "├ dot  cli_helpers.py:NN                   3  60.0 ms  60.0 ms  60.0% ██████",
        "│   <0.001 GB/s",
        "└ check                                    1  5.00 ms        0   5.0% ▌",
        "  └ a[i]  cli_helpers.py:NN                1  5.00 ms  5.00 ms   5.0% ▌",
        "(untracked)  all other code                   25.0 ms           25.0% ██▌",
        "",
        "Marks: converged (1 time)",
        "",
        "For more: `kprof report TRACE --full`.",
    ]


@pytest.mark.parametrize("flags", [["--full"], ["--top", "5"]])
def test_the_full_report(solver, run_main, flags):
    assert report_lines(run_main, *flags) == [
        "100 ms wall",
        "",
        "Where the time went                    calls    total     self  % of wall time",
        "solve                                      1  75.0 ms  10.0 ms  75.0% ███████▌",
        "├ dot                                      3  60.0 ms  60.0 ms  60.0% ██████",
        "└ check                                    1  5.00 ms        0   5.0% ▌",
        "  └ a[i]                                   1  5.00 ms  5.00 ms   5.0% ▌",
        "(untracked)                                   25.0 ms           25.0% ██▌",
        "",
        "Top kernels                            calls    total per call  % of wall time",
        "dot                                        3  60.0 ms  20.0 ms  60.0% ██████",
        "  cli_helpers.py:NN, reduce, median call 10.0 ms, slowest 40.0 ms",
        "  12.0 kB in all",
        "  <0.001 GB/s",
        "a[i]                                       1  5.00 ms  5.00 ms   5.0% ▌",
        "  cli_helpers.py:NN",
        "",
        "Marks: converged (1 time)",
    ]


@pytest.fixture
def without_gc():
    """Pause the garbage collector, which is slow here because pytest's process has a large heap."""
    gc.disable()
    yield
    gc.enable()


def test_10_000_long_names_give_a_short_report_that_fits(clock, run_main, monkeypatch, without_gc):
    with recorded("t"):
        for number in range(10_000):
            name = f"{'求解.' * (number % 30)}name{number}"
            with kprof.region(name), kprof.kernel(name), kprof.Section(name):
                kprof.mark(name)
                kprof.push_region(name)
                clock.advance(ns=number)
    # The analysis takes seconds, and does not depend on the width or on --top, so do it once.
    summary = read_summary(["t"], for_text=True)
    monkeypatch.setattr("kprof.cli.report.read_summary", lambda *args, **options: summary)
    for columns in (60, 80):
        report = run_main("report", "t", env={"COLUMNS": str(columns)}).stdout
        assert len(report.splitlines()) <= 40
        assert max(map(cell_len, report.splitlines())) <= columns
        assert "name9999" in report
        assert re.search(r"^\(9,99\d more\)", report, re.MULTILINE)
    assert "(9,997 more)" in run_main("report", "t", "--top", "3").stdout


def test_names_cannot_inject_escape_codes_into_a_terminal(awkward, report_on_terminal):
    assert "\x1b[31mred" not in report_on_terminal()
    coloured = report_on_terminal("--full")
    assert "\x1b[" in coloured
    assert "\x1b[31mred" not in coloured
    lines = re.sub(r"\x1b\[[0-9;]*m", "", coloured).splitlines()
    for shown in SHORT.values():
        assert any(line.startswith(shown + "  ") for line in lines)


def test_names_survive_json(awkward, run_main):
    text = run_main("report", "t", "--format", "json").stdout
    assert {row["name"] for row in json.loads(text)["rows"]} == set(SHORT)
    assert text.isascii()
    assert "</" not in text


def test_names_cannot_inject_formulas_into_a_spreadsheet(awkward, run_main):
    assert run_main("report", "t", "-o", "rows.csv").stdout == ""
    table = csv.DictReader(io.StringIO(Path("rows.csv").read_text(encoding="utf-8")))
    assert {row["name"] for row in table} == {*SHORT.values(), "'=1+1"} - {"=1+1"}


@pytest.mark.parametrize("env", [{"TERM": "dumb"}, {"NO_COLOR": "1"}])
def test_no_escape_codes_where_they_are_not_wanted(env, awkward, report_on_terminal):
    report = report_on_terminal(**env)
    assert "Where the time went" in report
    assert "\x1b" not in report


@pytest.mark.parametrize("args", [["report", "--full"], ["report", "--format", "csv"], ["events"]])
def test_an_ascii_stdout_gets_escapes_for_other_characters(args, awkward, run_main):
    with open("out", "w", encoding="ascii") as stream, contextlib.redirect_stdout(stream):
        done = run_main(*args, "t")
    assert (done.returncode, done.stderr) == (0, "")
    output = Path("out").read_text(encoding="utf-8")
    assert output.isascii()
    assert r"\u6c42\u89e3" in output
    assert "\\u258" not in output  # bars have an ASCII form


def test_a_file_gets_the_same_plain_report(awkward, run_main):
    run_main("report", "t", "-o", "report.txt")
    text = Path("report.txt").read_text(encoding="utf-8")
    assert text == run_main("report", "t").stdout
    assert "\x1b" not in text


def test_an_output_that_cannot_or_must_not_be_written_is_refused(solver, run_main):
    done = run_main("report", "t", "-o", "no/such/file")
    assert_one_line_error(done, "cannot write no/such/file")
    for path in (only_file("t"), "t/run.json"):
        assert_one_line_error(run_main("report", "t", "-o", path), "part of a trace")


def test_a_large_trace_gets_a_progress_bar_on_a_terminal_only(
    solver, report_on_terminal, run_main, monkeypatch
):
    assert "Reading the trace" not in report_on_terminal()
    monkeypatch.setattr(terminal, "_PROGRESS_BAR_MIN_BYTES", 0)
    assert "Reading the trace" in report_on_terminal()
    assert run_main("report", "t").stderr == ""
