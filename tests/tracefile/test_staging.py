"""Recording on a host's own disk, and gathering the files."""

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
from kprof.tracefile.read.events import Timeline
from kprof.tracefile.read.run import open_run
from support.helpers import Result, assert_one_line_error

KILLED = """
    import os, kprof
    with kprof.record("t", auto=False, local_dir="disk"):
        kprof.fence("f")
        os.kill(os.getpid(), 9)
"""


def files(place):
    return len(list(Path(place).rglob("*.kpt")))


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Stand in for the system's table of mounts, and make `disk` the place for scratch files."""
    table = tmp_path / "mountinfo"
    table.write_text("1 0 8:1 / / rw - ext4 /dev/sda1 rw\n")
    monkeypatch.setattr(staging, "_MOUNT_TABLE", str(table))
    os.mkdir("disk")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "disk"))

    def mount(name, kind):
        os.makedirs(name, exist_ok=True)
        point = os.path.realpath(name).replace(" ", r"\040")
        with table.open("a") as file:
            file.write(f"2 1 0:9 / {point} rw shared:1 - {kind} server:/x rw\n")

    return mount


def test_network_file_systems_are_told_by_the_innermost_mount(mount):
    for kind in ("nfs", "nfs4", "lustre", "gpfs", "cifs", "beegfs", "ceph", "9p", "fuse.sshfs"):
        mount("my home", kind)
        assert staging.network_type("my home/new/t") == kind
    for kind in ("xfs", "tmpfs", "fuseblk", "fuse.fuse-overlayfs"):
        mount("my home/inner", kind)
        assert staging.network_type("my home/inner/t") is None
    os.symlink("my home", "link")
    assert (staging.network_type("link/t"), staging.network_type("my homes")) == (
        "fuse.sshfs",
        None,
    )


def test_a_trace_on_the_network_is_recorded_locally_with_its_workers(mount, python):
    mount("home", "nfs")
    disk = os.path.abspath("disk")
    assert staging.describe("home") == f"on nfs; traces are recorded under {disk}, and gathered"
    assert staging.describe(".") == "on a local disk; traces are recorded in place"
    with kprof.record("home/t", auto=False) as recording:
        kprof.fence("f")
        python("-c", "import kprof; kprof.fence('f')")
        assert (files("home"), files("disk"), Result(recording).calls) == (0, 2, {"f": 2})
    assert (files("home"), os.listdir("disk"), len(os.listdir("home/t"))) == (2, [], 3)
    assert (Result("home/t").calls, Result("home/t").codes) == ({"f": 2}, [])


def test_it_can_be_turned_off_and_scratch_on_the_network_is_passed_over(mount, monkeypatch):
    mount("home", "lustre")
    with kprof.record("home/t", auto=False, local_dir="off"):
        assert files("home") == 1
    monkeypatch.setenv("SLURM_TMPDIR", os.path.abspath("home"))
    with kprof.record("home/u", auto=False):
        assert (files("home"), files("disk")) == (1, 1)


def test_kprof_run_gathers_what_a_killed_program_left(script, cli):
    name = script("""
        import glob, os, kprof
        kprof.fence("f")
        print(len(glob.glob("t/*.kpt")), len(glob.glob("disk/*/*.kpt")), flush=True)
        os.kill(os.getpid(), 9)
    """)
    done = cli("run", "-o", "t", "--local-dir", "disk", name)
    assert (done.stdout, done.returncode, "SIGKILL" in done.stderr) == ("0 1\n", -9, True)
    assert (os.listdir("disk"), Result("t").calls, Result("t").codes) == ([], {"f": 1}, ["killed"])


def test_the_files_are_gathered_though_kprof_is_killed_too(script, cli):
    name = script("import os, kprof; kprof.fence('f'); os.killpg(0, 9)")
    cli("run", "-o", "t", name, env={"KPROF_LOCAL_DIR": "disk"}, start_new_session=True)
    assert (os.listdir("disk"), files("t"), Result("t").calls) == ([], 1, {"f": 1})


def test_a_process_far_from_its_launcher_gathers_for_itself(python):
    os.mkdir("t")
    Path("t/run.json").write_text('{"kprof_format": 1}')
    env = {"KPROF_OUTPUT": "t", "_KPROF_LAUNCHED": "", staging.STAGE: "far", staging.CHOICE: "disk"}
    code = "import glob, kprof; kprof.fence('f'); print(len(glob.glob('disk/*/*.kpt')))"
    assert python("-c", code, env=env).stdout == "1\n"
    assert (os.listdir("disk"), Result("t").calls, Result("t").codes) == ([], {"f": 1}, [])


def test_what_was_never_gathered_is_named_and_can_be_fetched(script, python, capsys):
    python(script(KILLED))
    assert (Result("t").calls, Result("t").codes) == ({"f": 1}, ["killed", "not-gathered"])
    os.rename("disk", "elsewhere")
    (found,) = Result("t")["findings"]
    assert (Result("t")["complete"], "`kprof gather " in found["message"]) == (False, True)
    assert (main(["gather", "t"]), "is gone" in capsys.readouterr().err) == (1, True)
    os.rename("elsewhere", "disk")
    assert (main(["gather", "t"]), os.listdir("disk"), files("t")) == (0, [], 1)
    assert (Result("t").calls, Result("t").codes) == ({"f": 1}, ["killed"])


