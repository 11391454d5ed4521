"""`kprof pause` and `kprof resume`, on a recording in this process and on the stopped clock."""

import os
from pathlib import Path

import pytest

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from kprof.tracefile.directory import host
from support import forged
from support.filtering import filtered
from support.helpers import MS, Result, assert_one_line_error, kinds, recorded
from support.reading_helpers import read_snapshot, row_of


@pytest.fixture
def command(clock, run_main, monkeypatch):
    """Run `kprof pause t` or `kprof resume t`, on the recording's clock."""
    monkeypatch.setattr("kprof.common.clock.monotonic_ns", lambda: clock.ns)
    monkeypatch.setattr(host, "clock_domain", lambda: f"manual {os.getpid()}")

    def run(verb):
        done = run_main(verb, "t")
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


def work(clock, name, ms):
    with kprof.kernel(name):
        clock.advance(ms)


@pytest.fixture
def paused_in_main(clock, command):
    """A run of 32 ms that is paused from 1 ms to 21 ms, inside a region and a section."""
    with recorded("t") as result:
        section = kprof.Section("phase")
        with kprof.region("main"):
            section.start()
            work(clock, "axpy", 1)
            assert "paused the recording of 1 process" in command("pause")
            work(clock, "axpy", 12)
            kprof.mark("unseen")
            with kprof.region("begun in the pause"):
                clock.advance(8)
                assert "resumed the recording of 1 process, after 20" in command("resume")
                work(clock, "axpy", 3)
            section.stop()
        clock.advance(8)
    return result


def test_a_pause_records_nothing_and_its_time_is_in_no_span(paused_in_main):
    result = paused_in_main
    assert (result.calls, result["marks"]) == ({"main": 1, "axpy": 2, "phase": 1}, [])
    assert {row["total_ns"] for row in result["rows"]} == {4 * MS}
    assert [result[f"{part}_ns"] / MS for part in ("wall", "paused", "untracked")] == [32, 20, 8]
    assert (result["complete"], result["dropped_events"], result.codes) == (True, 0, [])


def test_filters_account_for_the_pause(paused_in_main):
    part = filtered(paused_in_main, from_ns=11 * MS, to_ns=23 * MS)
    assert (part["wall_ns"], part["paused_ns"], part["untracked_ns"]) == (12 * MS, 10 * MS, 0)
    assert part.row("main")["total_ns"] == 2 * MS
    assert filtered(paused_in_main, within="main")["wall_ns"] == 4 * MS


def test_timelines_mark_the_pause(paused_in_main, run_main):
    exported = run_main("export", "t", "--format", "chrome", "-o", "-").stdout
    assert (exported.count('"(paused)"'), exported.count('"(resumed)"')) == (1, 1)


def test_a_pause_with_no_event_in_it_or_no_resume_is_accounted_for(clock, command):
    with recorded("t") as result:
        command("pause")
        clock.advance(5)
        command("resume")
        with kprof.region("ends in the pause"):
            clock.advance(1)
            command("pause")
            clock.advance(2)
        clock.advance(4)
    assert result.row("ends in the pause")["total_ns"] == MS
    assert (result["paused_ns"], result["untracked_ns"], result.codes) == (11 * MS, 0, [])

    with recorded("t", force=True) as next_run:  # the pause that was left open is not this run's
        work(clock, "axpy", 1)
    assert (next_run.calls, next_run["paused_ns"]) == ({"axpy": 1}, 0)
    assert [name for name in os.listdir("t") if "pause" in name] == []


def test_the_viewer_follows_a_pause_that_begins_after_it_started(clock, command):
    with recorded("t"), kprof.region("main"):
        work(clock, "axpy", 1)
        analysis = LiveAnalysis("t")
        before = read_snapshot(analysis)
        command("pause")
        clock.advance(20)
        during = read_snapshot(analysis)
        command("resume")
        work(clock, "axpy", 2)
        after = read_snapshot(analysis)
    assert [each.recording_paused for each in (before, during, after)] == [False, True, False]
    assert (row_of(after, "main")["total_ns"], after.summary["paused_ns"]) == (3 * MS, 20 * MS)


def test_listeners_and_other_recordings_go_on(clock, command, received):
    with recorded("t") as paused, recorded("other") as other:
        command("pause")
        with kprof.region("outer"):
            work(clock, "axpy", 1)
            command("resume")
            work(clock, "dot", 1)
    assert (paused.shape, paused.codes) == ({"dot": {}}, [])
    assert (other.shape, other["paused_ns"]) == ({"outer": {"axpy": {}, "dot": {}}}, 0)
    assert kinds(received).count("BeginParallelFor") == 2


def test_the_programs_own_pause_is_separate_and_time_counts_once(clock, command):
    with recorded("t") as result:
        kprof.pause()
        clock.advance(1)
        command("pause")
        kprof.resume()
        work(clock, "paused from outside", 2)
        kprof.pause()
        command("resume")
        work(clock, "paused from inside", 4)
        kprof.resume()
        work(clock, "axpy", 8)
    assert (result.calls, result["paused_ns"], result["untracked_ns"]) == ({"axpy": 1}, 7 * MS, 0)


def test_only_the_owner_can_read_or_write_what_the_commands_leave(command):
    with recorded("t"):
        command("pause")
        modes = {path.name: path.stat().st_mode & 0o777 for path in Path("t").iterdir()}
    assert len([name for name in modes if "pause" in name]) == 3  # the marker, the lock, the log
    assert (set(modes.values()), os.stat("t").st_mode & 0o777) == ({0o600}, 0o700)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_under_sudo_what_the_commands_leave_belongs_to_the_owner_of_the_trace(command):
    def owners():
        return [path.stat().st_uid for path in Path("t").iterdir() if "pause" in path.name]

    with recorded("t"):
        os.chown("t", 1234, 1234)
        command("pause")
        assert owners() == [1234] * 3
        command("resume")
        assert owners() == [1234] * 2


def test_a_link_in_the_trace_does_not_make_a_pause_overwrite_another_file(command, run_main):
    Path("notes").write_text("keep this")
    with recorded("t"):
        command("pause")
        (marker,) = (path for path in Path("t").glob(".paused-*") if path.suffix != ".lock")
        command("resume")
        marker.symlink_to("../notes")
        assert_one_line_error(run_main("pause", "t"), "cannot write in t", "symbolic link")
    assert Path("notes").read_text() == "keep this"


@pytest.mark.parametrize("text", ["{", '{"kprof_format": 1, "pauses": [[2, 1], "x"]}'])
def test_a_trace_with_a_damaged_log_of_pauses_still_opens(paused_in_main, text):
    (log,) = Path("t").glob("pauses-*.json")
    log.write_text(text)
    assert Result("t").calls == paused_in_main.calls


def test_what_cannot_be_done_is_one_line_with_the_fix(command, run_main):
    assert_one_line_error(run_main("pause", "nowhere"), "nowhere")
    with recorded("t"):
        assert_one_line_error(run_main("resume", "t"), "is not paused")
        command("pause")
        assert_one_line_error(run_main("pause", "t"), "kprof resume t")
        (file,) = Path("t").glob("*.kpt")
        assert_one_line_error(run_main("resume", file), "give the folder")
    assert_one_line_error(run_main("resume", "t"), "has ended", "kprof report t")
    forged.File("remote", 100, host="node7").end(ending=0)
    assert_one_line_error(run_main("pause", "remote"), "node7", "run `kprof pause` there")
