"""Reading a trace while it is written: the analysis, plain lines, and `kprof events --follow`."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof
from kprof.analysis.live import threads
from kprof.analysis.live.follow import LiveAnalysis
from kprof.core import detailed_events
from kprof.events import AllocDescriptor
from kprof.live import status
from kprof.tracefile.read import follow, liveness
from support.helpers import MS, Result, assert_one_line_error, only_file

# It does a round of work for each line that it reads, and answers when that is done.
OBEDIENT = """
    import sys, kprof
    with kprof.region("main"):
        for line in sys.stdin:
            for _ in range(int(line)):
                with kprof.kernel("work"):
                    pass
            print("done", flush=True)
"""


def look(watch):
    watch.read()
    return watch.picture()


def row_of(picture, name):
    (row,) = [row for row in picture.summary["rows"] if row["name"] == name]
    return row


class Program:
    def __init__(self, *command):
        self.process = start(*command, stdin=subprocess.PIPE, start_new_session=True)

    def work(self, count):
        self.process.stdin.write(f"{count}\n")
        self.process.stdin.flush()
        assert self.process.stdout.readline() == "done\n"

    def end(self):
        return self.process.communicate(timeout=60)[1]


def start(*args, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "kprof", *args], **pipes, **options)


@pytest.fixture
def program(script):
    program = Program("run", "-o", "t", script(OBEDIENT))
    program.work(1)
    yield program
    if program.process.poll() is None:
        os.killpg(program.process.pid, signal.SIGKILL)
    program.process.__exit__(None, None, None)


@settings(max_examples=settings().max_examples // 3)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 150)), max_size=25))
def test_looking_at_any_moments_ends_with_the_reports_summary_and_events(clock, monkeypatch, steps):
    monkeypatch.setattr(threads, "MAX_LATEST_EVENTS", 50)

    def kernels(count):
        for number in range(count):
            with kprof.kernel(f"k{number % 3}", bytes=number):
                clock.advance(ns=number)

    section, depth = kprof.Section("s"), 0
    with kprof.record(auto=False) as recording:
        watch = LiveAnalysis(str(recording.path))
        for action, amount in steps:
            clock.advance(ns=amount + 1)
            if action == 0:
                kprof.push_region(f"r{amount % 2}")
                depth += 1
            elif action == 1 and depth:
                kprof.pop_region()
                depth -= 1
            elif action == 2:
                kernels(amount)
            elif action == 3:
                thread = threading.Thread(target=kernels, args=[amount])
                thread.start()
                thread.join()
            elif action == 4:
                (section.start if amount % 2 else section.stop)()
            elif action == 5:
                detailed_events.allocated(AllocDescriptor("Host", "x", amount % 4, amount))
            else:
                assert look(watch).summary["complete"]
    for _ in range(depth):
        kprof.pop_region()
    picture, events = look(watch), list(recording.trace().events())
    assert picture.summary == recording.summary().to_dict()
    assert (picture.ended, watch.done, picture.events) == (True, True, len(events))
    # Two threads' events at one instant have no order.
    latest = [attrs.astuple(entry.event) for entry in picture.stream]
    assert len(latest) == min(len(events), 50)
    assert [event[0] for event in latest] == [event.time_ns for event in events[-50:]]
    assert set(latest) <= set(map(attrs.astuple, events))


def test_the_last_second_is_by_the_events_own_times_and_counts_open_spans(clock):
    with kprof.record("t", auto=False), kprof.region("all"):
        for name, count, busy_ms, idle_ms in (("early", 50, 100, 0), ("late", 200, 2, 8)):
            for _ in range(count):
                with kprof.kernel(name):
                    clock.advance(busy_ms)
                clock.advance(idle_ms)
        kprof.mark("now")
        picture = look(LiveAnalysis("t"))  # attached late, so it reads all of this in one go
    early, late, whole = (row_of(picture, name) for name in ("early", "late", "all"))
    assert (early["calls"], picture.rate(early)) == (50, (0, 0))
    assert picture.rate(late) == pytest.approx((100, 0.2))
    assert picture.rate(whole) == pytest.approx((0, 1))
    assert picture.events_a_second == pytest.approx(201, abs=1)
    assert picture.busy_series(early, 4, 20) == pytest.approx([0.55, 1, 0.95, 0])
    assert (whole["unfinished"], picture.summary["findings"], picture.ended) == (1, [], False)


def test_the_recent_past_is_forgotten_but_the_totals_are_not(clock):
    with kprof.record("t", auto=False):
        watch = LiveAnalysis("t")
        for _ in range(10):
            for _ in range(600):
                with kprof.kernel("k"):
                    clock.advance(100)
            picture = look(watch)
    assert len(picture.recent.window("calls", picture.now_ns).row) <= 601
    assert row_of(picture, "k")["total_ns"] == 6000 * 100 * MS


def test_each_thread_and_task_shows_what_it_is_inside_and_for_how_long(clock):
    entered, release = threading.Event(), threading.Event()

    def stuck():
        with kprof.region("load"), kprof.region("lock"):
            entered.set()
            release.wait()

    async def task():
        with kprof.region("request"):
            clock.advance(5)
            kprof.mark("now")
            return look(LiveAnalysis("t"))

    with kprof.record("t", auto=False):
        thread = threading.Thread(target=stuck)
        thread.start()
        entered.wait()
        clock.advance(3000)
        picture = asyncio.run(task())
        release.set()
        thread.join()
    found = {
        (one.task is not None, one.quiet_ns): [(s.label.name, s.age_ns) for s in one.inside]
        for one in picture.activities
    }
    assert found == {
        (False, 3005 * MS): [("load", 3005 * MS), ("lock", 3005 * MS)],
        (True, 0): [("request", 5 * MS)],
    }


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
    with start("run", "-o", "t", script(source)) as process:
        process.stdout.readline()
        watch = LiveAnalysis("t")
        while not watch.done:
            picture = look(watch)
            assert picture.summary["complete"], picture.summary["findings"]
        process.communicate()
    assert (row_of(picture, "inner")["calls"], picture.summary["processes"]) == (15_000, 4)
    assert picture.summary == Result("t").data


def test_a_viewer_that_is_suspended_and_killed_never_holds_the_program_up(program):
    with start("view", "t", "--interval", "0.05") as first:
        assert "kprof: running" in first.stdout.readline()
        first.send_signal(signal.SIGSTOP)
        program.work(3000)
        first.kill()
    with start("view", "t", "--interval", "0.05") as second:
        assert "in main for" in second.stdout.readline()
        program.work(9)
        program.end()
        last = second.communicate(timeout=60)[0].splitlines()[-1]
    assert last.startswith("kprof: finished") and "6,022 events; longest: work" in last
    assert second.returncode == 0


def test_a_program_killed_with_its_launcher_is_seen_to_end(program, monkeypatch):
    monkeypatch.setattr(follow, "_LAUNCHER_TIMEOUT_SECONDS", 0.05)
    watch = LiveAnalysis("t")
    assert not look(watch).ended
    os.killpg(program.process.pid, signal.SIGKILL)
    while not watch.done:
        picture = look(watch)
    assert [found["code"] for found in picture.summary["findings"]] == ["killed", "unfinished"]
    assert [span.label.name for span in picture.activities[0].inside] == ["main"]


def test_a_finished_trace_that_is_still_being_read_is_not_said_to_run():
    with kprof.record("t", auto=False):
        kprof.mark("only")
    watch = LiveAnalysis("t")
    for picture in (watch.picture(), watch.read(-1) or watch.picture()):
        assert not (watch.running or picture.running or picture.ended)
        assert status.state(picture)[0].startswith("reading")
    assert status.state(look(watch))[0] == "finished"


def test_a_pid_that_was_used_again_is_not_the_program():
    assert liveness.exists(os.getpid(), kprof.core.backend.engine.now())
    assert not liveness.exists(os.getpid(), -(10**10))


def test_a_trace_that_is_removed_keeps_its_last_picture(program):
    watch = LiveAnalysis("t")
    look(watch)
    shutil.rmtree("t")
    picture = look(watch)
    assert (watch.done, row_of(picture, "work")["calls"]) == (True, 1)
    assert "removed or replaced" in picture.notice


def test_damage_in_the_chunk_being_written_is_reported_at_the_end():
    with kprof.record("t", auto=False):
        watch = LiveAnalysis("t")
        kprof.mark("whole")
        look(watch)
        kprof.mark("broken")
        data = only_file("t").read_bytes()
        with only_file("t").open("r+b") as file:
            file.seek(data.rindex(b"broken"))
            file.write(b"B")
        assert look(watch).summary["complete"]
    summary = look(watch).summary
    assert [found["code"] for found in summary["findings"]] == ["damaged"]
    assert summary["marks"] == [{"name": "whole", "count": 1}]


def test_events_follow_prints_the_past_then_the_new_and_ends_with_the_program(program, cli):
    with start("events", "t", "--follow") as follower:
        lines = [follower.stdout.readline() for _ in range(3)]
        program.work(2)
        lines += [follower.stdout.readline() for _ in range(4)]
        program.end()
        rest, complaints = follower.communicate(timeout=60)
    assert "".join(lines) + rest == cli("events", "t").stdout
    assert (follower.returncode, complaints) == (0, "")


@pytest.mark.parametrize("command", [("events", "-f"), ("view", "--interval", "0.05")])
def test_a_follower_ends_when_its_reader_has_gone(program, command):
    with start(*command, "t") as follower:
        follower.stdout.readline()
        follower.stdout.close()
        assert (follower.wait(60), follower.stderr.read()) == (0, "")


def test_live_with_no_terminal_prints_lines_and_leaves_the_programs_streams_alone(script):
    program = Program("run", "--live", "-o", "t", script(OBEDIENT))
    program.work(5)
    lines = iter(program.process.stderr.readline, "")
    assert "events/s" in next(line for line in lines if line.startswith("kprof: running"))
    rest = program.end()
    assert "Top kernels" in rest and "\x1b" not in rest
    assert "output" not in json.loads(only_file("t").with_name("run.json").read_text())


@pytest.mark.parametrize(
    ("args", "word"),
    [(["missing"], "does not exist"), (["t", "--interval", "0"], "seconds above 0")],
)
def test_bad_input_to_view_is_one_line(cli, args, word):
    assert_one_line_error(cli("view", *args), word)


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
