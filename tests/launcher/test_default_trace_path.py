"""The folder that `kprof run` chooses when it has no `-o`."""

import os

from kprof.launcher.supervisor import default_trace_path
from kprof.tracefile.directory.claim import Claim
from support import rank_helpers

set_rank = rank_helpers.set_rank  # a fixture


def test_each_job_gets_one_folder(set_rank):
    paths = []
    for rank, name in ((0, "a"), (1, "b"), (1, "a"), (0, "b"), (1, "a"), (0, "a")):
        set_rank(rank, 2, name)
        paths.append(default_trace_path("app.py", False))
        Claim(paths[-1], False, "")
    assert paths == ["app.kprof", "app.2.kprof"] * 2 + ["app.3.kprof"] * 2
    assert sorted(os.listdir()) == sorted(set(paths))


def test_runs_that_have_a_rank_but_no_job_get_separate_folders(monkeypatch):
    for rank in "12":
        monkeypatch.setenv("RANK", rank)
        assert default_trace_path("app.py", False) == f"app.rank{rank}.kprof"


def test_an_unnamed_job_joins_neither_a_concurrent_job_nor_a_finished_one(set_rank, monkeypatch):
    def path(rank, port):
        set_rank(rank, 2)
        monkeypatch.setenv("MASTER_PORT", port)
        return default_trace_path("app.py", False)

    claim = Claim(path(0, "29500"), False, "")
    assert [path(1, "29501"), path(1, "29500")] == ["app.2.kprof", "app.kprof"]
    claim.update(start_unix_ns=1, end_ns=1)
    assert [path(1, "29500"), path(0, "29500")] == ["app.3.kprof"] * 2
