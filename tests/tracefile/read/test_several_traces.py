"""Reading several traces as one run, and skipping the unreadable files among them."""

import json
import os
import shutil
import struct
import threading
from pathlib import Path

import attrs
import pytest

import kprof
from kprof.cli import main
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import staging
from kprof.tracefile.read import events
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import open_run
from support import forged
from support.forged import MS, File, label
from support.helpers import assert_one_line_error

COMMANDS = {
    "report": ["report"],
    "json": ["report", "--format", "json"],
    "csv": ["report", "--format", "csv"],
    "html": ["report", "-o", "page.html"],
    "events": ["events"],
    "follow": ["events", "--follow"],
    "export": ["export", "-o", "out.json"],
    "view": ["view", "--plain"],
}


def summary(*paths):
    return kprof.load(*paths).summary().to_dict()


def write_manifest(folder, pid, start_ns, end_ns, status=0, **more):
    """Write the manifest that `kprof run` would have left for this process."""
    entries = {"host": "node", "clock_domain": "one", "pid": pid, "exit_status": status} | more
    times = {"start_ns": start_ns, "start_unix_ns": 10**18 + start_ns, "end_ns": end_ns}
    Path(folder, "run.json").write_text(json.dumps({"kprof_format": 1} | entries | times))


@pytest.fixture
def command(capfd, monkeypatch):
    """Run a command in this process, check that it succeeds, and return stdout plus stderr."""
    monkeypatch.setattr(os, "nice", lambda _: 0)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", os.environ.get("OPENBLAS_NUM_THREADS", "1"))

    def run(*args):
        assert main(list(map(str, args))) == 0
        return "".join(capfd.readouterr())

    return run


def test_several_traces_are_one_run_without_the_time_between_them():
    forged.plain("a", processes=2, calls=3)
    forged.plain("b", processes=1, calls=5, start_ns=1000 * MS)
    both = summary("a", "b")
    assert both["rows"][0]["per_process_ns"] == [3 * MS, 3 * MS, 5 * MS]
    assert (both["wall_ns"], both["complete"]) == (8 * MS, True)
    assert both == summary("b", "a") == summary([Path("a"), "b"]) == summary(Path().glob("*/*"))
    trace = kprof.load("b", "a")
    times = [event.time_ns for event in trace.events()]
    assert (len(times), times) == (22, sorted(times))
    assert len(trace.spans()["name"]) == 11
    assert eval(repr(trace)).summary().to_dict() == both


def test_a_process_that_is_reached_through_several_paths_counts_once():
    files = forged.plain("t")
    write_manifest("t", 100, 0, 5 * MS, output="output-0123abcd.log")
    Path("t/output-0123abcd.log").write_text("hello")
    os.symlink("t", "link")
    os.link(files[0], "hard.kpt")
    shutil.copytree("t", "copy")
    Path("early.kpt").write_bytes(files[1].read_bytes()[: fmt.BLOCK])
    once = summary("t")
    assert (once["wall_ns"], once["complete"]) == (5 * MS, True)
    for other in ("t", "./t/", "link", "copy", files[0], "hard.kpt", "early.kpt"):
        assert summary("t", other) == summary(other, "t") == once, other
    assert summary(Path("t").iterdir()) == once


def test_passing_a_traces_files_one_by_one_still_reports_ungathered_files():
    forged.plain("t")
    staging.begin("t", None, "scratch")
    data = summary(Path("t").iterdir())
    assert not data["complete"] and "kprof gather" in data["findings"][0]["message"]


def test_the_same_pid_in_two_traces_is_two_processes():
    for folder, start_ns, ending, status in (("a", 0, fmt.RUNNING, -9), ("b", 50, fmt.EXITED, 0)):
        file = File(folder, 7, start_ns * MS)
        file.put(fmt.BEGIN, label("step"))
        file.ns += MS
        file.end(ending)
        write_manifest(folder, 7, start_ns * MS, (start_ns + 10) * MS, status)
    both = summary("a", "b")
    assert both["rows"][0]["per_process_ns"] == [10 * MS, MS]
    assert (both["wall_ns"], both["complete"], both["meta"]["exit_status"]) == (20 * MS, False, -9)


def test_a_repeated_trace_that_is_read_with_others_contributes_its_median_repeat(command):
    for number in (1, 2, 3):
        forged.plain(f"r/repeat-{number}", processes=1, calls=number, start_ns=number * 10 * MS)
        write_manifest(f"r/repeat-{number}", 100, number * 10 * MS, number * 11 * MS)
    Path("r/run.json").write_text('{"kprof_format": 1, "repeats": 3}')
    forged.plain("t", processes=1, calls=10)
    assert summary("r", "t") == summary("r/repeat-2", "t")
    assert len(summary("r", "./r")["repeats"]) == 3
    assert "this is repeat 2 of 3" in command("report", "r", "t")


def test_events_say_which_trace_a_rank_belongs_to(command):
    forged.plain("a", processes=1, calls=1)
    forged.plain("b", processes=1, calls=1, start_ns=5 * MS)
    lines = command("events", "a", "b").splitlines()
    assert [" ".join(line.split()[1:4]) for line in lines] == ["a rank 0"] * 2 + ["b rank 0"] * 2


