"""The file of library symbols counts as part of its trace."""

import os
from pathlib import Path

import pytest

from kprof.report.atomic_write import belongs_to_a_trace
from kprof.tracefile.directory import folder
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.layout import SYMBOLS_NAME
from kprof.tracefile.read.run import open_run
from support.forged_samples import typical


def claim(path="t", force=True):
    return Claim(path, force, "force it")


@pytest.fixture
def symbols():
    """Forge the trace "t", and return the paths of its symbols and of an abandoned draft."""
    typical("t")
    Path("t", f"{SYMBOLS_NAME}.new").touch()
    return [Path("t", SYMBOLS_NAME), Path("t", f"{SYMBOLS_NAME}.new")]


def test_they_are_not_foreign_even_when_nothing_else_is_left(symbols):
    (trace_file,) = folder.scan("t").files
    os.unlink(trace_file)
    assert folder.prepare("t").others == []


def test_a_shell_pattern_may_name_them_and_a_report_may_not_overwrite_them(symbols):
    run = open_run(*map(str, Path("t").iterdir()))
    assert (len(run.processes), run.problems) == (1, [])
    assert all(belongs_to_a_trace(str(path)) for path in symbols)
    assert not belongs_to_a_trace(SYMBOLS_NAME)


def test_replacing_a_trace_removes_them(symbols):
    claim()
    assert os.listdir("t") == ["run.json"]


def test_replacing_a_trace_removes_those_of_its_repeats():
    claim().update(repeats=2)
    typical("t/repeat-1")
    claim()
    assert os.listdir("t") == ["run.json"]


def test_a_rank_that_joins_keeps_them_and_one_that_replaces_its_files_does_not(monkeypatch):
    def claim_as(rank):
        monkeypatch.setenv("OMPI_COMM_WORLD_RANK", str(rank))
        claim()

    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    claim_as(0)
    typical("t", claim=0)
    claim_as(1)
    assert Path("t", SYMBOLS_NAME).exists()
    claim_as(0)
    assert not Path("t", SYMBOLS_NAME).exists()
