"""A process counts once, with a notice, however often its file is in a trace."""

import json
import os
import shutil
from pathlib import Path

import pytest

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from kprof.tracefile import layout as fmt
from support import forged
from support.forged import MS, File, label
from support.helpers import Result

COMMANDS = [
    "report",
    "report --format csv",
    "report -o page.html",
    "events",
    "events --tool region-timer",
    "export -o out.json",
    "view --plain",
]


def copy_of(path):
    return path.with_name(f"{path.stem} (copy).kpt")


def symlink(path, link):
    link.symlink_to(path.name)


@pytest.fixture(autouse=True)
def no_renicing(monkeypatch):
    monkeypatch.setattr(os, "nice", lambda _: 0)


@pytest.mark.parametrize("duplicate", [shutil.copy, os.link, symlink])
def test_a_copy_or_a_link_changes_nothing_but_the_findings(duplicate):
    path = forged.plain("t")[0]
    before, events = Result("t").data, list(kprof.load("t").events())
    duplicate(path, copy_of(path))
    after = Result("t").data
    (finding,) = after["findings"]
    assert after | {"findings": []} == before
    assert finding["code"] == "duplicate-files"
    assert finding["data"]["files"] == [str(copy_of(path).absolute())]
    trace, replayed = kprof.load("t"), []
    with pytest.warns(RuntimeWarning, match="counted once"):
        assert len(trace.spans()["name"]) == 6
    with pytest.warns(RuntimeWarning, match="counted once"):
        trace.replay(replayed.append)
    assert replayed == events


@pytest.mark.parametrize("names_swapped", [False, True])
@pytest.mark.parametrize("later_calls", [1, 20_000])  # the file keeps its length, or grows
def test_an_earlier_copy_is_the_one_that_is_left_out(later_calls, names_swapped):
    file = File("t", 1)
    file.span(label("step"), MS)
    early = file.path.read_bytes()
    for _ in range(later_calls):
        file.span(label("step"), MS)
    path = file.end(fmt.RUNNING)
    if names_swapped:
        path.rename(copy_of(path))
    (path if names_swapped else copy_of(path)).write_bytes(early)
    assert Result("t").calls == {"step": 1 + later_calls}


def test_a_copy_does_not_hide_that_a_file_is_lost():
    first, second = forged.plain("t", processes=2)
    Path("t/run.json").write_text('{"kprof_format": 1, "files": 2}')
    shutil.copy(first, copy_of(first))
    second.unlink()
    assert "1 of the 2 files" in Result("t")["findings"][0]["message"]


@pytest.mark.parametrize(
    ("command", "traces"),
    [*((command, "t") for command in COMMANDS), ("report", "u ./u"), ("export -o out.json", "u u")],
)
def test_every_command_counts_once_and_says_so_once(command, traces, run_main):
    path = forged.plain("t", processes=1)[0]
    shutil.copytree("t", "u")
    shutil.copy(path, copy_of(path))
    done = run_main(*command.split(), *traces.split())
    assert done.returncode == 0
    assert " ".join((done.stdout + done.stderr).split()).count("is counted once") == 1
    if command.startswith("export"):
        exported = json.loads(Path("out.json").read_text())["traceEvents"]
        assert sum(event["ph"] == "B" for event in exported) == 2


def test_the_viewer_keeps_counting_once_when_a_copy_appears(clock):
    with kprof.record("t", auto=False):
        analysis = LiveAnalysis("t")
        (path,) = Path("t").glob("*.kpt")
        for calls, name in enumerate(("a.kpt", "z.kpt", copy_of(path).name), 1):
            with kprof.region("step"):
                clock.advance(1)
            shutil.copy(path, path.with_name(name))
            analysis.read()
            summary = analysis.snapshot().summary
            assert (summary["rows"][0]["calls"], summary["processes"]) == (calls, 1)
    assert "duplicate-files" in [finding["code"] for finding in summary["findings"]]
