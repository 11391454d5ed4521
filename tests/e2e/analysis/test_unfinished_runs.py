"""Reports of runs that were killed, are still going, outlive their program, or stop recording."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from kprof.analysis.summary.build import summarize
from kprof.live.plain import describe
from kprof.live.status import state
from kprof.report.canvas import Canvas
from kprof.tracefile.directory.folder import read_manifest
from kprof.tracefile.directory.pids import is_running
from kprof.tracefile.header import MAX_TIME_NS, read_header
from kprof.tracefile.read.run import open_run
from support.export_helpers import exported
from support.helpers import MS, Result, c_engine_only, only_file, recorded


@contextlib.contextmanager
def running(*arguments):
    """Start `kprof run`, and yield once the program has printed a line. Then kill the group."""
    command = [sys.executable, "-m", "kprof", "run", "-o", "t", "--no-lines", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as launcher:
        try:
            launcher.stdout.readline()
            yield launcher
        finally:
            os.killpg(launcher.pid, signal.SIGKILL)
    wait_until_ended(read_manifest("t/run.json")["pid"])


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_heartbeat_after(time_ns):
    wait_until(lambda: (read_header(only_file("t")).heartbeat_ns or 0) > time_ns)


def wait_until_ended(pid):
    wait_until(lambda: not is_running(pid, MAX_TIME_NS))


@pytest.mark.parametrize(
    "activity",
    [
        "time.sleep(600)",
        "ctypes.PyDLL(None).sleep(600)",  # compiled code that holds the GIL
        pytest.param("while True: pass", marks=pytest.mark.slow),
    ],
)
def test_a_run_is_reported_up_to_now_and_after_a_kill_up_to_its_heartbeat(
    activity, script, run_main
):
    name = script(f"""
        import ctypes, time, kprof
        with kprof.region("solve"):
            print(flush=True)
            {activity}
    """)
    with running(name):
        ready_ns = time.monotonic_ns()
        wait_for_heartbeat_after(ready_ns + 200 * MS)
        elapsed_ns = time.monotonic_ns() - ready_ns
        for result in (Result("t"), Result(only_file("t"))):
            assert (result["running"], result["complete"]) == (True, False)
            assert result.codes == ["still-running"]
            assert result.row("solve")["total_ns"] >= elapsed_ns
        for command in ("report", "events"):
            done = run_main(command, "t")
            text = done.stdout + done.stderr
            assert "still running" in text and "killed" not in text

    result, heartbeat_ns = Result("t"), read_header(only_file("t")).heartbeat_ns
    assert (result["running"], result.codes) == (False, ["killed", "unfinished"])
    assert result["wall_ns"] == heartbeat_ns - read_manifest("t/run.json")["start_ns"]
    assert result.row("solve")["total_ns"] > 200 * MS
    assert result.row("solve")["total_ns"] + result["untracked_ns"] == result["wall_ns"]
    assert result.trace.spans()["duration_ns"].tolist() == [result.row("solve")["total_ns"]]


def test_a_killed_command_that_has_no_file_is_timed_by_the_manifest():
    with running("--", "sh", "-c", "echo; sleep 600"):
        wait_until(lambda: "heartbeat_ns" in read_manifest("t/run.json"))
        assert Result("t").codes == ["still-running"]
    manifest, result = read_manifest("t/run.json"), Result("t")
    assert result["wall_ns"] == manifest["heartbeat_ns"] - manifest["start_ns"] > 0
    assert result.codes == ["killed"]


def test_a_recording_that_is_read_inside_its_block_is_running():
    with kprof.record(auto=False) as recording, kprof.region("open"):
        result = Result(recording)
        assert result.trace.spans()["unfinished"].tolist() == [True]
    assert (result["running"], result.codes) == (True, ["still-running"])
    assert result.row("open")["total_ns"] > 0
    assert (Result(recording)["running"], Result(recording).codes) == (False, [])


def test_the_viewer_shows_no_hang_once_the_file_is_full(script):
    name = script("""
        import time, kprof
        with kprof.region("quick"):
            for _ in range(2000):
                kprof.fence("f")
        print(flush=True)
        time.sleep(600)
    """)
    with running("--max-size", "32K", name) as launcher:
        notice = launcher.stderr.readline()
        assert "is not recorded from here on: the size limit was reached" in notice
        wait_for_heartbeat_after(time.monotonic_ns())
        analysis = LiveAnalysis("t")
        analysis.read()
        snapshot = analysis.snapshot()
    status = describe(snapshot, Canvas())
    assert "running, not recorded since" in status and "; in " not in status
    snapshot.summary["wall_ns"] += 5_000 * MS  # as when the command goes on after Python has ended
    assert state(snapshot)[0] in status
    assert snapshot.summary["running"] and snapshot.summary["unrecorded_ns"] > 0
    assert "(not recorded)" in str(kprof.load("t").summary())
    assert [mark.name for mark in exported("chrome").marks] == ["(recording stopped)"]


@pytest.mark.parametrize("stderr", ["a broken pipe", "a file of the program's"])
def test_the_notice_of_a_full_file_does_not_harm_the_program(stderr, script, python):
    name = script(f"""
        import os, signal, kprof
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        os.close(reader)
        with kprof.record("t", auto=False, max_size="16K"):
            if {stderr != "a broken pipe"}:
                import sys
                sys.stderr.close()
                os.dup2(os.open("data", os.O_WRONLY | os.O_CREAT), 2)
            for _ in range(1000):
                kprof.fence("f")
    """)
    Path("data").touch()
    assert (python(name).returncode, Path("data").read_text()) == (0, "")
    assert Result("t").codes[0] == "dropped"


@c_engine_only
def test_a_file_that_only_samples_have_filled_keeps_its_events_and_says_so(script, cli):
    name = script("""
        import glob, kprof
        from kprof.tracefile.header import read_header
        with kprof.region("all"):
            while not read_header(glob.glob("t/*.kpt")[0]).is_full:
                sum(range(100_000))
    """)
    done = cli("run", "-o", "t", "--max-size", "16K", "--rate", "1000", name)
    result = Result("t")
    assert (result.calls, result["unrecorded_ns"], result["complete"]) == ({"all": 1}, 0, False)
    assert "Sampling stopped at" in result["findings"][0]["message"]
    assert done.stderr.count("is not recorded from here on") <= 1


@pytest.mark.parametrize(
    ("limit", "advice"), [("RLIMIT_FSIZE", "ulimit -f"), ("RLIMIT_NOFILE", "ulimit -n")]
)
def test_a_worker_that_cannot_create_its_file_makes_the_trace_incomplete(
    limit, advice, script, python
):
    name = script(f"""
        import os, resource, kprof
        with kprof.record("t", auto=False):
            if not (pid := os.fork()):
                resource.setrlimit(resource.{limit}, (0, 0))
                kprof.fence("lost")
                kprof.fence("lost")
                os._exit(0)
            os.wait()
        print(pid)
    """)
    done = python(name)
    worker = f"process {done.stdout.strip()}"
    (notice,) = done.stderr.splitlines()
    (finding,) = Result("t")["findings"]
    assert all(worker in text and advice in text for text in (notice, finding["message"]))
    assert not Result("t")["complete"]
    with recorded("t", force=True) as result:
        pass
    assert result["complete"]


def test_when_address_space_runs_out_the_cause_is_named_and_live_memory_is_unknown(script, python):
    name = script("""
        import resource, kprof
        from kprof.core.detailed_events import emit_allocation, emit_deallocation
        block = kprof.events.AllocDescriptor("Host", "freed later", 16, 8000)
        with kprof.record("t", auto=False):
            token = emit_allocation(block)
            unlimited = resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(resource.RLIMIT_AS, (0, unlimited[1]))
            for _ in range(1000):
                kprof.fence("f")
            resource.setrlimit(resource.RLIMIT_AS, unlimited)
            emit_deallocation(block, token)
    """)
    done = python(name)
    assert (done.returncode, done.stderr.count("ulimit -v")) == (0, 1), done.stderr
    result = Result("t")
    assert "ulimit -v" in result["findings"][0]["message"]
    assert (result["memory"][0]["peak_bytes"], result["memory"][0]["live_bytes"]) == (8000, None)
    text = " ".join(str(result.trace.summary()).split())
    assert "alive at the end is unknown" in text and "disk" not in text


@pytest.mark.parametrize(("ending", "codes"), [("pass", []), ("os._exit(0)", ["killed"])])
def test_a_program_that_execs_itself_is_one_main_process(ending, codes, script, cli):
    name = script(f"""
        import os, sys, kprof
        with kprof.kernel("work"):
            pass
        if not sys.argv[1:]:
            os.execv(sys.executable, [sys.executable, __file__, "again"])
        {ending}
    """)
    cli("run", "-o", "t", "--no-lines", name)
    result = Result("t")
    (process,), row = result["meta"]["processes"], result.row("work")
    assert (result["processes"], process["worker"], result.codes) == (1, False, codes)
    assert (row["calls"], row["per_process_ns"]) == (2, [row["total_ns"]])
    assert result["untracked_ns"] == result["wall_ns"] - row["total_ns"]


def test_an_exec_that_emits_nothing_still_ends_and_gathers_the_trace(script, python):
    name = script("""
        import os, sys, kprof
        kprof.fence("f")
        os.execv(sys.executable, [sys.executable, "-c", "import kprof"])
    """)
    done = python(name, env={"KPROF_OUTPUT": "t", "KPROF_LOCAL_DIR": "disk"})
    assert (done.stderr, Result("t").codes, os.listdir("disk")) == ("", [], [])


DAEMON = """
    import os, sys, kprof
    if pid := os.fork():
        sys.exit(print(pid))
    os.setsid()
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    open("go").read()
    kprof.fence("late")
