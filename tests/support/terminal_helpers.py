"""Running kprof on a pseudo-terminal."""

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

ENTER_SCREEN = b"\x1b[?1049h"  # switches to the alternate screen, on which the viewer draws
LEAVE_SCREEN = b"\x1b[?1049l"
SHOW_CURSOR = b"\x1b[?25h"
_ROWS, _COLUMNS = 24, 80
_TIMEOUT_SECONDS = 60
# Makes stderr the controlling terminal of the new session, and then runs Python on the arguments.
_SET_CONTROLLING_TERMINAL = """
import fcntl, os, sys, termios
fcntl.ioctl(2, termios.TIOCSCTTY, 0)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def read_until_closed(master):
    """Return all that is written to a pseudo-terminal, once every writer has closed it."""
    output = b""
    with contextlib.suppress(OSError):  # Linux gives EIO at the end
        while data := os.read(master, 1 << 16):
            output += data
    return output


class Terminal:
    """A `kprof` command on a terminal of its own, as an interactive shell would start it.

    `streams` replaces its stdin, stdout or stderr. Call `close` to kill whatever still runs.
    """

    def __init__(self, *args, **streams):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, (_ROWS, _COLUMNS))
        self.initial_modes = termios.tcgetattr(self.slave)
        self.screen = pyte.Screen(_COLUMNS, _ROWS)  # an emulator, which shows what a user would see
        self.written = b""  # all that was written to the terminal
        self._emulator_input = pyte.ByteStream(self.screen)
        self._emulated_bytes = 0
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-c", _SET_CONTROLLING_TERMINAL, "-m", "kprof", *args],
            **{**dict.fromkeys(("stdin", "stdout", "stderr"), self.slave), **streams},
            env=os.environ | {"TERM": "xterm-256color", "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,
        )

    def wait_until(self, condition):
        """Read the command's output until `condition()` is true."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.written[-2000:]
            if select.select([self.master], [], [], 0.02)[0]:
                self.written += os.read(self.master, 1 << 16)

    def wait_for_text(self, text):
        """Read the command's output until `text` is on the screen."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            self._emulator_input.feed(self.written[self._emulated_bytes :])
            self._emulated_bytes = len(self.written)
            if text in "\n".join(self.screen.display):
                return
            assert time.monotonic() < deadline, self.written[-2000:]
            self.wait_until(lambda: len(self.written) > self._emulated_bytes)

    def type(self, keys):
        os.write(self.master, keys.encode())

    def child_pid(self, argument):
        """Return the pid of the command's only child that has `argument` in its command line."""
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        (match,) = [
            child
            for child in children
            if argument in Path(f"/proc/{child}/cmdline").read_text().split("\0")
        ]
        return int(match)

    def wait_for_exit(self):
        """Return the exit status, and the text that was printed after the viewer closed.

        This also checks that the viewer restored the terminal's modes, screen and cursor.
        """
        self.wait_until(
            lambda: (
                self.process.poll() is not None and not select.select([self.master], [], [], 0)[0]
            )
        )
        assert termios.tcgetattr(self.master) == self.initial_modes
        assert self.written.rindex(LEAVE_SCREEN) > self.written.rindex(ENTER_SCREEN)
        assert self.written.rindex(SHOW_CURSOR) > self.written.rindex(ENTER_SCREEN)
        after_viewer = self.written.rpartition(LEAVE_SCREEN)[2].decode().replace("\r\n", "\n")
        return self.process.returncode, after_viewer

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)
