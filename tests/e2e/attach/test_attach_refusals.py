"""What `kprof attach` refuses before it changes anything in the process."""

import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from kprof.launcher.attach import inject, pending_call, session, target
from kprof.launcher.errors import LaunchError
from support.attach_helpers import Program, wait_until
from support.helpers import assert_one_line_error

IDLE = "ready()\nwhile running():\n    time.sleep(0.01)"


def test_a_process_that_is_not_python_or_has_ended(run_main):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
        os.write(cat.stdin.fileno(), b".")
        cat.stdout.read(1)
        assert_one_line_error(run_main("attach", cat.pid), "(cat) is not a Python process", "pgrep")
    assert_one_line_error(run_main("attach", cat.pid), f"there is no process {cat.pid}")
    assert os.listdir() == []


def test_a_process_that_is_stopped_or_a_thread_of_one(run_main):
    source = "import threading\nthreading.Thread(target=input, daemon=True).start()\n" + IDLE
    with Program(source) as program:
        (thread,) = set(os.listdir(f"/proc/{program.pid}/task")) - {str(program.pid)}
        assert_one_line_error(run_main("attach", thread), "is a thread", str(program.pid))
        program.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, program.pid, os.WSTOPPED)
        assert_one_line_error(run_main("attach", program.pid), "is stopped", "kill -CONT")


def test_a_process_that_records_itself(run_main):
    with Program("import kprof\nrecording = kprof.record('own').__enter__()\n" + IDLE) as program:
        done = run_main("attach", program.pid)
        assert_one_line_error(done, "already being recorded", f"kprof view {Path('own').resolve()}")


def test_without_gdb_only_python_3_14_can_be_attached_to(run_main):
    with Program(IDLE) as program:
        flags = ("--timeout", "120", "--duration", "0.01")
        done = run_main("attach", program.pid, *flags, env={"PATH": os.getcwd()})
    if sys.version_info < (3, 14):
        assert_one_line_error(done, "needs gdb", "apt install gdb")
    else:
        assert done.returncode == 0, done.stderr


def test_a_process_that_may_not_be_debugged(python):
    """Root may debug anything, so the command inspects the process without root's rights."""
    undumpable = "import ctypes\nctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\n"  # PR_SET_DUMPABLE
    command = """if True:
        import os, sys, kprof.cli
        from kprof.launcher.attach import session, target
        def inspect(pid):
            os.seteuid(os.getuid() or 65534)
            try:
                return target.inspect(pid)
            finally:
                os.seteuid(os.getuid())
        session.inspect = inspect
        sys.exit(kprof.cli.main(sys.argv[1:]))
    """
    with Program(undumpable + IDLE) as program:
        done = python("-c", command, "attach", program.pid)
        assert_one_line_error(done, f"no permission to attach to process {program.pid}", "sudo")
        assert program.finish() == (0, "", "")


def test_a_process_whose_user_cannot_read_this_python(monkeypatch):
    """The command would become that user, and then fail at its next import."""
    Path("library.py").touch(0o600)
    monkeypatch.setattr(os, "__file__", os.path.abspath("library.py"))
    with Program(IDLE) as program:
        process = target.inspect(program.pid)._replace(version=(3, 14))  # which needs no gdb
        inject.check_possible(process)
        with pytest.raises(LaunchError, match="cannot read this kprof or its Python"):
            inject.check_possible(process._replace(user=65533, group=65533, groups=[]))


@pytest.mark.parametrize(
    ("own_user", "scope", "words"),
    [
        (1000, "1", "sysctl kernel.yama.ptrace_scope=0"),
        (1000, "3", "kprof run"),
        (1001, "1", "another user's"),
        (0, "0", "SYS_PTRACE"),
    ],
)
def test_each_lack_of_permission_has_its_own_fix(monkeypatch, own_user, scope, words):
    Path("scope").write_text(f"{scope}\n")
    monkeypatch.setattr(target, "_YAMA_SETTING", "scope")
    monkeypatch.setattr(os, "geteuid", lambda: own_user)
    assert words in str(target.permission_error(12, user=1000))