def test_force_also_replaces_what_was_never_gathered(script, python):
    python(script(KILLED))
    with kprof.record("t", auto=False, force=True):
        pass
    assert (os.listdir("disk"), Result("t").calls, Result("t").codes) == ([], {}, [])


def test_a_gathering_that_fails_says_so_and_loses_nothing(monkeypatch, capsys):
    def full(_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with monkeypatch.context() as patch, kprof.record("t", auto=False, local_dir="disk"):
        kprof.fence("f")
        patch.setattr(os, "fsync", full)
    assert "Disk quota exceeded. They stay in " in capsys.readouterr().err
    assert (files("disk"), len(os.listdir("t")), Result("t").calls) == (1, 2, {"f": 1})


def test_a_run_is_not_gathered_from_under_its_program(capsys):
    with kprof.record("t", auto=False, local_dir="disk"):
        assert (main(["gather", "t"]), files("disk")) == (2, 1)
    assert "still being recorded" in capsys.readouterr().err


def test_a_forked_child_leaves_the_gathering_to_its_parent(script, python):
    name = script("""
        import os, sys, kprof
        with kprof.record("t", auto=False, local_dir="disk"):
            if not os.fork():
                sys.exit()
            os.wait()
            kprof.fence("f")
    """)
    assert (python(name).stderr, Result("t").calls) == ("", {"f": 1})


def test_the_viewer_follows_a_run_through_its_gathering():
    with kprof.record("t", auto=False, local_dir="disk"):
        kprof.fence("f")
        watch = LiveAnalysis("t")
        watch.read()
        assert watch.picture().summary["rows"][0]["calls"] == 1
        kprof.fence("f")
    watch.read()
    picture = watch.picture()
    assert (picture.notice, picture.ended, picture.summary["rows"][0]["calls"]) == (None, True, 2)


def test_a_note_cannot_have_another_folder_removed():
    with kprof.record("t", auto=False):
        pass
    os.mkdir("mine")
    Path("t", f"local-{'0' * 16}.json").write_text(json.dumps({"path": os.path.abspath("mine")}))
    assert (folder.scan("t").stages, main(["gather", "t"]), os.path.isdir("mine")) == ((), 0, True)


def test_a_place_that_cannot_be_used_is_refused_before_the_run(script, cli):
    name = script("print('ran')")
    done = cli("run", "--local-dir", f"{name}/x", name)
    assert_one_line_error(done, "cannot record under", "choose another")
    assert (done.stdout, os.listdir()) == ("", [name])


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


def test_files_that_cannot_be_listed_are_not_taken_for_none(monkeypatch, capsys):
    def failing(_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch, kprof.record("t", auto=False, local_dir="disk"):
        kprof.fence("f")
        patch.setattr(os, "listdir", failing)
    assert ("They stay in" in capsys.readouterr().err, Result("t").calls) == (True, {"f": 1})


def test_replacing_a_copy_of_a_trace_spares_the_files_of_the_first(script, python):
    python(script(KILLED))
    shutil.copytree("t", "copy")
    with kprof.record("copy", auto=False, force=True):
        pass
    assert (Result("t").calls, Result("copy").calls) == ({"f": 1}, {})


def test_a_link_or_another_users_folder_is_no_stage(monkeypatch):
    os.mkdir("t")
    stage = staging.begin(os.path.abspath("t"), None, "disk")
    Path(stage.path, "a.kpt").touch()
    target = sinks.RecordingOptions("t", False, 0, None, "", stage=stage.path)
    assert (target.place, len(stage.files())) == (stage.path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert (target.place, len(stage.files())) == ("t", 1)  # the note's owner vouches for it
    os.rename(stage.path, "other")
    os.symlink(os.path.abspath("other"), stage.path)
    assert (target.place, stage.files(), main(["gather", "t"]), files("t")) == ("t", [], 1, 0)


def test_a_gathering_that_was_killed_leaves_no_hidden_copy():
    with kprof.record("t", auto=False, local_dir="disk"):
        (stage,) = folder.scan("t").stages
        Path("t", stage._draft_prefix + "0").touch()
    assert list(Path("t").glob(".*")) == []


def test_a_reader_that_a_gathering_overtakes_misses_nothing(script, python, monkeypatch):
    python(script(KILLED))
    early = open_run("t")
    monkeypatch.setattr(staging.Stage, "files", lambda self: self.gather() and [])
    for run in (open_run("t"), early):
        timeline = Timeline(run)
        assert ([one.name for one in timeline], timeline.problems) == (["f", "f"], [])


def test_events_are_followed_through_a_gathering_and_come_once():
    with kprof.record("t", auto=False, local_dir="disk"):
        kprof.mark("before")
        timeline = Timeline(open_run("t"))
        lots = timeline.follow("t")
        names = [one.name for one in next(lots)]
        kprof.mark("after")
    names += [one.name for lot in lots for one in lot]
    assert (names, timeline.problems) == (["before", "after"], [])
