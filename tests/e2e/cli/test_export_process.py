"""`kprof export` in a process of its own: its streams, and failures while it writes."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import kprof
from support.export_helpers import exported, read
from support.helpers import assert_one_line_error, recorded
from support.terminal_helpers import read_until_closed


@pytest.fixture(autouse=True)
def trace(clock):
    """Two regions of 1 s each, which begin at 0 s and at 2 s."""
    with recorded("t"):
        for name in ("first", "second"):
            with kprof.region(name):
                clock.advance(1000)
            clock.advance(1000)


def test_one_repeat_is_exported_and_the_notice_names_it(script, run_main, capfd):
    run_main(
        "run", "--no-auto", "--repeat", "2", "-o", "r", script("import kprof; kprof.fence('f')")
    )
    assert len(exported("chrome", trace="r").slices) == 1
    assert " of 2, the median" in capfd.readouterr().err
    assert (len(exported("chrome", trace="r/repeat-2").slices), capfd.readouterr().err) == (1, "")


def test_dev_stdout_appends_if_the_shell_opened_it_to_append(cli):
    Path("log").write_bytes(b"earlier\n")
    with open("log", "ab") as log:
        cli("export", "t", "--format=chrome", "-o", "/dev/stdout", stdout=log, capture_output=False)
    earlier, _, data = Path("log").read_bytes().partition(b"\n")
    assert earlier == b"earlier"
    assert [span.name for span in read("chrome", data).slices] == ["first", "second"]


def test_exporting_to_a_closed_pipe_is_no_error(cli):
    read_end, write_end = os.pipe()
    os.close(read_end)
    streams = {"stdout": write_end, "stderr": subprocess.PIPE, "capture_output": False}
    done = cli("export", "t", "--format", "parquet", "-o", "-", **streams)
    os.close(write_end)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("failure", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, "full"])
def test_a_failed_export_leaves_the_old_file_and_nothing_else(failure, python):
    Path("old.json").write_text("old")
    limit_file_size = "resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))"
    code = f"""if True:
        import os, resource, signal, sys
        from kprof.cli import main
        from kprof.report.export import chrome
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        def encode(source, encode=chrome.encode):
            yield from encode(source)
            {limit_file_size if failure == "full" else f"signal.raise_signal({int(failure)})"}
        chrome.encode = encode
        sys.exit(main(["export", "t", "-o", "old.json"]))
    """
    done = python("-c", code)
    if failure == "full":
        assert_one_line_error(done, "cannot write old.json: File too large")
    else:
        assert (done.returncode, done.stderr) == (128 + failure, "")
    assert (sorted(os.listdir()), Path("old.json").read_text()) == (["old.json", "t"], "old")


def test_a_terminal_gets_a_progress_bar_and_no_binary():
    code = """if True:
        from kprof.cli import export, main
        export._PROGRESS_BAR_MIN_BYTES = 0
        main(["export", "t", "-o", "a.pftrace"])
        main(["export", "t", "-o", "-", "--format", "perfetto"])
    """
    master, slave = pty.openpty()
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([sys.executable, "-c", code], stdout=slave, stderr=slave, env=env):
        os.close(slave)
        shown = read_until_closed(master)
    os.close(master)
    for words in (b"Exporting", b"wrote 2 spans to a.pftrace", b"is binary"):
        assert words in shown
