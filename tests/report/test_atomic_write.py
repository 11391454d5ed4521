"""Every report's file appears whole or not at all, wherever a plain write would have worked."""

import builtins
import errno
import os
import tempfile
from pathlib import Path

import pytest

import kprof
from kprof.cli import main
from support.helpers import recorded


@pytest.fixture(autouse=True)
def trace(clock):
    with recorded("t"), kprof.region("solve"):
        clock.advance(1000)


def test_a_full_disk_leaves_each_old_report(python):
    names = ["r.csv", "r.html", "r.json", "r.txt"]
    for name in names:
        Path(name).write_text("old")
    code = f"""if True:
        import resource, kprof
        from kprof.cli import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))
        print([main(["report", "t", "-o", name]) for name in {names}])
        try:
            kprof.load("t").write_html("r.html")
        except OSError as error:
            print(error.strerror)
    """
    done = python("-B", "-c", code)
    assert done.stdout == "[2, 2, 2, 2]\nFile too large\n"
    assert all(f"cannot write {name}: File too large" in done.stderr for name in names)
    assert [Path(name).read_text() for name in names] == ["old"] * 4
    assert sorted(os.listdir()) == [*names, "t"]


@pytest.mark.parametrize("obstacle", ["hard link", "mount point", "read-only folder"])
def test_a_file_that_cannot_be_replaced_is_filled(obstacle, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    def no_new_files(path, mode="r", *more, real=open, **options):
        if "x" in mode:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, mode, *more, **options)

    Path("r.csv").write_text("old" * 10_000)
    os.mkdir("scratch")
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("scratch"))
    if obstacle == "hard link":
        os.link("r.csv", "t/.other")
    elif obstacle == "mount point":
        monkeypatch.setattr(os, "replace", busy)
    else:
        monkeypatch.setattr(builtins, "open", no_new_files)
    inode = os.stat("r.csv").st_ino
    assert main(["report", "t", "-o", "r.csv"]) == 0
    _, row = Path("r.csv").read_text().splitlines()
    assert (row.startswith("solve,"), os.stat("r.csv").st_ino) == (True, inode)
    assert (sorted(os.listdir()), os.listdir("scratch")) == (["r.csv", "scratch", "t"], [])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner():
    Path("r.json").write_text("old")
    try:
        os.chown("r.json", 1234, 1234)
    except OSError:
        pytest.skip("this container has no other users")
    assert main(["report", "t", "-o", "r.json"]) == 0
    assert (os.stat("r.json").st_uid, os.stat("r.json").st_gid) == (1234, 1234)


@pytest.mark.parametrize("name", ["samples-1.pyisession", "output-0123abcd.log", "new.kpt"])
def test_no_report_takes_the_place_of_a_traces_side_files(name, capfd):
    Path("t/run.json").write_text('{"kprof_format": 1, "output": "output-0123abcd.log"}')
    assert main(["report", "t", "--format", "text", "-o", f"t/{name}"]) == 2
    assert "part of a trace" in capfd.readouterr().err
    with pytest.raises(kprof.TraceError, match="part of a trace"):
        kprof.load("t").write_html(f"t/{name}")
    assert not Path("t", name).exists()


def test_an_error_names_the_file_and_not_its_draft():
    with pytest.raises(FileNotFoundError, match=r"'no/r\.html'"):
        kprof.load("t").write_html("no/r.html")


def test_a_dash_is_stdout(capfd):
    assert main(["report", "t", "-o", "-"]) == 0
    assert ("solve" in capfd.readouterr().out, os.listdir()) == (True, ["t"])
