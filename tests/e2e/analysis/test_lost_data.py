"""What reports and exports show when a program is killed, fills its file, or loses a file."""

import csv
import io
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import kprof
from support.export_helpers import FORMATS, exported
from support.helpers import Result, only_file
from support.reading_helpers import events_and_warnings


@pytest.fixture(scope="module")
def two_process_trace(tmp_path_factory):
    """The trace of a program that forks once. Tests must copy it before they change it."""
    folder = tmp_path_factory.mktemp("forking")
    program = "import os, kprof; kprof.fence('f'); os.fork() and os.wait(); kprof.fence('f')"
    (folder / "script.py").write_text(program)
    command = [sys.executable, "-m", "kprof", "run", "-o", "t", "script.py"]
    subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=300)
    return folder / "t"


@pytest.mark.parametrize(
    ("death", "status", "words"),
    [
        ("os._exit(0)", 0, "os._exit"),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, "SIGKILL"),
        ("ctypes.string_at(0)", -signal.SIGSEGV, "SIGSEGV"),
    ],
)
def test_a_killed_program_loses_nothing_that_it_emitted(death, status, words, script, cli):
    name = script(f"""
        import ctypes, os, resource, kprof
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in range(101):
            with kprof.kernel("k"):
                if number == 100:
                    {death}
    """)
    done = cli("run", "-o", "t", name)
    assert done.returncode == status
    assert words in done.stderr
    for result in (Result("t"), Result(only_file("t"))):
        row = result.row("k")
        assert (row["calls"], row["unfinished"], result["complete"]) == (100, 1, False)


@pytest.mark.parametrize("cause", ["size limit", "could not grow"])
def test_when_the_file_is_full_the_program_continues_and_every_view_shows_the_loss(
    cause, script, cli, run_main
):
    name = script(f"""
        import resource, signal, kprof
        if {cause != "size limit"}:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with kprof.region("all"):
            for _ in range(5000):
                with kprof.kernel("k"):
                    kprof.mark("m")
        print("finished")
    """)
    done = cli("run", "-o", "t", "--max-size", "48K" if cause == "size limit" else "1G", name)
    assert (done.returncode, done.stdout) == (0, "finished\n")
    assert 40_000 < only_file("t").stat().st_size <= 50_000

    result, (kept, messages) = Result("t"), events_and_warnings("t")
    dropped = result["dropped_events"]
    assert (len(kept) + dropped, result["complete"]) == (15002, False)
    assert "unbalanced" not in result.codes
    assert cause in messages[0]
    as_csv = run_main("report", "t", "--format", "csv")
    assert {row["dropped_events"] for row in csv.DictReader(io.StringIO(as_csv.stdout))} == {
        str(dropped)
    }
    for text in (done.stderr, as_csv.stderr, run_main("events", "t").stderr):
        assert f"{dropped:,} events were dropped" in text


@pytest.mark.parametrize("damage", ["garble", "delete", "manifest"])
def test_one_bad_file_among_many_is_named_and_the_rest_are_read(damage, two_process_trace):
    shutil.copytree(two_process_trace, "t")
    path = Path("t/run.json") if damage == "manifest" else next(Path("t").glob("*.kpt"))
    if damage == "delete":
        path.unlink()
    else:
        path.write_bytes(b"garbled")
    result = Result("t")
    assert (result["complete"], result.codes, list(result.calls)) == (False, ["damaged"], ["f"])
    expected = "1 of the 2 files" if damage == "delete" else path.name
    assert expected in result["findings"][0]["message"]


@pytest.mark.parametrize("loss", ["killed", "dropped", "cut"])
def test_lost_data_shows_on_stderr_and_inside_every_export(loss, script, cli, capfd):
    name = script(f"""
        import os, kprof
        with kprof.region("open"):
            for _ in range(5000):
                kprof.fence("f")
            if {loss == "killed"}:
                os.kill(os.getpid(), 9)
    """)
    if loss == "killed":
        cli("run", "--no-auto", "-o", "t", name)
    else:
        with kprof.record("t", auto=False, max_size="48k" if loss == "dropped" else "1G"):
            runpy.run_path(name)
    if loss == "cut":
        os.truncate(only_file("t"), 30_000)
    calls = sum(row["calls"] + row["unfinished"] for row in Result("t")["rows"])
    capfd.readouterr()
    for format_name in FORMATS:
        result = exported(format_name)
        assert loss in result.notice and loss in capfd.readouterr().err
        assert len(result.slices) == calls
        if format_name == "speedscope":
            track = result.slices[0].track
            assert "INCOMPLETE" in track and "unfinished" in track
        else:
            assert result.args["open"] == {"unfinished": True}
