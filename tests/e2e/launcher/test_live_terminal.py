"""`kprof run --live` and `kprof view` on a real pseudo-terminal."""

import contextlib
import os
import re
import signal
import subprocess
import termios
from pathlib import Path

import pytest

import kprof
from support.helpers import Result
from support.terminal_helpers import ENTER_SCREEN, LEAVE_SCREEN, Terminal

# The program waits for files to appear, so that the test controls its progress.
PROGRAM = """
    import os, sys, time, kprof
    def wait_for(name):
        while not os.path.exists(name):
            time.sleep(0.01)
    print("to stdout", sys.stdout.isatty())
    print("to stderr", file=sys.stderr)
    try:
        with kprof.kernel("waiting"):
            wait_for("flood")
        for number in range(20000):
            print("line", number)
        open("flooded", "w").close()
        wait_for("ask")
        print("you said", repr(sys.stdin.read()))
    finally:
        print("cleaned up")
        open("ended", "w").close()
    sys.exit(3)
"""
ALL_LINES = "".join(f"line {number}\n" for number in range(20000))


@pytest.fixture
def terminal():
    """A function that starts a `Terminal`, which is closed when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **streams: stack.enter_context(
            contextlib.closing(Terminal(*args, **streams))
        )


def touch(*names):
    for name in names:
        Path(name).touch()


def test_quitting_the_viewer_restores_the_terminal_and_prints_all_output(terminal, script):
    live = terminal("run", "--live", "-o", "t", script(PROGRAM))
    live.wait_for_text("waiting")
    live.type("7")
    live.wait_for_text("to stdout True")
    termios.tcsetwinsize(live.master, (30, 100))
    live.screen.resize(30, 100)
    touch("flood")
    live.wait_for_text("line 19974")  # the top line at the new height
    live.type("q")
    live.wait_for_text("The program is still running")
    live.type("q")
    live.wait_until(lambda: b"line 19999" in live.written.partition(LEAVE_SCREEN)[2])
    touch("ask")
    live.type("hello\n\x04")
    status, after_viewer = live.wait_for_exit()
    assert status == 3 and "to stdout True\nto stderr\n" + ALL_LINES in after_viewer
    assert after_viewer.index("you said 'hello\\n'\ncleaned up") < after_viewer.index(
        "Where the time went"
    )

    again = terminal("view", "t", stdin=subprocess.DEVNULL)
    again.wait_for_text("exit status 3")
    again.type("7")
    again.wait_for_text("cleaned up")
    again.process.terminate()
    assert again.wait_for_exit()[0] == 128 + signal.SIGTERM


def test_the_program_outlives_a_viewer_that_is_stopped_then_killed(terminal, script):
    with open("input", "w+") as input_file:
        live = terminal("run", "--live", "-o", "t", script(PROGRAM), stdin=input_file)
    live.wait_for_text("waiting")
    os.kill(live.child_pid("view"), signal.SIGSTOP)
    touch("flood")
    live.wait_until(Path("flooded").exists)
    os.kill(live.child_pid("view"), signal.SIGKILL)
    touch("ask")
    status, after_viewer = live.wait_for_exit()
    assert status == 3 and ALL_LINES + "you said ''" in after_viewer
    assert Result("t")["complete"]


def test_interrupting_from_the_viewer_sends_one_sigint(terminal, script, run_main):
    with open("out", "w") as out:
        live = terminal("run", "--live", "-o", "t", script(PROGRAM), stdout=out)
    live.wait_for_text("waiting")
    live.type("q")
    live.wait_for_text("interrupt the program")
    live.type("i")
    status, after_viewer = live.wait_for_exit()
    assert status == -signal.SIGINT and after_viewer.count("KeyboardInterrupt") == 1
    assert "Where the time went" in after_viewer
    assert Path("out").read_text() == "to stdout False\ncleaned up\n"

    assert len(list(Path("t").glob("output-*.log"))) == 1
    run_main("run", "--force", "-o", "t", script("pass", "other.py"))
    assert list(Path("t").glob("output-*.log")) == []


def test_the_viewer_stays_after_the_program_ends_and_the_report_follows_it(terminal, script):
    touch("flood", "ask")
    live = terminal("run", "--live", script(PROGRAM), stdin=subprocess.DEVNULL)
    live.wait_for_text("exit status 3")
    assert live.process.poll() is None
    live.type("q")
    status, after_viewer = live.wait_for_exit()
    assert status == 3 and after_viewer.index("cleaned up") < after_viewer.index(
        "Where the time went"
    )
    before_viewer = live.written.partition(ENTER_SCREEN)[0]
    assert b"kprof: loading the viewer\rkprof: " in before_viewer  # the launcher's, then its own
    assert re.search(rb"kprof: loading the viewer for python\S* script.py\r\x1b\[K", before_viewer)


def test_the_viewer_shows_its_first_line_before_the_slow_imports(script, python):
    with kprof.record("t", auto=False):
        pass
    source = """
        import os, sys
        from kprof.cli import main
        master, slave = os.openpty()
        sys.stdout = open(slave, "w")
        class StopAtSlowImport:
            def find_spec(self, name, *_):
                if name in ("numpy", "attrs", "rich", "textual"):
                    os.write(slave, b"|")
                    shown = b""
                    while not shown.endswith(b"|"):
                        shown += os.read(master, 1000)
                    os.write(1, b"%d " % os.nice(0) + shown)
                    os._exit(0)
        sys.meta_path.insert(0, StopAtSlowImport())
        main(["view", "t"])
    """
    niceness, _, shown = python(script(source), env={"TERM": "xterm"}).stdout.partition(" ")
    assert shown.startswith("kprof: loading the viewer for ") and len(shown) <= 80
    assert int(niceness) == min(os.nice(0) + 5, 19)  # the imports still yield to the program


def test_output_is_printed_after_the_viewer_even_if_the_launcher_is_killed(terminal, script):
    live = terminal("run", "--live", script(PROGRAM))
    live.wait_for_text("waiting")
    live.process.kill()
    live.wait_until(lambda: b"to stderr" in live.written and LEAVE_SCREEN in live.written)
    assert b"to stderr" in live.written.partition(LEAVE_SCREEN)[2]


def test_piped_output_gets_lines_instead_of_the_full_screen_viewer(terminal, script):
    live = terminal("run", "--live", script("print('piped')"), stdout=subprocess.PIPE)
    live.wait_until(lambda: b" wall" in live.written or ENTER_SCREEN in live.written)
    assert b"the output is piped" in live.written and ENTER_SCREEN not in live.written
    assert live.process.communicate()[0] == b"piped\n"


def test_on_a_full_disk_output_is_held_in_bounded_memory_and_none_is_lost(script, python):
    source = """
        import os, select, threading
        from kprof.launcher import pty_proxy
        pty_proxy._MAX_UNSAVED_BYTES = 1 << 16
        read_end, screen = os.pipe()
        proxy = pty_proxy.PtyProxy(screen, None, os.open("/dev/full", os.O_RDWR))
        os.set_blocking(proxy.program_terminal, False)
        written = b""
        while len(written) < 1 << 20 and select.select([], [proxy.program_terminal], [], 0.2)[1]:
            line = b"%999d\\n" % len(written)
            written += line[: os.write(proxy.program_terminal, line)]
        os.close(screen)
        threading.Thread(target=proxy.finish).start()
        print(0 < len(written) < 1 << 19, open(read_end, "rb").read() == written)
    """
    assert python(script(source)).stdout == "True True\n"


def test_terminating_kprof_ends_the_program_and_the_viewer(terminal, script):
    live = terminal("run", "--live", script(PROGRAM))
    live.wait_for_text("waiting")
    live.process.terminate()
    status, after_viewer = live.wait_for_exit()
    assert (
        status == -signal.SIGTERM
        and "to stderr" in after_viewer
        and "killed by SIGTERM" in after_viewer
    )
