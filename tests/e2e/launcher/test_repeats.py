"""`kprof run --repeat`, and reading a trace that holds repeats."""

import contextlib
import csv
import io
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import kprof
from kprof.launcher import repeat
from support.helpers import MS, Result, assert_one_line_error
from support.rank_helpers import rank_variables

# A program that marks which run it is, by counting its runs in a file.
NUMBERED_RUN = """
    import os, signal, sys, time, kprof
    with open("count", "a") as file:
        file.write("x")
    number = os.path.getsize("count")
    with kprof.region("solve"), kprof.kernel("k"):
        kprof.mark(f"run {number}")
"""


@pytest.fixture(autouse=True)
def short_reference_loop(monkeypatch):
    """Time the reference loop only briefly, in the tests that run the launcher in this process."""
    monkeypatch.setattr(repeat, "_REFERENCE_NS", MS)


@contextlib.contextmanager
def stdin_from(descriptor):
    """Make `descriptor` this process's stdin for the block, and then close it."""
    saved = os.dup(0)
    os.dup2(descriptor, 0)
    try:
        yield
    finally:
        os.dup2(saved, 0)
        os.close(saved)
        os.close(descriptor)


def pipe_holding(data):
    """Return the read end of a pipe that holds `data` and has no writer."""
    read_end, write_end = os.pipe()
    os.write(write_end, data)
    os.close(write_end)
    return read_end


def test_every_view_shows_the_median_repeat(script, run_main, monkeypatch):
    monkeypatch.setattr(os, "nice", lambda increment: 0)  # or `kprof view` would slow down pytest
    done = run_main("run", "-o", "t", "--repeat", 3, "--tool", "logger", script(NUMBERED_RUN))
    assert done.returncode == 0
    assert done.stderr.count("ProfileEvent") == 3
    for number, wall_s in ((1, 30), (2, 10), (3, 20)):
        path = Path(f"t/repeat-{number}/run.json")
        manifest = json.loads(path.read_text())
        path.write_text(json.dumps(manifest | {"end_ns": manifest["start_ns"] + wall_s * 10**9}))

    result = Result("t")
    assert result.data | {"repeats": []} == Result("t/repeat-3").data
    assert (result.calls, result["wall_ns"]) == ({"solve": 1, "k": 1}, 20 * 10**9)
    assert [entry["shown"] for entry in result["repeats"]] == [False, False, True]
    for entry in result["repeats"]:
        alone = Result(f"t/repeat-{entry['number']}")
        expected_totals = [row["total_ns"] for row in alone["rows"]]
        assert [row["total_ns"] for row in entry["rows"]] == expected_totals
        assert 0 < entry["reference_min_ns"] <= entry["reference_ns"]
    filtered = result.trace.summary(within="k")
    assert [len(entry["rows"]) for entry in filtered.to_dict()["repeats"]] == [1, 1, 1]
    assert "median by the whole run's wall" in " ".join(str(filtered).split())
    assert list(result.trace.events()) == list(kprof.load("t/repeat-3").events())

    text = str(result.trace.summary())
    assert "Results are from one run: repeat 3 of 3, the median by wall time." in text
    assert "(wall) 10.0 s 20.0 s 30.0 s 200.0%" in " ".join(text.split())
    line, _ = csv.DictReader(io.StringIO(run_main("report", "t", "--format", "csv").stdout))
    assert (line["calls"], line["repeat"], line["repeats"]) == ("1", "3", "3")
    events, view = run_main("events", "t"), run_main("view", "t")
    assert (events.stdout.count('"run '), events.stdout.count('"run 3"')) == (1, 1)
    assert "finished, 20.0 s" in view.stdout
    assert all("this is repeat 3 of 3" in done.stderr for done in (events, view))


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        ("os.killpg(0, signal.SIGINT); time.sleep(60)", -signal.SIGINT),
        # A program may handle Ctrl-C, and exit with status 0.
        ("signal.signal(2, lambda *_: 0); os.killpg(0, 2)", -signal.SIGINT),
    ],
)
def test_a_failure_or_ctrl_c_stops_the_repeats_and_keeps_the_trace(ending, status, script, cli):
    program = script(f"{NUMBERED_RUN}\n    if number == 2: {ending}")
    done = cli("run", "-o", "t", "--repeat", 4, program, start_new_session=True)
    assert (done.returncode, Path("count").read_text()) == (status, "xx")
    assert "Only 1 of 4 repeats finished" in done.stderr
    result = Result("t")
    assert (result["complete"], result["marks"][0]["name"]) == (False, "run 1")
    assert Result("t/repeat-2").calls == {"solve": 1, "k": 1}


