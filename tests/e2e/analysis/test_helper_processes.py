"""Reading a trace's files in helper processes, as `--jobs` does."""

import pickle
import threading

import pytest

import kprof
from kprof.analysis.filter.reader import make_filter
from kprof.analysis.parallel import local
from kprof.analysis.summary.build import summarize
from kprof.tracefile.read.run import open_run
from support import forged


@pytest.fixture
def shards_returned(monkeypatch):
    """Make the caller wait until a helper has finished a shard.

    Return a list that says, for each shard that a helper took, whether a result came back.
    """
    returned, finish, read_files = [], local._Work.finish, local.read_files
    arrived = threading.Event()

    def finish_and_record(self, shard, result):
        finish(self, shard, result)
        if isinstance(threading.current_thread(), local._Helper):
            returned.append(result is not None)
            arrived.set()

    def wait_and_read(*args):
        assert arrived.wait(200)
        return read_files(*args)

    monkeypatch.setattr(local._Work, "finish", finish_and_record)
    monkeypatch.setattr(local, "read_files", wait_and_read)
    return returned


def test_helpers_give_the_same_summary_and_join_no_recording(shards_returned):
    forged.varied("t", 3, 6)
    expected = summarize(open_run("t"), None, make_filter("a", 1))
    with kprof.record("outer", auto=False) as outer:
        summary = kprof.load("t").summary(within="a", skip_first=1, jobs=3)
    assert summary.to_dict() == expected
    assert shards_returned and all(shards_returned)
    assert outer.summary().to_dict()["processes"] == 1


def test_the_shard_of_a_helper_that_dies_is_read_by_the_caller(shards_returned, monkeypatch):
    forged.varied("t", 3, 4)
    handshake = pickle.dumps(local.build())
    monkeypatch.setattr(
        local, "_HELPER_CODE", f"import os; os.write(0, {handshake!r}); os.read(0, 1)"
    )
    assert kprof.load("t").summary(jobs=2).to_dict() == summarize(open_run("t"))
    assert shards_returned == [False]


def test_a_script_with_no_main_guard_runs_once_and_is_never_forked(script, python):
    forged.plain("t")
    source = """
        import os, kprof
        from pathlib import Path
        with open("runs", "a") as runs:
            print("ran", file=runs)
        os.register_at_fork(before=lambda: print("forked"))
        print(kprof.load("t").summary(jobs=3).to_dict()["rows"][0]["calls"])
        try:
            os.wait()
        except ChildProcessError:
            print("no child is left", Path("runs").read_text())
        """
    done = python("-W", "error", script(source))
    assert (done.stdout, done.stderr) == ("6\nno child is left ran\n\n", "")
