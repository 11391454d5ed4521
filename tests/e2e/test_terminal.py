"""`kprof run --live` and `kprof view` on a real pseudo-terminal."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import pyte
import pytest

from support.helpers import Result

ENTER_SCREEN, LEAVE_SCREEN, SHOW_CURSOR = b"\x1b[?1049h", b"\x1b[?1049l", b"\x1b[?25h"
# It waits for files, so that the test sets its pace.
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
_ADOPT = "import fcntl, os, sys, termios; fcntl.ioctl(2, termios.TIOCSCTTY, 0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"  # noqa: E501


class Terminal:
    def __init__(self, *args, **streams):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, (24, 80))
        self.modes = termios.tcgetattr(self.slave)
        self.screen = pyte.Screen(80, 24)
        self._stream, self.written, self._drawn = pyte.ByteStream(self.screen), b"", 0
        self.process = subprocess.Popen(
            [sys.executable, "-c", _ADOPT, "-m", "kprof", *args],
            **{**dict.fromkeys(("stdin", "stdout", "stderr"), self.slave), **streams},
            env=os.environ | {"TERM": "xterm-256color", "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,
        )

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.written[-2000:]
            if select.select([self.master], [], [], 0.02)[0]:
                self.written += os.read(self.master, 1 << 16)

    def see(self, text):
        def shown():
            self._stream.feed(self.written[self._drawn :])
            self._drawn = len(self.written)
            return text in "\n".join(self.screen.display)

        self.until(shown)

    def type(self, keys):
        os.write(self.master, keys.encode())

    def child(self, word):
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        (found,) = [
            c for c in children if word in Path(f"/proc/{c}/cmdline").read_text().split("\0")
        ]
        return int(found)

    def end(self):
        """Return the status, and what came after the viewer, which must have restored all."""
        self.until(
            lambda: (
                self.process.poll() is not None and not select.select([self.master], [], [], 0)[0]
            )
        )
        assert termios.tcgetattr(self.master) == self.modes
        assert self.written.rindex(LEAVE_SCREEN) > self.written.rindex(ENTER_SCREEN)
        assert self.written.rindex(SHOW_CURSOR) > self.written.rindex(ENTER_SCREEN)
        after = self.written.rpartition(LEAVE_SCREEN)[2].decode().replace("\r\n", "\n")
        return self.process.returncode, after


@pytest.fixture
def terminal():
    opened = []

    def open_terminal(*args, **streams):
        opened.append(Terminal(*args, **streams))
        return opened[-1]

    yield open_terminal
    for one in opened:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(one.process.pid, signal.SIGKILL)
        one.process.wait()
        os.close(one.master)
        os.close(one.slave)


def touch(*names):
    for name in names:
        Path(name).touch()


ALL_LINES = "".join(f"line {number}\n" for number in range(20000))


def test_leaving_the_viewer_gives_the_terminal_and_all_output_back(terminal, script):
    live = terminal("run", "--live", "-o", "t", script(PROGRAM))
    live.see("waiting")
    live.type("7")
    live.see("to stdout True")
    termios.tcsetwinsize(live.master, (30, 100))
    live.screen.resize(30, 100)
    touch("flood")
    live.see("line 19974")  # the top line at the new height
    live.type("q")
    live.see("The program is still running")
    live.type("q")
    live.until(lambda: b"line 19999" in live.written.partition(LEAVE_SCREEN)[2])
    touch("ask")
    live.type("hello\n\x04")
    status, after = live.end()
    assert status == 3 and "to stdout True\nto stderr\n" + ALL_LINES in after
    assert after.index("you said 'hello\\n'\ncleaned up") < after.index("Top kernels")

    again = terminal("view", "t", stdin=subprocess.DEVNULL)
    again.see("exit status 3")
    again.type("7")
    again.see("cleaned up")
    again.process.terminate()
    assert again.end()[0] == 128 + signal.SIGTERM


def test_the_program_outlives_a_viewer_that_is_stopped_then_killed(terminal, script):
    with open("input", "w+") as given:
        live = terminal("run", "--live", "-o", "t", script(PROGRAM), stdin=given)
    live.see("waiting")
    os.kill(live.child("view"), signal.SIGSTOP)
    touch("flood")
    live.until(Path("flooded").exists)
    os.kill(live.child("view"), signal.SIGKILL)
    touch("ask")
    status, after = live.end()
    assert status == 3 and ALL_LINES + "you said ''" in after
    assert Result("t")["complete"]


def test_interrupting_from_the_viewer_is_one_ctrl_c(terminal, script, cli):
    with open("out", "w") as out:
        live = terminal("run", "--live", "-o", "t", script(PROGRAM), stdout=out)
    live.see("waiting")
    live.type("q")
    live.see("interrupt the program")
    live.type("i")
    status, after = live.end()
    assert status == -signal.SIGINT and after.count("KeyboardInterrupt") == 1
    assert "Top kernels" in after
    assert Path("out").read_text() == "to stdout False\ncleaned up\n"

    assert len(list(Path("t").glob("output-*.log"))) == 1
    cli("run", "--force", "-o", "t", script("pass", "other.py"))
    assert list(Path("t").glob("output-*.log")) == []


def test_the_last_picture_waits_for_a_key_and_then_comes_the_report(terminal, script):
    touch("flood", "ask")
    live = terminal("run", "--live", script(PROGRAM), stdin=subprocess.DEVNULL)
    live.see("exit status 3")
    assert live.process.poll() is None
    live.type("q")
    status, after = live.end()
    assert status == 3 and after.index("cleaned up") < after.index("Top kernels")


def test_a_killed_launcher_loses_no_output_behind_the_viewer(terminal, script):
    live = terminal("run", "--live", script(PROGRAM))
    live.see("waiting")
    live.process.kill()
    live.until(lambda: b"to stderr" in live.written and LEAVE_SCREEN in live.written)
    assert b"to stderr" in live.written.partition(LEAVE_SCREEN)[2]


def test_the_terminal_is_left_to_whoever_reads_a_pipe(terminal, script):
    live = terminal("run", "--live", script("print('piped')"), stdout=subprocess.PIPE)
    live.until(lambda: b" wall" in live.written or ENTER_SCREEN in live.written)
    assert b"the output is piped" in live.written and ENTER_SCREEN not in live.written
    assert live.process.communicate()[0] == b"piped\n"


def test_on_a_full_disk_output_is_held_in_bounded_memory_and_none_is_lost(script, python):
    source = """
        import os, select, threading
        from kprof.launcher import pty_proxy
        pty_proxy._MAX_UNSAVED_BYTES = 1 << 16
        reading, screen = os.pipe()
        one = pty_proxy.PtyProxy(screen, None, os.open("/dev/full", os.O_RDWR))
        os.set_blocking(one.program_terminal, False)
        written = b""
        while len(written) < 1 << 20 and select.select([], [one.program_terminal], [], 0.2)[1]:
            line = b"%999d\\n" % len(written)
            written += line[: os.write(one.program_terminal, line)]
        os.close(screen)
        threading.Thread(target=one.finish).start()
        print(0 < len(written) < 1 << 19, open(reading, "rb").read() == written)
    """
    assert python(script(source)).stdout == "True True\n"


def test_terminating_kprof_ends_the_program_and_the_viewer(terminal, script):
    live = terminal("run", "--live", script(PROGRAM))
    live.see("waiting")
    live.process.terminate()
    status, after = live.end()
    assert status == -signal.SIGTERM and "to stderr" in after and "killed by SIGTERM" in after
