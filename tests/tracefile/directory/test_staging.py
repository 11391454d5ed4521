"""Recording into a staging folder on a local disk, and gathering the files."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from kprof.cli import main
from kprof.core import sinks
from kprof.tracefile.directory import folder, staging
from kprof.tracefile.read.events import EventStream
from kprof.tracefile.read.run import open_run
from support.helpers import Result
from support.mounts import fake_mounts
from support.reading_helpers import count_trace_files


@pytest.fixture
def mount(tmp_path, monkeypatch):
    return fake_mounts(tmp_path, monkeypatch)


def test_the_innermost_mount_decides_whether_a_path_is_on_the_network(mount):
    for fs_type in ("nfs", "nfs4", "lustre", "gpfs", "cifs", "beegfs", "ceph", "9p", "fuse.sshfs"):
        mount("my home", fs_type)
        assert staging.network_type("my home/new/t") == fs_type
    for fs_type in ("xfs", "tmpfs", "fuseblk", "fuse.fuse-overlayfs"):
        mount("my home/inner", fs_type)
        assert staging.network_type("my home/inner/t") is None
    os.symlink("my home", "link")
    assert (staging.network_type("link/t"), staging.network_type("my homes")) == (
        "fuse.sshfs",
        None,
    )


def test_staging_can_be_turned_off_and_skips_scratch_folders_on_the_network(mount, monkeypatch):
    mount("home", "lustre")
    with kprof.record("home/t", auto=False, local_dir="off"):
        assert count_trace_files("home") == 1
    monkeypatch.setenv("SLURM_TMPDIR", os.path.abspath("home"))
    with kprof.record("home/u", auto=False):
        assert (count_trace_files("home"), count_trace_files("disk")) == (1, 1)


def test_a_gathering_that_fails_says_so_and_loses_nothing(monkeypatch, capsys):
    def full(_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with monkeypatch.context() as patch, kprof.record("t", auto=False, local_dir="disk"):
        kprof.fence("f")
        patch.setattr(os, "fsync", full)
    assert "Disk quota exceeded. They stay in " in capsys.readouterr().err
    assert (count_trace_files("disk"), len(os.listdir("t")), Result("t").calls) == (1, 2, {"f": 1})


def test_files_are_not_gathered_while_their_program_runs(capsys):
    with kprof.record("t", auto=False, local_dir="disk"):
        assert (main(["gather", "t"]), count_trace_files("disk")) == (2, 1)
    assert "still being recorded" in capsys.readouterr().err


def test_the_viewer_follows_a_run_through_its_gathering():
    with kprof.record("t", auto=False, local_dir="disk"):
        kprof.fence("f")
        analysis = LiveAnalysis("t")
        analysis.read()
        assert analysis.snapshot().summary["rows"][0]["calls"] == 1
        kprof.fence("f")
    analysis.read()
    snapshot = analysis.snapshot()
    assert (snapshot.notice, snapshot.ended, snapshot.summary["rows"][0]["calls"]) == (
        None,
        True,
        2,
    )


def test_a_forged_pointer_file_cannot_get_another_folder_removed():
    with kprof.record("t", auto=False):
        pass
    os.mkdir("mine")
    Path("t", f"local-{'0' * 16}.json").write_text(json.dumps({"path": os.path.abspath("mine")}))
    assert (folder.scan("t").stages, main(["gather", "t"]), os.path.isdir("mine")) == ((), 0, True)


def test_a_trace_that_is_moved_during_its_run_keeps_its_events(capsys):
    with kprof.record("t", auto=False, local_dir="disk"):
        kprof.fence("f")
        os.rename("t", "moved")
    assert "if it was moved, run `kprof gather`" in capsys.readouterr().err
    assert (main(["gather", "moved"]), os.listdir("disk")) == (0, [])
    assert Result("moved").calls == {"f": 1}


def test_a_disk_that_is_cleared_during_the_run_leaves_the_trace_incomplete(capsys):
    with kprof.record("t", auto=False, local_dir="disk"):
        shutil.rmtree("disk")
    assert ("is gone" in capsys.readouterr().err, Result("t")["complete"]) == (True, False)


def test_a_staging_folder_that_cannot_be_listed_is_not_treated_as_empty(monkeypatch, capsys):
    def failing(_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch, kprof.record("t", auto=False, local_dir="disk"):
        kprof.fence("f")
        patch.setattr(os, "listdir", failing)
    assert ("They stay in" in capsys.readouterr().err, Result("t").calls) == (True, {"f": 1})


def test_a_link_or_another_users_folder_is_not_trusted_for_staging(monkeypatch):
    os.mkdir("t")
    stage = staging.begin(os.path.abspath("t"), None, "disk")
    Path(stage.path, "a.kpt").touch()
    target = sinks.RecordingOptions("t", False, 0, None, "", stage=stage.path)
    assert (target.write_folder, len(stage.files())) == (stage.path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert (target.write_folder, len(stage.files())) == (
            "t",
            1,
        )  # the pointer file has the same owner
    os.rename(stage.path, "other")
    os.symlink(os.path.abspath("other"), stage.path)
    assert (target.write_folder, stage.files(), main(["gather", "t"]), count_trace_files("t")) == (
        "t",
        [],
        1,
        0,
    )


def test_a_gathering_that_was_killed_leaves_no_hidden_copy():
    with kprof.record("t", auto=False, local_dir="disk"):
        (stage,) = folder.scan("t").stages
        Path("t", stage._draft_prefix + "0").touch()
    assert list(Path("t").glob(".*")) == []


def test_followed_events_appear_once_each_across_a_gathering():
    with kprof.record("t", auto=False, local_dir="disk"):
        kprof.mark("before")
        timeline = EventStream(open_run("t"))
        batches = timeline.follow("t")
        names = [entry.name for entry in next(batches)]
        kprof.mark("after")
    names += [entry.name for batch in batches for entry in batch]
    assert (names, timeline.problems) == (["before", "after"], [])
