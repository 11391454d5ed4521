"""`force` replaces the trace of a run that has ended, even on a full disk, and no other."""

import contextlib
import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import kprof
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import claim, host, in_use, staging
from kprof.tracefile.directory.claim import Claim
from support import forged, rank_helpers
from support.helpers import Result, assert_one_line_error

set_rank = rank_helpers.set_rank  # a fixture
IN_USE = "another run.* is still using"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def this_host():
    return {"host": host.host_name(), "clock_domain": host.clock_domain()}


def launch(folder, pid, **entries):
    """Leave the manifest of a launcher that has started the program `pid`, and was then killed."""
    launcher = Claim(folder, False, "")
    launcher.update(pid=pid, start_ns=time.monotonic_ns(), **this_host() | entries)
    launcher.unlock()


@pytest.fixture
def dead_pid():
    with subprocess.Popen(["true"]) as process:
        return process.pid


def test_a_running_launcher_keeps_its_trace_and_reports_its_own_data(script, run_main):
    name = script("""
        import kprof
        kprof.mark("first run")
        print(flush=True)
        input()
    """)
    command = [sys.executable, "-m", "kprof", "run", "--no-lines", "-o", "t", name]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as first:
        first.stdout.readline()
        for flags in (["--force"], ["--force", "--repeat", "2"], []):
            assert_one_line_error(run_main("run", *flags, "-o", "t", name), "still using t", "pid")
        with pytest.raises(kprof.TraceError, match=IN_USE), kprof.record("t", force=True):
            pass
        _, report = first.communicate("\n")
    assert first.returncode == 0 and "first run" in report
    assert run_main("run", "--force", "-o", "t", "--", "true").returncode == 0


def test_an_open_recording_keeps_its_trace():
    with kprof.record("t", auto=False):
        kprof.mark("outer")
        with pytest.raises(kprof.TraceError, match=f"pid {os.getpid()}"):
            kprof.record("t", force=True).__enter__()
    assert [mark["name"] for mark in Result("t")["marks"]] == ["outer"]
    with kprof.record("t", auto=False, force=True):
        pass
    assert not Result("t")["marks"]


@pytest.mark.parametrize("as_rank", [False, True])
def test_a_launcher_holds_its_folder_while_no_program_runs(as_rank, set_rank):
    first = Claim("t", False, "")  # as before the program starts, and during the report
    if as_rank:
        set_rank(0, 2, "job")
    with pytest.raises(kprof.TraceError, match=IN_USE):
        Claim("t", True, "")
    first.unlock()
    Claim("t", True, "")


@pytest.mark.parametrize("folder", ["t", "t/repeat-1"])
def test_a_program_that_outlives_its_launcher_keeps_its_trace(folder):
    if folder != "t":
        Claim("t", False, "").update(repeats=2)
    launch(folder, os.getpid())
    before = contents("t")
    with pytest.raises(kprof.TraceError, match=IN_USE):
        Claim("t", True, "")
    assert contents("t") == before


@pytest.mark.parametrize(("rank", "job"), [(0, "new"), (1, "new"), (1, None)])
def test_no_rank_replaces_a_job_that_has_a_rank_running(rank, job, set_rank, dead_pid):
    for old_rank, pid in enumerate((dead_pid, os.getpid())):
        set_rank(old_rank, 2, job and "old")
        launch("t", pid)
    set_rank(rank, 2, job)
    with pytest.raises(kprof.TraceError, match=IN_USE):
        Claim("t", True, "")


def test_running_ranks_of_the_same_job_do_not_stop_the_next(set_rank, dead_pid):
    for rank in range(2):
        set_rank(rank, 2, "old")
        launch("t", dead_pid)
    for rank in range(2):
        set_rank(rank, 2, "new")
        Claim("t", True, "").update(pid=os.getpid(), start_ns=time.monotonic_ns(), **this_host())
    assert all(str(os.getpid()) in text.decode() for text in contents("t").values())


@pytest.mark.parametrize("case", ["killed", "pid reused", "rebooted", "only a worker is left"])
def test_a_dead_runs_trace_is_replaced(case, dead_pid):
    pid = dead_pid if case == "killed" else os.getpid()
    start_ns = 0 if case == "pid reused" else time.monotonic_ns()
    meta = this_host() | ({"clock_domain": "an earlier boot"} if case == "rebooted" else {})
    path = forged.File("t", pid, start_ns, "worker" in case, **meta).end(fmt.RUNNING)
    Claim("t", True, "")
    assert not path.exists()


@pytest.mark.parametrize(("age_seconds", "is_running"), [(0, True), (60, False)])
def test_another_hosts_run_is_judged_by_its_heartbeat(age_seconds, is_running, monkeypatch):
    times = {"start_ns": 0, "start_unix_ns": 10**18, "heartbeat_ns": 100 * 10**9}
    Claim("t", False, "").update(pid=1, host="elsewhere", **times)
    monkeypatch.setattr(in_use.clock, "unix_ns", lambda: 10**18 + (100 + age_seconds) * 10**9)
    with pytest.raises(kprof.TraceError, match=IN_USE) if is_running else contextlib.nullcontext():
        Claim("t", True, "")
    assert ("elsewhere" in Path("t/run.json").read_text()) == is_running


def test_replacing_what_another_host_has_not_gathered_gives_a_notice(monkeypatch, capsys):
    Claim("t", False, "")
    staging.begin("t", None, "scratch")
    monkeypatch.setattr(host, "host_name", lambda: "another")
    Claim("t", True, "")
    assert "cannot check whether that run has ended" in capsys.readouterr().err


@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("folder", ["t", "t/repeat-1"])
def test_a_trace_that_fills_the_disk_is_replaced(error, folder, monkeypatch):
    Claim("t", False, "").update(repeats=2 * (folder != "t"))
    forged.plain(folder)
    Path("t/notes.txt").write_text("mine")
    real_dump = claim.json.dump

    def dump_if_there_is_room(*args):
        if any(Path("t").rglob("*.kpt")):
            raise OSError(error, os.strerror(error))
        real_dump(*args)

    monkeypatch.setattr(claim.json, "dump", dump_if_there_is_room)
    with pytest.raises(kprof.TraceError, match="already holds a trace"):
        Claim("t", False, "")
    Claim("t", True, "")
    assert sorted(os.listdir("t")) == ["notes.txt", "run.json"]
