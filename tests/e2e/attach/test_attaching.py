"""`kprof attach` records a running process, which then runs on as before."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.attach_helpers import PATIENT, Attach, Program, wait_for_trace, wait_until
from support.helpers import MS, Result, assert_one_line_error, c_engine_only

pytestmark = pytest.mark.slow  # before Python 3.14, attaching needs gdb

STEPS = """
    import kprof
    ready()
    while running():
        with kprof.region("step"):
            time.sleep(0.001)
    print("finished")
    sys.exit(3)
"""
STEPS_OUTCOME = (3, "finished\n", "")


def has_calls(name):
    return lambda result: result.calls.get(name, 0) > 1


@c_engine_only
def test_kernels_that_are_already_compiled_annotations_and_lines_are_recorded():
    source = """
        import kprof, numba
        @numba.njit
        def smooth(n):
            x = 0.0
            with kprof.region("relax"):
                for i in range(n):
                    x = x * 0.5 + i
            return x
        @numba.njit(parallel=True)
        def total(n):
            x = 0.0
            for i in numba.prange(n):
                x += i**0.5
            return x
        def tally():
            return sum([i * i for i in range(30000)])
        expected = smooth(10**6)
        total(1)
        ready()
        while running():
            with kprof.region("step"):
                assert smooth(10**6) == expected
                total(10**6)
                tally()
            time.sleep(0.01)
        print(len(smooth.signatures))
    """

    def is_sampled(result):
        lines = Path("program.py").read_text().splitlines()
        has_line = any("i * i" in lines[each["line"] - 1] for each in result["lines"])
        return has_line and {"smooth", "total"} <= {each["name"] for each in result["functions"]}

    options = {"env": {**os.environ, "NUMBA_NUM_THREADS": "2"}}
    with Program(source, **options) as program, Attach(program, "-o", "t") as attach:
        wait_for_trace("t", lambda result: has_calls("step")(result) and is_sampled(result))
        report = attach.interrupt()
        assert program.finish() == (0, "1\n", "")
    result = Result("t")
    assert set(result.shape["step"]) == {"smooth", "total"}
    assert result.shape["step"]["smooth"] == {"relax": {}}
    assert not [row for row in result["rows"] if row["kind"] == "compile"]
    for name in ("smooth", "total"):
        (function,) = [each for each in result["functions"] if each["name"] == name]
        assert function["compiled"] and not function["has_lines"] and function["total_ns"] > 0
        assert function["file"] == os.path.abspath("program.py")
    assert {Path(each["file"]).name for each in result["lines"]} == {"program.py"}
    assert result["complete"]
    assert "smooth" in report and "kprof report t" in report


def test_a_program_that_never_imported_kprof_is_left_as_it_was(run_main):
    source = """
        import signal
        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            return dict(os.environ), set(globals()), handlers, mask, os.listdir("/proc/self/fd")
        before = None
        before = state()
        print("kprof" in sys.modules, "threading" in sys.modules)
        ready()
        while running():
            time.sleep(0.001)
        print(state() == before)
        import threading
        print(threading.enumerate() == [threading.main_thread()] == [threading.current_thread()])
        print(threading.main_thread().native_id == os.getpid())
    """
    with Program(source) as program:
        threads = program.threads()
        done = run_main("attach", program.pid, *PATIENT, "--duration", "0.05", "-o", "t")
        assert (done.returncode, done.stdout) == (0, "")
        assert done.stderr.startswith(f"kprof: recording process {program.pid} for 50")
        wait_until(lambda: program.threads() == threads)
        assert program.requests() == []
        status, output, errors = program.finish()
    assert (status, output.split()[0], output.split()[2:], errors) == (0, "False", ["True"] * 3, "")
    result = Result("t")
    assert result["complete"] and result["wall_ns"] >= 50 * 10**6
    assert [process["pid"] for process in result["meta"]["processes"]] == [program.pid]


def test_killing_the_command_stops_the_recording_and_another_can_follow(run_main):
    with Program(STEPS) as program:
        threads = program.threads()
        with Attach(program, "-o", "first") as attach:
            wait_for_trace("first", has_calls("step"))
            refused = run_main("attach", program.pid, *PATIENT)
            assert_one_line_error(refused, "already being recorded", "kprof view", "first")
            attach.process.kill()
        wait_until(lambda: program.threads() == threads)
        first = Result("first")
        assert first["complete"] and not first["running"]
        with Attach(program) as attach:  # the trace is named after the program
            wait_for_trace("program.kprof", has_calls("step"))
            assert program.finish() == STEPS_OUTCOME
            assert f"process {program.pid} ended during the recording" in attach.report()
    assert Result("program.kprof")["complete"]
    assert Result("first").calls == first.calls


def test_staged_files_wait_for_kprof_gather_if_the_command_is_killed(run_main):
    with Program(STEPS) as program:
        with Attach(program, "-o", "t", "--local-dir", "disk"):
            wait_for_trace("t", has_calls("step"))
        wait_for_trace("t", lambda result: not result["running"])
        assert run_main("gather", "t").returncode == 0
        assert program.finish() == STEPS_OUTCOME
    assert Result("t")["complete"] and os.listdir("disk") == []


def test_a_process_on_the_python_engine_is_recorded_too():
    environment = {**os.environ, "KPROF_ENGINE": "python"}
    with (
        Program(STEPS, env=environment) as program,
        Attach(program, "-o", "t", "--sample") as attach,
    ):
        wait_for_trace("t", has_calls("step"))
        attach.interrupt()
        assert program.finish() == STEPS_OUTCOME
    result = Result("t")
    assert result["complete"] and result["meta"]["processes"][0]["engine"] == "python"
    assert any("cannot sample threads" in each["message"] for each in result["findings"])


@c_engine_only
def test_the_thread_that_attaching_starts_is_in_no_sample():
    def has_waited(result):
        return sum(line["waiting_ns"] for line in result["lines"]) > 200 * MS

    with Program(STEPS) as program, Attach(program, "-o", "t", "--sample") as attach:
        wait_for_trace("t", has_waited)
        attach.interrupt()
    result = Result("t")
    assert "_Request._lock" not in str([result["functions"], result["samples"]])


def test_patterns_and_pauses_apply_to_one_attached_recording_only(run_main):
    with Program(STEPS) as program:
        with Attach(program, "-o", "first", "--exclude", "step") as attach:
            assert run_main("pause", "first").returncode == 0
            attach.interrupt()
        with Attach(program, "-o", "second") as attach:
            wait_for_trace("second", has_calls("step"))
            attach.interrupt()
        assert program.finish() == STEPS_OUTCOME
    first, second = Result("first"), Result("second")
    assert first.calls == {} and first["paused_ns"] > 0 and second["paused_ns"] == 0


def test_attaching_and_pausing_open_no_socket(python):
    """Audit hooks show those that Python opens, however briefly, and /proc those of C code."""
    hook = "sys.addaudithook(lambda event, _: event == 'socket.__new__' and print('socket'))\n"
    command = f"import sys\n{hook}import kprof.cli\nsys.exit(kprof.cli.main(sys.argv[1:]))"
    # The program's own socket, at its end, shows that both ways of looking do find a socket.
    source = f"""
        {hook}
        ready()
        while running():
            time.sleep(0.001)
        import socket
        with socket.socket(socket.AF_UNIX):
            os.mkdir("opened")
            sys.stdin.read()
    """

    def sockets(pid):
        found = []
        for path in Path(f"/proc/{pid}/task").glob("*/fd/*"):  # the sampler has its own table
            with contextlib.suppress(FileNotFoundError):
                if int(path.name) > 2 and os.readlink(path).startswith("socket:"):
                    found.append(path)
        return found

    with Program(source) as program:
        with Attach(program, "-o", "t", kprof=("-c", command)) as attach:
            for verb in ("pause", "resume"):
                done = python("-c", command, verb, "t")
                assert (done.returncode, done.stdout) == (0, ""), done.stderr
                assert sockets(program.pid) == sockets(attach.process.pid) == []
            attach.interrupt()
            assert attach.process.stdout.read() == ""
        Path("finish").touch()
        wait_until(lambda: os.path.exists("opened"))
        assert sockets(program.pid)
        assert program.finish() == (0, "socket\n", "")


def test_a_process_that_is_killed_keeps_its_events():
    with Program(STEPS) as program, Attach(program, "-o", "t", "--live") as attach:
        wait_for_trace("t", has_calls("step"))
        while "step" not in (line := attach.process.stderr.readline()):  # the viewer's progress
            assert line
        program.process.kill()
        assert "was killed" in attach.report()
    assert "killed" in Result("t").codes


def test_quitting_the_viewer_stops_the_recording_but_not_the_program():
    from support.terminal_helpers import Terminal

    with Program(STEPS) as program:
        arguments = ("attach", str(program.pid), *PATIENT, "--live", "-o", "t")
        with contextlib.closing(Terminal(*arguments)) as terminal:
            terminal.wait_for_text("step")
            terminal.type("q")
            status, printed = terminal.wait_for_exit()
        assert status == 0 and "kprof report t" in printed
        assert not Result("t")["running"]
        assert program.finish() == STEPS_OUTCOME


def test_children_are_not_recorded():
    source = """
        import subprocess, warnings, kprof
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside kprof's thread
        ready()
        while running():
            time.sleep(0.001)
        if os.fork() == 0:
            with kprof.region("child"):
                print(len(os.listdir("/proc/self/task")), flush=True)
            sys.exit()
        os.wait()
        subprocess.run([sys.executable, "-c", "import kprof; kprof.mark('child')"], check=True)
        with kprof.region("parent"):
            pass
    """
    with Program(source) as program, Attach(program, "-o", "t") as attach:
        assert program.finish() == (0, "1\n", "")
        attach.report()
    result = Result("t")
    assert (result.calls, result["marks"], result.codes) == ({"parent": 1}, [], [])
    assert len(result["meta"]["processes"]) == 1


def test_a_forked_worker_that_ends_normally_is_not_called_killed():
    source = """
        import multiprocessing
        def work():
            with open("worker", "w") as file:
                file.write(str(os.getpid()))
            ready()
            while running() and os.getppid() == parent:
                time.sleep(0.001)
        parent = os.getpid()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        print(worker.exitcode)
    """
    with Program(source) as program:
        worker = SimpleNamespace(pid=int(Path("worker").read_text()))
        with Attach(worker, "-o", "t") as attach:
            assert program.finish() == (0, "0\n", "")
            assert "ended during the recording" in attach.report()
    result = Result("t")
    assert (result["complete"], result.codes) == (True, [])


def test_a_main_thread_that_waits_for_its_workers_is_no_obstacle():
    source = """
        import threading, kprof
        def work():
            ready()
            while running():
                with kprof.region("step"):
                    time.sleep(0.001)
            print("worked")
        worker = threading.Thread(target=work)
        worker.start()
        worker.join()
        print("joined")
    """
    with Program(source) as program, Attach(program, "-o", "t") as attach:
        wait_for_trace("t", has_calls("step"))
        attach.interrupt()
        assert program.finish() == (0, "worked\njoined\n", "")


def test_signals_and_system_calls_are_not_disturbed(run_main):
    """Real-time signals are queued, so each must arrive. The calls are C's, which never retries."""
    source = """
        import ctypes, select, signal, threading
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])
        libc, buffer, poller = ctypes.CDLL(None), ctypes.create_string_buffer(64), select.epoll()
        poller.register(0)
        calls = {
            "read": lambda: libc.read(0, buffer, 1),
            "poll": lambda: libc.poll((ctypes.c_int * 2)(0, select.POLLIN), 1, 10**6),
            "epoll_wait": lambda: libc.epoll_wait(poller.fileno(), buffer, 1, -1),
        }
        results = {}
        def call(name):
            results[name] = calls[name]()
        threads = [threading.Thread(target=call, args=[name]) for name in calls]
        for thread in threads:
            thread.start()
        ready()
        while running():
            time.sleep(0.001)
        for thread in threads:
            thread.join()
        print(sorted(results.items()))
        print(len(list(iter(lambda: signal.sigtimedwait([signal.SIGRTMIN], 0), None))))
    """
    with Program(source) as program:
        with Attach(program, "-o", "t") as attach:
            for _ in range(20):  # a thread of kprof's that took one would die of it
                os.kill(program.pid, signal.SIGRTMIN)
            attach.interrupt()
        assert program.finish() == (0, "[('epoll_wait', 1), ('poll', 1), ('read', 0)]\n20\n", "")


