"""`kprof export`: its arguments, and where its bytes go."""

import contextlib
import os
import pty
import shutil
import signal
import stat
import subprocess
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
    with recorded("t"):
        for name in ("first", "second"):
            with kprof.region(name):
                clock.advance(1000)
            clock.advance(1000)


@pytest.fixture
def refused(capfd):
    def check(arguments, *words):
        before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
        status = main(["export", "t", *arguments])
        out, err = capfd.readouterr()
        assert_one_line_error(subprocess.CompletedProcess([], status, out, err), *words)
        assert not out
        assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before

    return check


def names(form, data):
    return [one.name for one in read(form, data).slices]


@pytest.mark.parametrize(
    ("name", "form"),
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
def test_the_ending_gives_the_format(name, form, capfd):
    assert main(["export", "t", "-o", name]) == 0
    data = Path(name).read_bytes()
    assert (names(form, data), capfd.readouterr()) == (["first", "second"], ("", ""))
    assert data.startswith(b"\x1f\x8b") == name.endswith(".gz")


@pytest.mark.parametrize(
    "time",
    ["1.5s", "1.5", "1500ms", "1500 ms", "1500000us", "1500000µs", ".025min", "1000000001ns"],
)
def test_times_take_units(time):
    assert [one.name for one in exported("chrome", "--from", time).slices] == ["second"]
    assert [one.name for one in exported("chrome", "--to", time).slices] == ["first"]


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
        ("--from 1h", "from 3600s to its end of a run of 4s"),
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
def test_bad_arguments_are_one_line_and_change_nothing(arguments, words, refused):
    Path("old.json").write_text("old")
    refused(["-o", "old.json", *arguments.split()], words)


def test_no_part_of_any_trace_is_replaced(refused):
    shutil.copytree("t", "other")
    shutil.copy(only_file("t"), "alone")
    os.symlink("t/run.json", "link")
    Path("t/run.json").write_text('{"kprof_format": 1, "output": "output-0123abcd.log"}')
    within = ["t/run.json", "t/new.kpt", "t/output-0123abcd.log", "t/samples-1.pyisession"]
    for path in (only_file("t"), *within, "other/run.json", "alone", "link"):
        refused(["--format", "chrome", "-o", str(path)], "part of a trace")


def test_of_repeats_one_is_exported_and_named(script, cli, capfd):
    cli("run", "--no-auto", "--repeat", "2", "-o", "r", script("import kprof; kprof.fence('f')"))
    assert len(exported("chrome", trace="r").slices) == 1
    assert " of 2, the median" in capfd.readouterr().err
    assert (len(exported("chrome", trace="r/repeat-2").slices), capfd.readouterr().err) == (1, "")


def test_a_missing_extra_is_named(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    refused(["-o", "a.parquet"], "pip install pyarrow")
    assert len(exported("perfetto").slices) == 2


def test_a_replaced_file_keeps_its_mode_and_its_links():
    Path("private").write_text("old")
    os.chmod("private", 0o600)
    os.symlink("private", "out")
    assert len(exported("chrome").slices) == 2
    assert (os.path.islink("out"), stat.S_IMODE(os.stat("private").st_mode)) == (True, 0o600)


@pytest.mark.parametrize("form", FORMATS)
def test_a_named_pipe_and_stdout_get_what_a_file_does(form, capfdbinary):
    exported(form)
    os.mkfifo("pipe")
    got = []
    thread = threading.Thread(target=lambda: got.append(Path("pipe").read_bytes()), daemon=True)
    thread.start()
    for path in ("pipe", "-"):
        assert main(["export", "t", "--format", form, "-o", path]) == 0
    thread.join()
    assert got == [capfdbinary.readouterr().out] == [Path("out").read_bytes()]


def test_dev_stdout_appends_where_the_shell_does(cli):
    Path("log").write_bytes(b"earlier\n")
    with open("log", "ab") as log:
        cli("export", "t", "--format=chrome", "-o", "/dev/stdout", stdout=log, capture_output=False)
    earlier, _, data = Path("log").read_bytes().partition(b"\n")
    assert (earlier, names("chrome", data)) == (b"earlier", ["first", "second"])


def test_a_reader_that_leaves_is_no_error(cli):
    theirs, ours = os.pipe()
    os.close(theirs)
    streams = {"stdout": ours, "stderr": subprocess.PIPE, "capture_output": False}
    done = cli("export", "t", "--format", "parquet", "-o", "-", **streams)
    os.close(ours)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("trouble", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, "full"])
def test_a_failed_export_leaves_the_old_file_and_nothing_else(trouble, python):
    Path("old.json").write_text("old")
    harm = "resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))"
    code = f"""if True:
        import os, resource, signal, sys
        from kprof.cli import main
        from kprof.report.export import chrome
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        def encode(source, encode=chrome.encode):
            yield from encode(source)
            {harm if trouble == "full" else f"signal.raise_signal({int(trouble)})"}
        chrome.encode = encode
        sys.exit(main(["export", "t", "-o", "old.json"]))
    """
    done = python("-c", code)
    if trouble == "full":
        assert_one_line_error(done, "cannot write old.json: File too large")
    else:
        assert (done.returncode, done.stderr) == (128 + trouble, "")
    assert (sorted(os.listdir()), Path("old.json").read_text()) == (["old.json", "t"], "old")


def test_a_terminal_gets_a_progress_bar_and_no_binary():
    code = """if True:
        from kprof.cli import export, main
        export._PROGRESS_BAR_MIN_BYTES = 0
        main(["export", "t", "-o", "a.pftrace"])
        main(["export", "t", "-o", "-", "--format", "perfetto"])
    """
    ours, theirs = pty.openpty()
    env, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen([sys.executable, "-c", code], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    for words in (b"Exporting", b"wrote 2 spans to a.pftrace", b"is binary"):
        assert words in shown
