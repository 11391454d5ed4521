"""Report files are written atomically, and can be written wherever a plain write would work."""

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


@pytest.mark.parametrize("obstacle", ["hard link", "mount point", "read-only folder"])
def test_a_file_that_cannot_be_replaced_is_overwritten(obstacle, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    def no_new_files(path, mode="r", *args, real_open=open, **options):
        if "x" in mode:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, mode, *args, **options)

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


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_a_replaced_file_keeps_its_owner():
    Path("r.json").write_text("old")
    try:
        os.chown("r.json", 1234, 1234)
    except OSError:
        pytest.skip("this container has no other users")
    assert main(["report", "t", "-o", "r.json"]) == 0
    assert (os.stat("r.json").st_uid, os.stat("r.json").st_gid) == (1234, 1234)


@pytest.mark.parametrize("name", ["samples-1.pyisession", "output-0123abcd.log", "new.kpt"])
def test_a_report_cannot_have_the_name_of_a_file_of_a_trace(name, capfd):
    Path("t/run.json").write_text('{"kprof_format": 1, "output": "output-0123abcd.log"}')
    assert main(["report", "t", "--format", "text", "-o", f"t/{name}"]) == 2
    assert "part of a trace" in capfd.readouterr().err
    with pytest.raises(kprof.TraceError, match="part of a trace"):
        kprof.load("t").write_html(f"t/{name}")
    assert not Path("t", name).exists()


def test_an_error_names_the_file_and_not_the_temporary_one():
    with pytest.raises(FileNotFoundError, match=r"'no/r\.html'"):
        kprof.load("t").write_html("no/r.html")


def test_a_dash_is_stdout(capfd):
    assert main(["report", "t", "-o", "-"]) == 0
    assert ("solve" in capfd.readouterr().out, os.listdir()) == (True, ["t"])
