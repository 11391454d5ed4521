"""The client's copy of a worker's file that is folded, and so is rewritten in place."""

import json
import os
import random
from pathlib import Path

import msgpack
import pytest

import kprof
from kprof.integrations.dask import uploader
from kprof.integrations.dask.receiver import FileCopy
from kprof.integrations.dask.uploader import Outbox
from kprof.tracefile import fold_layout
from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import OvertakenError
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import open_run
from support import forged

LIMIT = 96 << 10


class Link:
    """A forged worker, whose calls of "step" last 1, 2, 3... ns, and the copy of its file."""

    def __init__(self, flags=0, may_fold=True):
        self.file = forged.File("outbox", os.getpid(), max_size=LIMIT, flags=flags)
        self.outbox = Outbox("outbox", may_fold)
        self.copy = None
        self.calls = 0
        self.step_names = set()
        os.mkdir("copy")

    def work(self, calls):
        for _ in range(calls):
            self.calls += 1
            self.file.span(forged.label("step"), self.calls, {fmt.FIELD_BYTES: 8})

    def upload(self, last=False):
        for update in msgpack.unpackb(msgpack.packb(self.outbox.read_updates(last))):
            if self.copy is None:
                self.copy = FileCopy("copy", update["identity"], json.loads(update["meta"]), LIMIT)
            self.step_names.update(name for name, *_ in update.get("steps", ()))
            self.copy.apply(update)

    def catch_up(self, last=False):
        self.upload(last)
        while self.outbox.has_more:
            self.upload(last)

    def copied_calls(self):
        """Return how many calls the copy has, after checking that they are the first so many."""
        reader = Reader(open_run("copy").processes[0], from_totals=True)
        spans = reader.checkpoint and reader.checkpoint[fold_layout.SPANS]
        calls, total_ns = (int(spans[key].sum()) if spans else 0 for key in ("count", "total_ns"))
        assert total_ns == calls * (calls + 1) // 2
        for batch in reader.batches():
            for end_ns in batch.time[batch.kind == fmt.END].tolist():
                calls += 1
                assert end_ns == calls * (calls + 1) // 2
        assert reader.damage is None or "lacks its last seconds" in reader.damage
        return calls

    def finish(self):
        """Check that the finished copy has the same totals and timeline as the worker's file."""
        self.file.end()
        self.catch_up(last=True)
        self.copy.close()
        copied, original = (kprof.load(name).summary().to_dict() for name in ("copy", "outbox"))
        assert copied["complete"] and copied["rows"][0]["calls"] == self.calls
        for key in ("rows", "folded_spans", "folding"):
            assert copied[key] == original[key]
        copied, original = (Reader(open_run(name).processes[0]) for name in ("copy", "outbox"))
        assert times(copied) == times(original)
        assert os.listdir("copy") == [os.path.basename(self.copy.path)]


def times(reader, growing=False):
    return [ns for batch in reader.batches(growing=growing) for ns in batch.time.tolist()]


def test_an_upload_that_keeps_up_sends_each_record_once_and_reuses_the_copys_space():
    link = Link()
    for _ in range(40):
        link.work(100)
        link.catch_up()
        assert link.copied_calls() == link.calls
    assert link.step_names == {"write", "free"}
    link.finish()
    assert Path(link.copy.path).stat().st_size <= LIMIT


@pytest.mark.parametrize("flags", [0, fmt.FILE_TOTALS_ONLY], ids=["size limit", "totals only"])
def test_the_copy_is_right_after_every_step_however_far_the_upload_falls_behind(monkeypatch, flags):
    monkeypatch.setattr(uploader, "UPLOAD_BYTES", 1)  # one step at a time
    link, pick = Link(flags), random.Random(flags)
    for burst in [1200, 300, 2500, 10, 600, 2500, 1]:
        link.work(burst)
        for _ in range(pick.choice([3, 40])):
            link.upload()
            link.copied_calls()
            link.work(pick.choice([0, 0, 30]))
    assert {"draft", "publish"} <= link.step_names
    link.finish()
    assert Path(link.copy.path).stat().st_size <= 2 * LIMIT


def test_totals_arrive_from_a_worker_that_is_always_ahead_of_its_upload(monkeypatch):
    monkeypatch.setattr(uploader, "UPLOAD_BYTES", 1)
    link = Link()
    link.work(1000)
    link.catch_up()
    follower = Reader(open_run("copy").processes[0], from_totals=True)
    times(follower, growing=True)
    for _ in range(2):
        link.work(2000)
        link.upload()  # starts a draft
        calls_then = link.calls
        link.work(2000)
        link.step_names.clear()
        while "publish" not in link.step_names:
            link.upload()
            link.copied_calls()
        assert calls_then - 200 < link.copied_calls() <= calls_then
        with pytest.raises(OvertakenError):
            times(follower, growing=True)
        follower = Reader(open_run("copy").processes[0], from_totals=True)
        assert times(follower, growing=True) == []


def test_a_worker_that_is_killed_during_a_draft_leaves_the_copy_as_it_was(monkeypatch):
    link = Link()
    link.work(500)
    link.catch_up()
    link.work(3000)
    monkeypatch.setattr(uploader, "UPLOAD_BYTES", 10_000)
    link.upload()
    assert len(os.listdir("copy")) == 2
    link.copy.close()
    summary = kprof.load("copy").summary().to_dict()
    assert (summary["rows"][0]["calls"], summary["complete"]) == (500, False)
    assert len(os.listdir("copy")) == 1


def test_a_client_that_cannot_copy_a_folded_file_gets_an_incomplete_copy():
    link = Link(may_fold=False)
    link.work(500)
    link.catch_up()
    link.work(3000)
    link.file.end()
    link.catch_up(last=True)
    assert (link.step_names, link.copy.is_complete, link.copied_calls()) == (set(), False, 500)


@pytest.mark.parametrize(
    "steps",
    [
        [["free", 99]],
        [["draft"]],
        [["write", 99, 4096, 1, 0, 5, b"", 0]],
        [["write", number, 4096, 1, 0, 0, b"", 0] for number in range(9, 99)],
        [["rename", "../x"]],
    ],
)
def test_malformed_steps_are_refused(steps):
    link = Link()
    link.work(1)
    link.file.end()
    [update] = link.outbox.read_updates(last=True)
    copy = FileCopy("copy", update["identity"], {}, LIMIT)
    with pytest.raises((ValueError, LookupError)):  # the table of workers reports these
        copy.apply(update | {"steps": steps})
    assert not copy.is_complete
