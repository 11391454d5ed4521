"""Finishing a trace: its library symbols, and the pyinstrument session of `sample`."""

import json
import signal
import stat
import sys
from pathlib import Path

import pytest
from pyinstrument.session import Session

import kprof
from kprof.integrations import lines
from kprof.runtime import finisher
from kprof.tracefile.layout import SYMBOLS_NAME
from support.helpers import Result

pytestmark = pytest.mark.skipif(bool(lines.unsupported_reason()), reason="needs the line sampler")

# A thread's timer fires for every 4 ms of its CPU time, however busy the machine is.
WORK = """
    import os, sys, time
    def work():
        end = time.thread_time() + 0.08
        while time.thread_time() < end:
            sorted(range(1000, 0, -1))
"""


def has_symbols(folder):
    path = Path(folder, SYMBOLS_NAME)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    return bool(json.loads(path.read_text())["libraries"])


def sampled_functions(folder):
    groups = Result(folder)["samples"]
    return {function["name"] for group in groups for function in group["functions"]}


def session_functions(folder):
    (path,) = Path(folder).glob("*.pyisession")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    records = Session.load(path).frame_records
    return {frame.partition("\0")[0] for stack, _ in records for frame in stack}


def test_run_keeps_and_finishes_each_repeat_of_a_trace_that_has_only_lines(script, run_main):
    done = run_main("run", "--repeat", 2, script(WORK + "    work()"))
    assert done.returncode == 0 and "pyinstrument" not in done.stderr
    assert has_symbols("script.kprof/repeat-1") and has_symbols("script.kprof/repeat-2")
    assert Result("script.kprof")["samples"] == []
    run_main("run", "--force", "-o", "script.kprof", script("pass"))
    assert not list(Path("script.kprof").glob("repeat-*"))


@pytest.mark.parametrize("flag", ["--no-lines", "--no-auto"])
def test_sample_needs_neither_lines_nor_pyinstrument_in_the_program(flag, script, run_main):
    name = script(WORK + "    work(); print('pyinstrument' in sys.modules, sys.getprofile())")
    done = run_main("run", "--sample", flag, "-o", "t", name)
    assert done.stdout == "False None\n" and "pyinstrument --load t/samples-" in done.stderr
    assert "work" in sampled_functions("t") & session_functions("t")
    assert (Result("t")["lines"], Result("t")["sampling"]) == ([], None) and has_symbols("t")


def test_a_killed_program_gets_its_symbols_and_session(script, cli):
    name = script(WORK + "    work(); time.sleep(0.1); os.kill(os.getpid(), 9)")
    assert cli("run", "--sample", "-o", "t", name).returncode == -signal.SIGKILL
    assert has_symbols("t") and "work" in session_functions("t")


def test_record_finishes_in_a_helper_that_leaves_no_mark_on_the_program(script, python):
    name = script(
        WORK
        + """
    import kprof
    with kprof.record("t", lines=True, sample=True):
        work()
    print(os.path.exists("t/library-symbols.json"), {"numpy", "elftools"} & set(sys.modules))
    try:
        os.wait()
    except ChildProcessError:
        print("no children")
    """
    )
    done = python(name, env={"KPROF_OUTPUT": "outer"})
    assert (done.stdout, done.stderr) == ("True set()\nno children\n", "")
    assert has_symbols("t") and "work" in session_functions("t")
    assert Result("outer")["processes"] == 1 and not Path("outer", SYMBOLS_NAME).exists()


@pytest.mark.parametrize("rank", [{}, {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}])
def test_a_run_with_kprof_output_finishes_at_exit_after_gathering(rank, script, python):
    variables = {"KPROF_OUTPUT": "t", "KPROF_LINES": "1", "KPROF_LOCAL_DIR": "local", **rank}
    done = python(script(WORK + "    import kprof; work()"), env=variables)
    assert (done.returncode, done.stderr) == (0, "") and has_symbols("t")


def test_a_program_that_handles_sigchld_gets_no_child_and_gather_finishes(script, python, run_main):
    name = script(
        WORK
        + """
    import kprof, signal
    signal.signal(signal.SIGCHLD, lambda *_: print("a child ended"))
    with kprof.record("t", lines=True, sample=True):
        work()
    """
    )
    done = python(name)
    assert done.stdout == "" and "run `kprof gather`" in done.stderr
    assert not Path("t", SYMBOLS_NAME).exists()
    assert run_main("gather", "t").returncode == 0
    assert has_symbols("t") and "work" in session_functions("t")


@pytest.mark.parametrize(
    ("body", "timeout", "problem"),
    [
        ("#!/bin/sh\necho out; echo error >&2; exit 3", 60, "failed"),
        ("#!/bin/sh\nexec sleep 600", 0.01, "took more than"),
        (None, 60, "no helper process could be started"),
    ],
)
def test_a_helper_that_fails_or_hangs_costs_one_notice(body, timeout, problem, monkeypatch, capfd):
    helper = Path("python").absolute()
    if body:
        helper.write_text(body)
        helper.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(helper))
    monkeypatch.setattr(finisher, "_TIMEOUT_SECONDS", timeout)
    with kprof.record("t", auto=False, lines=True):
        pass
    output, notices = capfd.readouterr()
    assert output == "" and problem in notices and len(notices.splitlines()) == 1