@pytest.mark.parametrize(
    "flags", ["--duration 0", "--duration nan", "--duration 1e300", "--timeout x", "--recompile"]
)
def test_bad_flags(run_main, flags):
    assert_one_line_error(run_main("attach", 1 << 30, *flags.split()), flags.split()[0])


def test_durations_are_written_as_the_times_of_a_report_are(run_main, monkeypatch):
    given = []
    monkeypatch.setattr(session, "profile_process", lambda pid, options, _: given.append(options))
    assert run_main("attach", 1 << 30, "--duration", "1h30min", "--timeout", "0.5").returncode == 0
    assert [(options.duration, options.timeout) for options in given] == [(5400, 0.5)]


def test_nothing_is_written_to_a_python_whose_layout_is_unknown(monkeypatch):
    with Program(IDLE) as program:
        process = target.inspect(program.pid)
        layout = pending_call.LAYOUTS[process.version]
        moved = layout._replace(lock=layout.lock + 8, pending=layout.pending + 8)
        monkeypatch.setitem(pending_call.LAYOUTS, process.version, moved)
        with pytest.raises(LaunchError, match="a build that kprof does not know"):
            pending_call.queue(process, "print('ran')", timeout=1)
        assert program.finish() == (0, "", "")


@pytest.mark.slow
def test_a_request_that_another_user_could_have_written_is_ignored():
    hook = "lambda *call: call == ('os.listdir', ('/tmp',)) and os.mkdir('searched')"
    with Program(f"sys.addaudithook({hook})\n{IDLE}") as program:
        planted = Path(f"/tmp/kprof-attach-{program.pid}-{os.urandom(8).hex()}")
        with planted.open("x") as file:
            try:
                planted.chmod(0o666)
                os.lockf(file.fileno(), os.F_LOCK, 1)
                inject.inject(target.inspect(program.pid), timeout=120)
                wait_until(lambda: os.path.exists("searched") and program.threads() == 1)
                assert planted.read_text() == ""
            finally:
                planted.unlink()


@pytest.mark.slow
def test_the_layout_of_pending_calls_is_that_of_the_headers():
    layout = pending_call.LAYOUTS[sys.version_info[:2]]

    def offset(member, structure="PyInterpreterState"):
        return f"offsetof({structure}, {member})"

    queue = "((PyInterpreterState *)0)->ceval.pending.calls"
    expected = {
        offset("ceval.pending.calls"): layout.calls,
        f"sizeof {queue}[0]": layout.call_size,
        f"sizeof {queue}": layout.call_size * layout.capacity,
        offset("ceval.pending.first"): layout.first,
    }
    if sys.version_info < (3, 13):
        expected |= {
            offset("interpreters.main", "_PyRuntimeState"): layout.interpreter,
            offset("threads.head"): layout.threads,
            offset("ceval.eval_breaker"): layout.eval_breaker,
            offset("ceval.pending.lock"): layout.lock,
            offset("ceval.pending.calls_to_do"): layout.pending,
            offset("ceval.pending.last"): layout.first + 4,
        }
    else:
        expected |= {
            offset("runtime_state.interpreters_head", "_Py_DebugOffsets"): layout.interpreter,
            offset("interpreter_state.threads_head", "_Py_DebugOffsets"): layout.threads,
            offset("eval_breaker", "PyThreadState"): layout.eval_breaker,
            offset("ceval.pending.mutex"): layout.lock,
            offset("ceval.pending.npending"): layout.pending,
            offset("ceval.pending.next"): layout.first + 4,
        }
    headers = ("Python.h", "stddef.h", "internal/pycore_runtime.h", "internal/pycore_interp.h")
    lines = [f"#include <{header}>" for header in headers]
    lines += [f'_Static_assert({left} == {value}, "");' for left, value in expected.items()]
    Path("layout.c").write_text("\n".join(lines))
    include = sysconfig.get_path("include")
    command = ["cc", "-fsyntax-only", "-DPy_BUILD_CORE", f"-I{include}", "layout.c"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