def test_force_replaces_every_repeat_and_nothing_else(script, run_main):
    program = script(NUMBERED_RUN)
    run_main("run", "-o", "t", "--repeat", 3, program)
    assert_one_line_error(run_main("run", "-o", "t", "--repeat", 2, program), "--force")
    Path("t/repeat-3/notes.txt").write_text("mine")
    assert run_main("run", "-o", "t", "--force", "--repeat", 2, program).returncode == 0
    assert [entry["number"] for entry in Result("t")["repeats"]] == [1, 2]

    shutil.copytree("t", "u")
    next(Path("u/repeat-1").glob("*.kpt")).write_bytes(b"")
    Path("u/repeat-1/run.json").unlink()
    assert "damaged" in Result("u").codes
    for path in Path("u").glob("repeat-*"):
        shutil.rmtree(path)
    assert_one_line_error(run_main("report", "u"), "none of its repeats")

    with kprof.record("t", force=True, auto=False), kprof.kernel("other"):
        pass
    assert (Result("t").calls, Result("t")["repeats"]) == ({"other": 1}, [])
    assert [str(path) for path in Path("t").glob("repeat-*/*")] == ["t/repeat-3/notes.txt"]


def test_force_keeps_a_users_file_inside_a_repeat_and_still_records(script, run_main):
    program = script(NUMBERED_RUN)
    run_main("run", "-o", "t", "--repeat", 2, program)
    Path("t/repeat-2/notes.txt").write_text("mine")
    shutil.copytree("t/repeat-1", "t/repeat-3")  # a trace, but not one of this run's repeats
    assert [entry["number"] for entry in Result("t")["repeats"]] == [1, 2]

    before = sorted(Path("t").rglob("*"))
    assert_one_line_error(run_main("run", "-o", "t", "--force", "--repeat", 3, program), "repeat-3")
    assert sorted(Path("t").rglob("*")) == before
    assert run_main("run", "-o", "t", "--force", "--repeat", 2, program).returncode == 0
    assert (Result("t")["complete"], Result("t/repeat-2")["marks"][0]["name"]) == (True, "run 4")
    assert Result("t/repeat-3")["marks"][0]["name"] == "run 1"
    assert Path("t/repeat-2/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["run.json", "run.json.new"])
def test_force_removes_nothing_if_it_cannot_then_record(name):
    with kprof.record("t", auto=False), kprof.kernel("k"):
        pass
    Path("t", name).write_text("mine")
    before = {path: path.read_bytes() for path in Path("t").iterdir()}
    with pytest.raises(kprof.TraceError, match=f"{name} is in the way"):
        kprof.record("t", force=True, auto=False).__enter__()
    assert {path: path.read_bytes() for path in Path("t").iterdir()} == before


def test_every_repeat_reads_a_redirected_file_but_only_the_first_reads_a_pipe(script, run_main):
    program = script("import kprof, sys\nfor _ in sys.stdin:\n with kprof.kernel('k'): pass")
    with stdin_from(os.open(script("a\nb\n", "input"), os.O_RDONLY)):
        run_main("run", "-o", "file", "--repeat", 2, program)
    assert (Result("file").calls, Result("file").codes) == ({"k": 2}, [])
    with stdin_from(pipe_holding(b"a\nb\n")):
        run_main("run", "-o", "pipe", "--repeat", 2, program)
    assert Result("pipe").codes == ["unequal-repeats"]


def test_what_cannot_be_repeated_is_refused_before_anything_runs(script, run_main):
    program = script(NUMBERED_RUN)
    assert_one_line_error(run_main("run", "--repeat", 2, "--live", program), "--live")
    assert_one_line_error(run_main("run", "--repeat", 0, program), "above 0")
    as_rank = run_main("run", "--repeat", 2, program, env=rank_variables(0, 2))
    assert_one_line_error(as_rank, "mpirun")
    with stdin_from(pipe_holding(b"pass")):
        assert_one_line_error(run_main("run", "--repeat", 2, "-"), "pipe")
    # A trace of empty repeats is removed, too.
    assert run_main("run", "--repeat", 2, script("pass")).returncode == 0
    assert [path.name for path in Path().iterdir()] == [program]
