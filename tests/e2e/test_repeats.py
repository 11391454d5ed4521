import csv
import io
import json
import shutil
import signal
from pathlib import Path

import pytest

import kprof
from support.helpers import Result, assert_one_line_error

COUNTING = """
    import os, signal, sys, time, kprof
    with open("count", "a") as file:
        file.write("x")
    number = os.path.getsize("count")
    with kprof.region("solve"), kprof.kernel("k"):
        kprof.mark(f"run {number}")
"""


def test_the_median_repeat_stands_for_the_series_in_every_view(script, cli):
    done = cli("run", "-o", "t", "--repeat", 3, "--tool", "logger", script(COUNTING))
    assert done.returncode == 0
    assert done.stderr.count("ProfileEvent") == 3
    for number, wall_s in ((1, 30), (2, 10), (3, 20)):
        path = Path(f"t/repeat-{number}/run.json")
        manifest = json.loads(path.read_text())
        path.write_text(json.dumps(manifest | {"end_ns": manifest["start_ns"] + wall_s * 10**9}))

    result = Result("t")
    assert result.data | {"repeats": []} == Result("t/repeat-3").data
    assert (result.calls, result["wall_ns"]) == ({"solve": 1, "k": 1}, 20 * 10**9)
    assert [one["shown"] for one in result["repeats"]] == [False, False, True]
    for one in result["repeats"]:
        alone = Result(f"t/repeat-{one['number']}")
        assert [row["total_ns"] for row in one["rows"]] == [r["total_ns"] for r in alone["rows"]]
        assert 0 < one["reference_min_ns"] <= one["reference_ns"]
    narrowed = result.trace.summary(within="k").to_dict()
    assert [len(one["rows"]) for one in narrowed["repeats"]] == [1, 1, 1]
    assert "median by the whole run's wall" in " ".join(
        str(result.trace.summary(within="k")).split()
    )
    assert list(result.trace.events()) == list(kprof.load("t/repeat-3").events())

    text = str(result.trace.summary())
    assert "Figures are of one run: repeat 3 of 3, the median by wall time." in text
    assert "(wall) 10.0 s 20.0 s 30.0 s 200.0%" in " ".join(text.split())
    line, _ = csv.DictReader(io.StringIO(cli("report", "t", "--format", "csv").stdout))
    assert (line["calls"], line["repeat"], line["repeats"]) == ("1", "3", "3")
    events, view = cli("events", "t"), cli("view", "t")
    assert (events.stdout.count('"run '), events.stdout.count('"run 3"')) == (1, 1)
    assert "finished, 20.0 s" in view.stdout
    assert all("this is repeat 3 of 3" in done.stderr for done in (events, view))


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        ("os.killpg(0, signal.SIGINT); time.sleep(60)", -signal.SIGINT),
        # A program may take Ctrl-C calmly, and end with status 0.
        ("signal.signal(2, lambda *_: 0); os.killpg(0, 2)", -signal.SIGINT),
    ],
)
def test_a_failure_or_ctrl_c_stops_the_series_and_keeps_it(ending, status, script, cli):
    program = script(f"{COUNTING}\n    if number == 2: {ending}")
    done = cli("run", "-o", "t", "--repeat", 4, program, start_new_session=True)
    assert (done.returncode, Path("count").read_text()) == (status, "xx")
    assert "Only 1 of 4 repeats finished" in done.stderr
    result = Result("t")
    assert (result["complete"], result["marks"][0]["name"]) == (False, "run 1")
    assert Result("t/repeat-2").calls == {"solve": 1, "k": 1}


def test_force_replaces_every_repeat_and_nothing_else(script, cli):
    program = script(COUNTING)
    cli("run", "-o", "t", "--repeat", 3, program)
    assert_one_line_error(cli("run", "-o", "t", "--repeat", 2, program), "--force")
    Path("t/repeat-3/notes.txt").write_text("mine")
    assert cli("run", "-o", "t", "--force", "--repeat", 2, program).returncode == 0
    assert [one["number"] for one in Result("t")["repeats"]] == [1, 2]

    shutil.copytree("t", "u")
    next(Path("u/repeat-1").glob("*.kpt")).write_bytes(b"")
    Path("u/repeat-1/run.json").unlink()
    assert "damaged" in Result("u").codes
    for path in Path("u").glob("repeat-*"):
        shutil.rmtree(path)
    assert_one_line_error(cli("report", "u"), "none of its repeats")

    with kprof.record("t", force=True, auto=False), kprof.kernel("other"):
        pass
    assert (Result("t").calls, Result("t")["repeats"]) == ({"other": 1}, [])
    assert [str(path) for path in Path("t").glob("repeat-*/*")] == ["t/repeat-3/notes.txt"]


def test_a_file_of_the_users_in_a_repeat_neither_goes_nor_stops_the_next_series(script, cli):
    program = script(COUNTING)
    cli("run", "-o", "t", "--repeat", 2, program)
    Path("t/repeat-2/notes.txt").write_text("mine")
    shutil.copytree("t/repeat-1", "t/repeat-3")  # a trace, but none that the series wrote
    assert [one["number"] for one in Result("t")["repeats"]] == [1, 2]

    before = sorted(Path("t").rglob("*"))
    assert_one_line_error(cli("run", "-o", "t", "--force", "--repeat", 3, program), "repeat-3")
    assert sorted(Path("t").rglob("*")) == before
    assert cli("run", "-o", "t", "--force", "--repeat", 2, program).returncode == 0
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


def test_each_repeat_reads_a_redirected_file_but_only_the_first_a_pipe(script, cli):
    program = script("import kprof, sys\nfor _ in sys.stdin:\n with kprof.kernel('k'): pass")
    with open(script("a\nb\n", "input")) as file:
        cli("run", "-o", "file", "--repeat", 2, program, stdin=file)
    assert (Result("file").calls, Result("file").codes) == ({"k": 2}, [])
    cli("run", "-o", "pipe", "--repeat", 2, program, input="a\nb\n")
    assert Result("pipe").codes == ["unequal-repeats"]


def test_what_cannot_be_repeated_is_refused_before_anything_runs(script, cli):
    program, rank = script(COUNTING), {"RANK": "0", "WORLD_SIZE": "2"}
    assert_one_line_error(cli("run", "--repeat", 2, "--live", program), "--live")
    assert_one_line_error(cli("run", "--repeat", 0, program), "above 0")
    assert_one_line_error(cli("run", "--repeat", 2, program, env=rank), "mpirun")
    assert_one_line_error(cli("run", "--repeat", 2, "-", input="pass"), "pipe")
    assert cli("run", "--repeat", 2, script("pass")).returncode == 0  # an empty trace is removed
    assert [path.name for path in Path().iterdir()] == [program]
