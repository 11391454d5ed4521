"""What a release has made public keeps working, and what it has stored still opens."""

import json
import re

import pytest

import kprof
from support.helpers import REPOSITORY, c_engine_only
from support.public_surface import LIST, surface, update, variables

TESTS = str(REPOSITORY / "tests")
STORED = sorted((REPOSITORY / "tests/stored").glob("*/*.json"))


def test_the_public_names_arguments_and_flags_are_those_listed():
    """A listed line may only gain optional arguments. `python tests/public_surface.py` adds new."""
    assert surface() == LIST.read_text().splitlines()


def test_updating_the_list_adds_lines_and_drops_none(tmp_path):
    path = tmp_path / "public.txt"
    path.write_text("kprof.mark(name)\n")
    update(path)
    assert path.read_text().splitlines() == surface()

    path.write_text("kprof.gone()\n")
    with pytest.raises(SystemExit, match=r"kprof\.gone"):
        update(path)
    assert path.read_text() == "kprof.gone()\n"


def test_every_variable_that_kprof_reads_is_documented():
    sources = [p for p in (REPOSITORY / "kprof").rglob("*") if p.suffix in (".py", ".c")]
    read = {name for path in sources for name in re.findall(r'"(KPROF_\w+)"', path.read_text())}
    assert read - {"KPROF_ENTER"} == variables()


def only_keys_of(old, new):
    """Return `new` without the keys that later releases have added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: only_keys_of(old[key], new[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(only_keys_of, old, new))
    return new


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_trace_gives_what_its_own_release_read_in_it(path):
    then, trace = json.loads(path.read_text()), kprof.load(path.with_suffix(""))
    assert [f"{e.time_ns} {e.pid} {e.track_id} {e}" for e in trace.events()] == then["events"]

    old, new = then["summary"], trace.summary().to_dict()
    old_findings, new_findings = (
        {(found["code"], found["name"]) for found in summary.pop("findings")}
        for summary in (old, new)
    )
    assert old_findings <= new_findings
    assert only_keys_of(old, new) == old


def test_a_stored_summary_can_be_compared_with_its_trace(cli, tmp_path):
    for path in (path for path in STORED if path.stem == "everything"):
        (tmp_path / "old.json").write_text(json.dumps(json.loads(path.read_text())["summary"]))
        done = cli("diff", "old.json", path.with_suffix(""), "--fail-above", "1")
        assert (done.returncode, done.stderr) == (0, "")
        assert "sum" in done.stdout


@pytest.mark.parametrize("case", ["everything", pytest.param("details", marks=c_engine_only)])
def test_the_program_for_the_next_stored_trace_runs_to_its_end(cli, case):
    done = cli("run", f"{TESTS}/stored/program.py", case, "t", env={"PYTHONPATH": TESTS})
    assert done.returncode == 0, done.stderr