def test_an_exception_of_a_signal_handler_reaches_the_program_while_recording_starts(run_main):
    """The signal is sent by kprof's own import, while the main thread waits for that."""
    source = """
        import signal, threading
        class Finder:
            def find_spec(self, name, path, target=None):
                if name == "kprof.runtime.attached":
                    while sys._current_frames()[main].f_code.co_name != "__bool__":
                        time.sleep(0.001)
                    signal.pthread_kill(main, signal.SIGINT)
        main = threading.get_ident()
        sys.meta_path.insert(0, Finder())
        ready()
        try:
            while running():
                time.sleep(0.001)
        except KeyboardInterrupt:
            print("interrupted")
            sys.stdin.read()
    """
    with Program(source) as program:
        assert run_main("attach", program.pid, *PATIENT, "--duration", "0.01").returncode == 0
        assert program.finish() == (0, "interrupted\n", "")


def test_a_request_that_was_given_up_never_starts_a_recording(run_main):
    source = """
        ready()
        sys.stdin.readline()
        time.sleep(0)
        open("woken", "w").close()
        while running():
            time.sleep(0.001)
        print("kprof" in sys.modules)
    """
    with Program(source) as program:
        wait_until(lambda: Path(f"/proc/{program.pid}/syscall").read_text().startswith("0 0x0 "))
        done = run_main("attach", program.pid, "--timeout", "0.1", "-o", "t")
        assert_one_line_error(done, "did not return to the Python interpreter", "--timeout")
        assert program.requests() == []
        # A command that is killed as it waits cannot remove its request.
        killed = Attach(program, "-o", "t").process
        (request,) = wait_until(program.requests)
        assert request.stat().st_mode & 0o777 == 0o600
        with killed:
            killed.kill()
        program.process.stdin.write("\n")
        program.process.stdin.flush()
        wait_until(lambda: os.path.exists("woken") and not program.requests())
        wait_until(lambda: program.threads() == 1)
        assert program.finish() == (0, "False\n", "")
    assert not os.path.exists("t")


def test_a_python_without_kprof_is_told_to_install_it(run_main):
    source = "ready()\nwhile running():\n    time.sleep(0.001)"
    with Program(source, python=(sys.executable, "-I", "-S")) as program:
        done = run_main("attach", program.pid, *PATIENT, "-o", "t")
        assert_one_line_error(done, "kprof is not installed", f"{sys.executable} -m pip install")
        assert program.finish() == (0, "", "")
    assert not os.path.exists("t")


def test_an_earlier_trace_is_kept_without_force(run_main):
    with Program(STEPS) as program:
        arguments = ("attach", program.pid, *PATIENT, "--duration", "0.01", "-o", "t")
        assert run_main(*arguments).returncode == 0
        assert_one_line_error(run_main(*arguments), "already holds a trace", "--force")
        assert run_main(*arguments, "--force", "--no-lines", "--local-dir", "disk").returncode == 0
        assert program.finish() == STEPS_OUTCOME
    result = Result("t")
    assert [process["lines"] for process in result["meta"]["processes"]] == [False]
    assert result["complete"] and os.listdir("disk") == []
