"""A stderr that is full, closed or has lost its reader changes no exit status."""

import contextlib
import gzip
import os
import subprocess
import sys

import pytest

from kprof.common.console import notify
from kprof.core import kokkos
from support import forged
from support.helpers import Result, c_engine_only
from support.kokkos_helpers import native_command

WAYS = ("full", "broken pipe", "closed")
# The listener fails, so kprof prints a notice inside the program.
NOTICE = """
    import kprof
    kprof.register(lambda event: 1 / 0)
    kprof.mark("m")
    print("done")
"""


@contextlib.contextmanager
def broken_stderr(way):
    """Yield the options of `subprocess.run` that break a process's stderr."""
    options = {"capture_output": False, "stdout": subprocess.PIPE}
    if way == "closed":
        yield options | {"preexec_fn": lambda: os.close(2)}
        return
    if way == "full":
        descriptor = os.open("/dev/full", os.O_WRONLY)
    else:
        read_end, descriptor = os.pipe()
        os.close(read_end)
    yield options | {"stderr": descriptor}
    os.close(descriptor)


@pytest.mark.parametrize(
    ("way", "status"),
    [
        ("full", 0),
        pytest.param("broken pipe", 3, marks=pytest.mark.slow),
        pytest.param("closed", 4, marks=pytest.mark.slow),
    ],
)
def test_kprof_run_exits_with_the_programs_status(way, status, script, cli):
    name = script(f"""
        import kprof, sys
        kprof.mark("m")
        print(sys.stderr is None)
        sys.exit({status})
    """)
    with broken_stderr(way) as options:
        done = cli("run", "--no-lines", "--tool", "logger", name, **options)
    assert (done.returncode, done.stdout) == (status, f"{way == 'closed'}\n")


@pytest.mark.parametrize("way", WAYS)
def test_a_notice_inside_the_program_leaves_its_status_alone(way, script, python):
    with broken_stderr(way) as options:
        done = python(script(NOTICE), **options)
    assert (done.returncode, done.stdout) == (0, "done\n")


def test_a_notice_does_not_kill_a_program_that_restored_sigpipe(script, python):
    restore = "\n    import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)"
    with broken_stderr("broken pipe") as options:
        done = python(script(restore + NOTICE), **options)
    assert (done.returncode, done.stdout) == (0, "done\n")


@c_engine_only
def test_a_notice_does_not_kill_a_program_without_python(python):
    forged.plain("t")  # so that the Kokkos tool says that it adds to an earlier run
    _, *flags, source = native_command("app.kernel('a')")
    restore = "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)\n"
    variables = {kokkos.TOOLS_VARIABLE: kokkos.library(), "KPROF_OUTPUT": "t"}
    with broken_stderr("broken pipe") as options:
        assert python(*flags, restore + source, env=variables, **options).returncode == 0
    assert Result("t").calls["a"] == 1


def test_a_usage_error_keeps_its_status(cli):
    with broken_stderr("full") as options:
        assert cli("report", "missing", **options).returncode == 2


@pytest.mark.parametrize(("opener", "encoding"), [(open, "utf-16"), (gzip.open, "utf-8")])
def test_a_notice_goes_in_order_to_the_file_that_replaces_stderr(opener, encoding, monkeypatch):
    with opener("log", "wt", encoding=encoding) as log, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", log)
        notify("first")
        log.write("the program's, ")
        notify("é")
    with opener("log", "rt", encoding=encoding) as log:
        assert log.read() == "kprof: first\nthe program's, kprof: é\n"