"""


@pytest.mark.parametrize("staged", [False, True])
def test_a_daemon_that_has_no_file_yet_is_named(staged, script, cli):
    os.mkfifo("go")
    done = cli("run", "-o", "t", "--local-dir", "disk" if staged else "off", script(DAEMON))
    pid = int(done.stdout)
    try:
        before, opened_early = Result("t"), open_run("t")
    finally:
        Path("go").write_text("")
    wait_until_ended(pid)
    after = Result("t")
    assert f"process {pid}" in " ".join(done.stderr.split()) and not before["complete"]
    if staged:  # what it recorded after the files were gathered is lost
        assert (after.codes, after.calls) == (["damaged"], {})
    else:
        assert (before.codes, before["findings"][0]["data"]) == (["still-running"], {"pids": [pid]})
        assert (after["complete"], after["running"], after.calls) == (True, False, {"late": 1})
        # The daemon made its file, and ended, between the opening of the trace and its analysis.
        assert [row["name"] for row in summarize(opened_early)["rows"]] == ["late"]


def test_a_program_that_replaces_the_clocks_is_timed_by_the_real_one(script, python):
    name = script("""
        import sys, time, kprof
        names = ("time_ns", "monotonic_ns", "perf_counter_ns")
        clocks = [getattr(time, name) for name in names]
        with kprof.record(auto=False):  # this loads the modules that read a clock
            pass
        # As freezegun does, replace every module's own references too.
        for module in list(sys.modules.values()):
            for name, value in list(vars(module).items()):
                if any(value is clock for clock in clocks):
                    setattr(module, name, lambda: 10**18)
        with kprof.record("t", auto=False), kprof.region("nap"):
            time.sleep(0.01)
    """)
    started_ns = time.monotonic_ns()
    assert python(name).stderr == ""
    result = Result("t")
    assert 10 * MS <= result.row("nap")["total_ns"] <= result["wall_ns"]
    assert result["wall_ns"] < time.monotonic_ns() - started_ns
