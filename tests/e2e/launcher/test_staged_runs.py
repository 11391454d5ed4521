"""Staging and gathering, where a program starts workers, forks or is killed."""

import os
import shutil
from pathlib import Path

import kprof
from kprof.cli import main
from kprof.tracefile.directory import staging
from kprof.tracefile.read.events import EventStream
from kprof.tracefile.read.run import open_run
from support.helpers import Result, assert_one_line_error
from support.mounts import fake_mounts
from support.reading_helpers import count_trace_files

KILLED_BEFORE_GATHERING = """
    import os, kprof
    with kprof.record("t", auto=False, local_dir="disk"):
        kprof.fence("f")
        os.kill(os.getpid(), 9)
"""


def test_a_trace_on_the_network_is_recorded_locally_with_its_workers(tmp_path, monkeypatch, python):
    mount = fake_mounts(tmp_path, monkeypatch)
    mount("home", "nfs")
    disk = os.path.abspath("disk")
    assert staging.describe("home") == f"on nfs; traces are recorded under {disk}, and gathered"
    assert staging.describe(".") == "on a local disk; traces are recorded in place"
    with kprof.record("home/t", auto=False) as recording:
        kprof.fence("f")
        python("-c", "import kprof; kprof.fence('f')")
        assert (count_trace_files("home"), count_trace_files("disk"), Result(recording).calls) == (
            0,
            2,
            {"f": 2},
        )
    assert (count_trace_files("home"), os.listdir("disk"), len(os.listdir("home/t"))) == (2, [], 3)
    assert (Result("home/t").calls, Result("home/t").codes) == ({"f": 2}, [])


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
    assert (os.listdir("disk"), count_trace_files("t"), Result("t").calls) == ([], 1, {"f": 1})


def test_a_process_on_another_host_than_its_launcher_gathers_its_own_files(python):
    os.mkdir("t")
    Path("t/run.json").write_text('{"kprof_format": 1}')
    env = {
        "KPROF_OUTPUT": "t",
        "_KPROF_LAUNCHED": "",
        staging.STAGING_VARIABLE: "far",
        staging.LOCAL_DIR_VARIABLE: "disk",
    }
    code = "import glob, kprof; kprof.fence('f'); print(len(glob.glob('disk/*/*.kpt')))"
    assert python("-c", code, env=env).stdout == "1\n"
    assert (os.listdir("disk"), Result("t").calls, Result("t").codes) == ([], {"f": 1}, [])


def test_what_was_never_gathered_is_named_and_can_be_fetched(script, python, capsys):
    python(script(KILLED_BEFORE_GATHERING))
    assert (Result("t").calls, Result("t").codes) == ({"f": 1}, ["killed", "not-gathered"])
    os.rename("disk", "elsewhere")
    (finding,) = Result("t")["findings"]
    assert (Result("t")["complete"], "`kprof gather " in finding["message"]) == (False, True)
    assert (main(["gather", "t"]), "is gone" in capsys.readouterr().err) == (1, True)
    os.rename("elsewhere", "disk")
    assert (main(["gather", "t"]), os.listdir("disk"), count_trace_files("t")) == (0, [], 1)
    assert (Result("t").calls, Result("t").codes) == ({"f": 1}, ["killed"])


def test_force_also_replaces_what_was_never_gathered(script, python):
    python(script(KILLED_BEFORE_GATHERING))
    with kprof.record("t", auto=False, force=True):
        pass
    assert (os.listdir("disk"), Result("t").calls, Result("t").codes) == ([], {}, [])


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


def test_an_unusable_local_folder_is_refused_before_the_run(script, cli):
    name = script("print('ran')")
    done = cli("run", "--local-dir", f"{name}/x", name)
    assert_one_line_error(done, "cannot record under", "choose another")
    assert (done.stdout, os.listdir()) == ("", [name])


def test_replacing_a_copy_of_a_trace_keeps_the_staged_files_of_the_original(script, python):
    python(script(KILLED_BEFORE_GATHERING))
    shutil.copytree("t", "copy")
    with kprof.record("copy", auto=False, force=True):
        pass
    assert (Result("t").calls, Result("copy").calls) == ({"f": 1}, {})


def test_a_reader_misses_nothing_if_the_files_are_gathered_while_it_reads(
    script, python, monkeypatch
):
    python(script(KILLED_BEFORE_GATHERING))
    early = open_run("t")

    def gather_just_before_listing(stage):
        stage.gather()
        return []

    monkeypatch.setattr(staging.StagingFolder, "files", gather_just_before_listing)
    for run in (open_run("t"), early):
        timeline = EventStream(run)
        assert ([entry.name for entry in timeline], timeline.problems) == (["f", "f"], [])
