"""Following a program in another process: `LiveAnalysis`, `kprof view` and `kprof events -f`."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from kprof.analysis.live.follow import LiveAnalysis
from kprof.tracefile.read import follow
from support.helpers import Result, only_file
from support.reading_helpers import read_snapshot, row_of

# For each number that it reads, this program calls that many kernels, and then prints "done".
WORKS_ON_REQUEST = """
    import sys, kprof
    with kprof.region("main"):
        for line in sys.stdin:
            for _ in range(int(line)):
                with kprof.kernel("work"):
                    pass
            print("done", flush=True)
"""


def start_kprof(*args, **options):
    """Start the `kprof` command, with pipes for its output, and do not wait for it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "kprof", *args], **pipes, **options)


class Program:
    """A `kprof` command that is running WORKS_ON_REQUEST."""

    def __init__(self, *command):
        self.process = start_kprof(*command, stdin=subprocess.PIPE, start_new_session=True)

    def work(self, count):
        """Have the program call `count` kernels, and wait until it has."""
        self.process.stdin.write(f"{count}\n")
        self.process.stdin.flush()
        assert self.process.stdout.readline() == "done\n"

    def end(self):
        """Let the program finish, and return what is left of kprof's stderr."""
        return self.process.communicate(timeout=60)[1]


@pytest.fixture
def program(script):
    """A program that is recording into "t", and has called one kernel."""
    program = Program("run", "-o", "t", script(WORKS_ON_REQUEST))
    program.work(1)
    yield program
    if program.process.poll() is None:
        os.killpg(program.process.pid, signal.SIGKILL)
    program.process.__exit__(None, None, None)


def test_totals_stay_exact_beside_busy_threads_and_new_workers(script):
    source = """
        import multiprocessing, threading, kprof
        def spin():
            for _ in range(2500):
                with kprof.region("outer"), kprof.kernel("inner"):
                    pass
        if __name__ == "__main__":
            print(flush=True)
            for start in (threading.Thread, multiprocessing.get_context("fork").Process):
                workers = [start(target=spin) for _ in range(3)]
                [worker.start() for worker in workers]
                [worker.join() for worker in workers]
    """
    with start_kprof("run", "-o", "t", script(source)) as process:
        process.stdout.readline()
        analysis = LiveAnalysis("t")
        while not analysis.done:
            snapshot = read_snapshot(analysis)
            assert all(found["severity"] != "error" for found in snapshot.summary["findings"])
        process.communicate()
    assert (row_of(snapshot, "inner")["calls"], snapshot.summary["processes"]) == (15_000, 4)
    assert snapshot.summary == Result("t").data


def test_a_viewer_that_is_suspended_and_killed_never_blocks_the_program(program):
    with start_kprof("view", "t", "--interval", "0.05") as first:
        assert "kprof: running" in first.stdout.readline()
        first.send_signal(signal.SIGSTOP)
        program.work(3000)
        first.kill()
    with start_kprof("view", "t", "--interval", "0.05") as second:
        # On busy cores, the first lines may come before the events have been read.
        assert any("in main for" in second.stdout.readline() for _ in range(100))
        program.work(9)
        program.end()
        last = second.communicate(timeout=60)[0].splitlines()[-1]
    assert last.startswith("kprof: finished") and "6,022 events; longest: work" in last
    assert second.returncode == 0


def test_a_program_killed_with_its_launcher_is_seen_to_end(program, monkeypatch):
    monkeypatch.setattr(follow, "_LAUNCHER_TIMEOUT_SECONDS", 0.05)
    analysis = LiveAnalysis("t")
    assert not read_snapshot(analysis).ended
    os.killpg(program.process.pid, signal.SIGKILL)
    while not analysis.done:
        snapshot = read_snapshot(analysis)
    assert [finding["code"] for finding in snapshot.summary["findings"]] == ["killed", "unfinished"]
    assert [span.label.name for span in snapshot.activities[0].open_spans] == ["main"]


def test_a_trace_that_is_removed_keeps_its_last_snapshot(program):
    analysis = LiveAnalysis("t")
    read_snapshot(analysis)
    shutil.rmtree("t")
    snapshot = read_snapshot(analysis)
    assert (analysis.done, row_of(snapshot, "work")["calls"]) == (True, 1)
    assert "removed or replaced" in snapshot.notice


def test_events_follow_prints_old_then_new_events_and_ends_with_the_program(program, run_main):
    with start_kprof("events", "t", "--follow") as follower:
        lines = [follower.stdout.readline() for _ in range(3)]
        program.work(2)
        lines += [follower.stdout.readline() for _ in range(4)]
        program.end()
        rest, stderr = follower.communicate(timeout=60)
    assert "".join(lines) + rest == run_main("events", "t").stdout
    assert (follower.returncode, stderr) == (0, "")


@pytest.mark.parametrize("command", [("events", "-f"), ("view", "--interval", "0.05")])
def test_a_follower_ends_when_its_output_pipe_is_closed(program, command):
    with start_kprof(*command, "t") as follower:
        follower.stdout.readline()
        follower.stdout.close()
        assert (follower.wait(60), follower.stderr.read()) == (0, "")


def test_live_with_no_terminal_prints_lines_and_leaves_the_programs_streams_alone(script):
    program = Program("run", "--live", "-o", "t", script(WORKS_ON_REQUEST))
    program.work(5)
    lines = iter(program.process.stderr.readline, "")
    assert "events/s" in next(line for line in lines if line.startswith("kprof: running"))
    rest = program.end()
    assert "Where the time went" in rest and "\x1b" not in rest
    assert "output" not in json.loads(only_file("t").with_name("run.json").read_text())


def test_run_without_live_loads_nothing_heavy_before_the_program_starts(script, python):
    source = """
        import sys
        from kprof import cli
        from kprof.launcher import process
        def run(*_):
            sys.exit(print({"termios", "textual", "numpy", "pyinstrument"} & {*sys.modules}))
        process.run = run
        cli.main(["run", __file__])
    """
    assert python(script(source)).stdout == "set()\n"
