"""Programs to attach to, and running `kprof attach` on them."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from kprof.tracefile.errors import TraceError
from support.helpers import Result

#: For commands that must succeed, however busy the machine is.
PATIENT = ("--timeout", "120")
_TIMEOUT_SECONDS = 120

_PRELUDE = """\
import os, sys, time
def ready():
    open("ready", "w").close()
def running():
    return not os.path.exists("finish")
"""


def wait_until(condition):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def wait_for_trace(path, condition):
    """Wait until `condition` is true of the `Result` of a trace that is being recorded."""

    def holds():
        try:
            return condition(Result(path))
        except TraceError:
            return False

    wait_until(holds)


class Program:
    """A program that starts without kprof. It calls `ready()`, and ends once not `running()`."""

    def __init__(self, source, python=(sys.executable,), **options):
        Path("program.py").write_text(_PRELUDE + textwrap.dedent(source))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen([*python, "program.py"], text=True, **pipes, **options)
        self.pid = self.process.pid

    def __enter__(self):
        wait_until(lambda: os.path.exists("ready") or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.communicate()
        return self

    def __exit__(self, *exception):
        with self.process:
            self.process.kill()

    def finish(self):
        """Let the program end, and return its exit status, stdout and stderr."""
        Path("finish").touch()
        output = self.process.communicate("", _TIMEOUT_SECONDS)
        return self.process.returncode, *output

    def threads(self):
        return len(os.listdir(f"/proc/{self.pid}/task"))

    def requests(self):
        return list(Path("/tmp").glob(f"kprof-attach-{self.pid}-*"))


class Attach:
    """`kprof attach` in a process of its own. Entering waits until it is recording."""

    def __init__(self, program, *flags, kprof=("-m", "kprof")):
        command = [sys.executable, *kprof, "attach", str(program.pid), *PATIENT, *flags]
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(command, text=True, **pipes)

    def __enter__(self):
        line = self.process.stderr.readline()
        assert line.startswith("kprof: recording process"), line + self.process.stderr.read()
        return self

    def __exit__(self, *exception):
        with self.process:
            self.process.kill()

    def report(self):
        """Wait for the command to succeed, and return the rest of its stderr."""
        text = self.process.stderr.read()
        assert self.process.wait() == 0, text
        return text

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)
        return self.report()
