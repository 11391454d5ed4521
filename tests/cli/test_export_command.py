"""`kprof export`: its arguments, and where it writes. The formats have tests in report/."""

import os
import shutil
import stat
import sys
import threading
from pathlib import Path

import pytest

import kprof
from kprof.cli import main
from support.export_helpers import FORMATS, exported, read
from support.helpers import assert_one_line_error, only_file, recorded


@pytest.fixture(autouse=True)
def trace(clock):
    """Two regions of 1 s each, which begin at 0 s and at 2 s."""
    with recorded("t"):
        for name in ("first", "second"):
            with kprof.region(name):
                clock.advance(1000)
            clock.advance(1000)


@pytest.fixture
def assert_refused(run_main):
    """A function that checks that an export fails with these words, and changes no file."""

    def file_contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def check(arguments, *words):
        before = file_contents()
        done = run_main("export", "t", *arguments)
        assert_one_line_error(done, *words)
        assert not done.stdout
        assert file_contents() == before

    return check


def span_names(output_format, data):
    return [span.name for span in read(output_format, data).slices]


@pytest.mark.parametrize(
    ("name", "output_format"),
    [
        ("a.pftrace", "perfetto"),
        ("a.perfetto-trace.gz", "perfetto"),
        ("A.JSON", "chrome"),
        ("a.json.gz", "chrome"),
        ("a.speedscope.json", "speedscope"),
        ("a.parquet", "parquet"),
        ("t/beside.json", "chrome"),
    ],
)
def test_the_extension_selects_the_format(name, output_format, capfd):
    assert main(["export", "t", "-o", name]) == 0
    data = Path(name).read_bytes()
    assert (span_names(output_format, data), capfd.readouterr()) == (["first", "second"], ("", ""))
    assert data.startswith(b"\x1f\x8b") == name.endswith(".gz")


@pytest.mark.parametrize(
    "time",
    ["1.5s", "1.5", "1500ms", "1500 ms", "1500000us", "1500000µs", ".025min", "1000000001ns"],
)
def test_times_take_units(time):
    assert [span.name for span in exported("chrome", "--from", time).slices] == ["second"]
    assert [span.name for span in exported("chrome", "--to", time).slices] == ["first"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--from soon", "'soon' is not a time"),
        ("--from 1parsec", "200ms"),
        ("--from=-1s", "is not a time"),
        ("--to nan", "is not a time"),
        ("--to 99999999h", "longer than any run"),
        ("--from 2s --to 1.5s", "--to (1.5s) must be later than --from (2s)"),
        ("--from 1s --to 1000ms", "the window is empty"),
        ("--to 0", "the run's start"),
        ("--from 1.25s --to 1.5s", "nothing to export from 1.25s to 1.5s"),
        ("--from 1h", "from 1h to its end of a run of 4s"),
        ("--from 1h -o - --format chrome", "nothing to export"),
        ("--format svg", "invalid choice"),
        ("-o a.txt", "add --format"),
        ("-o -", "add --format"),
        ("-o a.parquet.gz", "compressed already"),
        ("-o nowhere/a.json", "does not exist"),
        ("-o old.json/a.json", "Not a directory"),
        ("-o t", "not the name of a file"),
        ("-o new/", "not the name of a file"),
        ("-o /dev/full --format chrome", "cannot write /dev/full: No space left"),
    ],
)
def test_bad_arguments_give_a_one_line_error_and_change_nothing(arguments, words, assert_refused):
    Path("old.json").write_text("old")
    assert_refused(["-o", "old.json", *arguments.split()], words)


def test_no_file_of_any_trace_is_replaced(assert_refused):
    shutil.copytree("t", "other")
    shutil.copy(only_file("t"), "alone")
    os.symlink("t/run.json", "link")
    Path("t/run.json").write_text('{"kprof_format": 1, "output": "output-0123abcd.log"}')
    trace_files = ["t/run.json", "t/new.kpt", "t/output-0123abcd.log", "t/samples-1.pyisession"]
    for path in (only_file("t"), *trace_files, "other/run.json", "alone", "link"):
        assert_refused(["--format", "chrome", "-o", str(path)], "part of a trace")


def test_a_missing_pyarrow_is_named_and_other_formats_still_work(assert_refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert_refused(["-o", "a.parquet"], "pip install pyarrow")
    assert len(exported("perfetto").slices) == 2


def test_a_replaced_file_keeps_its_mode_and_its_links():
    Path("private").write_text("old")
    os.chmod("private", 0o600)
    os.symlink("private", "out")
    assert len(exported("chrome").slices) == 2
    assert (os.path.islink("out"), stat.S_IMODE(os.stat("private").st_mode)) == (True, 0o600)


@pytest.mark.parametrize("output_format", FORMATS)
def test_a_named_pipe_and_stdout_get_the_same_bytes_as_a_file(output_format, capfdbinary):
    exported(output_format)
    os.mkfifo("pipe")
    received = []
    thread = threading.Thread(
        target=lambda: received.append(Path("pipe").read_bytes()), daemon=True
    )
    thread.start()
    for path in ("pipe", "-"):
        assert main(["export", "t", "--format", output_format, "-o", path]) == 0
    thread.join()
    assert received == [capfdbinary.readouterr().out] == [Path("out").read_bytes()]