def damage(path, how):
    """Make the trace file at `path` unreadable, in the way that `how` names."""
    data = path.read_bytes()
    path.unlink()
    if how == "link":
        path.symlink_to("/nowhere")
        return
    damaged = {
        "empty": b"",
        "foreign": b"something else" * 50,
        "newer": data[:8] + struct.pack("<I", 3) + data[12:],
        "header": data[:130] + b"?" + data[131:],
        "cut": data[: fmt.BLOCK + 10],
    }
    path.write_bytes(damaged[how])


@pytest.mark.parametrize("how", ["empty", "foreign", "newer", "header", "cut", "link"])
@pytest.mark.parametrize("one_by_one", [False, True])
def test_an_unreadable_file_among_many_is_named_and_skipped(how, one_by_one):
    files = forged.plain("t")
    damage(files[1], how)
    trace = kprof.load(files if one_by_one else "t")
    data = trace.summary().to_dict()
    assert (data["complete"], data["rows"][0]["calls"]) == (False, 4)
    (finding,) = data["findings"]
    assert finding["code"] == "damaged" and files[1].name in finding["message"]
    assert "pass a folder" not in finding["message"]
    for read in (trace.spans, lambda: list(trace.events()), lambda: trace.replay(id)):
        with pytest.warns(RuntimeWarning, match=files[1].name):
            read()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_reading_command_takes_several_traces_and_names_an_unreadable_file(name, command):
    file = File("a", 1)
    file.span(label("first"), MS)
    file.end()
    forged.plain("b")[0].rename("b/bad.kpt")
    damage(Path("b/bad.kpt"), "foreign")
    output = command(*COMMANDS[name], "a", "b", "a")
    assert "b/bad.kpt" in output
    if name == "html":
        assert "b/bad.kpt" in Path("page.html").read_text()
    elif name == "export":
        exported = json.loads(Path("out.json").read_text())["traceEvents"]
        assert (
            sorted(event["name"] for event in exported if event["ph"] == "B")
            == ["first"] + ["step"] * 4
        )
    else:
        assert "first" in output and "step" in output


def test_a_broken_link_is_not_also_reported_as_a_missing_file():
    with kprof.record("t", auto=False):
        pass
    (manifest,) = Path("t").glob("*.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"files": 3}))
    Path("t/gone.kpt").symlink_to("nowhere")
    assert open_run("t").problems[1:] == ["t has 2 of the 3 files that were written"]


def test_a_comparison_names_an_unreadable_file(run_main):
    forged.plain("old")
    bad = forged.plain("new")[1]
    damage(bad, "header")
    done = run_main("diff", "old", "new", "--fail-above", "10", env={"COLUMNS": "120"})
    assert done.returncode != 0 and bad.name in done.stdout + done.stderr


def test_a_file_that_is_deleted_after_its_header_was_read_is_reported_as_lost(monkeypatch):
    files, trace = forged.plain("t"), kprof.load("t")
    run = trace._open()
    monkeypatch.setattr(trace, "_open", lambda: run)
    files[0].unlink()
    data = trace.summary().to_dict()
    assert not data["complete"] and files[0].name in data["findings"][0]["message"]


def test_a_path_that_does_not_exist_is_an_error_as_is_having_nothing_to_read(run_main):
    forged.plain("t")
    assert_one_line_error(run_main("report", "t", "typo"), "typo does not exist")
    Path("x").write_text("no trace")
    Path("y").touch()
    with pytest.raises(kprof.TraceError, match="x is not a kprof trace"):
        kprof.load("x", "y")
    with pytest.raises(kprof.TraceError, match="at least one"):
        kprof.load([])
    with pytest.raises(TypeError, match="path"):
        kprof.load(3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("max_slots", [2, 50])
def test_reading_a_few_slots_at_a_time_gives_the_same_events(max_slots, clock, monkeypatch):
    def work(name, barrier):
        for _ in range(40):
            barrier.wait()  # so that the threads' records alternate
            with turn:
                with kprof.kernel(name, bytes=8):
                    clock.advance(ns=1)
                clock.advance(ns=1)

    turn = threading.Lock()
    forged.varied("t", 5, 2)
    os.truncate(max(Path("t").iterdir()), 6000)
    with kprof.record("threads", auto=False):
        barrier = threading.Barrier(3)
        threads = [threading.Thread(target=work, args=[name, barrier]) for name in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    trace = kprof.load("t", "threads")
    expected = [(type(event), attrs.astuple(event)) for event in trace.events()]
    monkeypatch.setattr(events, "_MANY_PROCESSES", 0)
    monkeypatch.setattr(events, "_SLOTS_AT_ONCE", max_slots)
    monkeypatch.setattr(events, "_RECORDS_AT_ONCE", 1)
    assert [(type(event), attrs.astuple(event)) for event in trace.events()] == expected
    reader = Reader(open_run("threads").processes[0], max_slots=max_slots)
    assert max(map(len, reader.batches(1))) <= 3 * max_slots and not reader.damage
