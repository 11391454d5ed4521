"""The `--tool` flag: finding, checking and running listeners by name."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

import kprof
from kprof.listeners.plugins.find import Tool
from support.helpers import assert_one_line_error, c_engine_only

PROGRAM = """
    import kprof
    with kprof.region("solve"):
        for _ in range(3):
            with kprof.kernel("axpy"):
                pass
    print("result")
"""
TOOLS = """
    import os, sys
    import kprof.listeners as kl

    class Counter:
        def __init__(self, label="class"):
            self.label, self.count = label, 0
        def begin_parallel_for(self, event):
            self.count += 1
        def finalize(self):
            os.write(2, f"{self.label} counted {self.count}\\n".encode())

    def factory(label="factory"):
        return Counter(label)

    instance = Counter("instance")

    def callback(event):
        os.write(2, f"callback got {type(event).__name__}\\n".encode())

    def narrow():
        return kl.filtered(kl.Timer(), "solve")
"""


def reported_counts(done):
    """Check that a command succeeded, and return the lines that its `Counter` tools printed."""
    assert done.returncode == 0, done.stderr
    return sorted(re.findall(r"^\w+ counted \d+$", done.stderr, re.MULTILINE))


def tool_flags(*names):
    return [word for name in names for word in ("--tool", name)]


@pytest.fixture
def replay(run_main, tmp_path):
    """Run `kprof events` in this process, and then unload the tool modules that it imported."""

    def run(*args):
        try:
            return run_main("events", *args)
        finally:
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{tmp_path}/"):
                    del sys.modules[name]

    return run


def test_every_kind_of_tool_gets_the_same_events_live_and_in_a_replay(script, cli, replay):
    script(TOOLS, "mine.py")
    script(TOOLS, "far/away.py")
    names = tool_flags("mine:Counter", "far/away.py:factory", "mine.py:instance", "mine:callback")
    live = cli("run", "-o", "t", *names, "--tool", "mine:Counter", script(PROGRAM))
    replayed = replay("t", *names)
    for done in (live, replayed):
        assert reported_counts(done) == [
            "class counted 3",
            "factory counted 3",
            "instance counted 3",
        ]
        assert done.stderr.count("callback got") == 8
    assert (live.stdout, replayed.stdout) == ("result\n", "")
    assert reported_counts(replay("t", "--name", "solve", *names[:2])) == ["class counted 0"]


def test_built_in_tools_do_not_write_to_the_programs_stdout(script, cli, replay):
    script(TOOLS, "mine.py")
    names = tool_flags("logger", "recorder", "kernel-timer", "region-timer", "timer", "mine:narrow")
    program = "import sys; sys.stderr = sys.stdout\n" + PROGRAM.replace("\n    ", "\n")
    live = cli("run", "-o", "t", *names, script(program), env={"KPROF_ENGINE": "python"})
    replayed = replay("t", *names)
    assert (live.stdout, replayed.stderr) == ("result\n", "")
    assert replayed.stdout in live.stderr  # including the times, since both use the events' own
    assert "8 events:" in replayed.stdout
    assert len(re.findall(r"^ +3 .* for +Serial +axpy$", replayed.stdout, re.MULTILINE)) == 2
    assert len(re.findall(r"^ +1 .* region +(?:- +)?solve$", replayed.stdout, re.MULTILINE)) == 3


@pytest.mark.parametrize(
    ("name", "source", "words"),
    [
        ("loger", "", ["did you mean 'logger'", "kernel-timer", "module:attribute"]),
        ("bad.py", "", ["bad.py:MyTool"]),
        ("lib/libtool.so", "", ["is not a file"]),
        ("gone.py:T", "", ["gone.py is not a Python file"]),
        ("bad:", "", ["is not a tool's name"]),
        ("gone:T", "", ["No module named 'gone'"]),
        ("bad.py:T", "", ["no attribute 'T'"]),
        ("bad.py:T", "def (", ["SyntaxError", "line 1"]),
        ("bad.py:T", "print(1)\nraise ValueError('a\\nb\\x1b')", ["a b\\x1b", "bad.py, line 2"]),
        ("bad.py:T", "raise SystemExit(0)", ["SystemExit"]),
        ("bad.py:T", "import os; os._exit(0)", ["bad.py:T ended its process"]),
        ("bad.py:T", "class T:\n def __init__(self, x): ...", ["missing 1 required"]),
        ("bad.py:T", "class T:\n def push_regon(self, e): ...", ["did you mean 'push_region'"]),
        ("bad.py:T", "def T(): ...", ["returned None"]),
    ],
)
def test_a_bad_tool_is_an_error_before_the_program_runs_or_a_trace_is_replaced(
    script, run_main, name, source, words
):
    script(source, "bad.py")
    with kprof.record("old", auto=False):
        kprof.mark("kept")
    done = run_main("run", "--force", "-o", "old", *tool_flags("recorder", name), script(PROGRAM))
    assert_one_line_error(done, *words)
    assert done.stdout == ""
    assert [event.name for event in kprof.load("old").events()] == ["kept"]


def test_a_bad_tool_leaves_no_trace_and_stops_a_replay(script, run_main, replay):
    assert_one_line_error(run_main("run", "--tool", "gone:T", script(PROGRAM)), "gone")
    assert os.listdir() == ["script.py"]
    with kprof.record("t", auto=False):
        kprof.mark("m")
    done = replay("t", *tool_flags("logger", "gone:T"))
    assert_one_line_error(done, "gone")
    assert done.stdout == ""


def test_checking_a_tool_prints_nothing_and_runs_none_of_its_exit_code(script, cli):
    tool = """
        import atexit, sys
        def note(word):
            with open("notes", "a") as file:
                print(word, file=file)
        print("imported", file=sys.stderr)
        atexit.register(note, "atexit")
        class T:
            def push_region(self, event): ...
            def finalize(self): note("finalize")
    """
    done = cli("run", "--tool", script(tool, "t.py") + ":T", script("print(input())"), input="in\n")
    assert (done.stdout, done.stderr.count("imported")) == ("in\n", 1)
    assert sorted(Path("notes").read_text().split()) == ["atexit", "finalize"]


def test_each_worker_has_its_own_tool_and_finalizes_it(script, cli):
    script(TOOLS, "tools/mine.py")
    # Each process makes a different number of calls, so that its count identifies it.
    program = """
        import multiprocessing, os, kprof
        @kprof.kernel
        def work(_): ...
        def repeat(calls):
            for _ in range(calls):
                work(0)
        if __name__ == "__main__":
            work(0)
            os.chdir("/")
            for calls, method in enumerate(["fork", "spawn", "forkserver"], 3):
                context = multiprocessing.get_context(method)
                with context.Pool(1) as pool:
                    pool.map(work, range(10 * calls))
                process = context.Process(target=repeat, args=[calls])
                process.start()
                process.join()
            work(0)
    """
    names = tool_flags("tools/mine.py:Counter", "tools/mine.py:instance")
    done = cli("run", *names, "--", sys.executable, os.path.abspath(script(program)))
    counts = (2, 3, 4, 5, 30, 40, 50)
    expected = [f"{label} counted {count}" for label in ("class", "instance") for count in counts]
    assert reported_counts(done) == sorted(expected)


def test_a_plain_fork_counts_nothing_twice_and_a_busy_worker_is_still_killed(script, cli):
    script(TOOLS, "mine.py")
    program = """
        import multiprocessing, os, sys, time, kprof
        work = kprof.kernel("k")(lambda: None)
        work()
        for calls in (0, 2):
            if not os.fork():
                [work() for _ in range(calls)]
                sys.exit()
            os.wait()
        started = multiprocessing.get_context("fork").Semaphore(0)
        def busy():
            started.release(), time.sleep(600)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(busy), started.acquire()
            (worker,) = multiprocessing.active_children()
        print(worker.exitcode)
    """
    done = cli("run", "--tool", "mine:Counter", script(program))
    assert (reported_counts(done), done.stdout) == (["class counted 1", "class counted 2"], "-15\n")


def test_a_pools_workers_finalize_their_tools_and_still_end_as_the_program_asked(script, cli):
    script(TOOLS, "mine.py")
    program = """
        import multiprocessing.util, signal, threading, kprof
        Pool = multiprocessing.get_context("fork").Pool
        @kprof.kernel
        def work(_): ...
        def hold_on():
            multiprocessing.util.Finalize(None, print, ["exit handler"], exitpriority=0)
            threading.Thread(target=threading.Event().wait, daemon=False).start()
        def handle():
            signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        for calls, initializer in enumerate([hold_on, handle, threading.Event().wait]):
            with Pool(1, initializer) as pool:
                if calls < 2:
                    pool.map(work, range(calls + 1))
                (worker,) = multiprocessing.active_children()
            print(worker.exitcode, flush=True)
        with Pool(1) as pool:
            pool.map(work, range(3))
            pool.close()
        left_open = Pool(1)
        left_open.map(work, range(4))
    """
    done = cli("run", "--tool", "mine:Counter", script(program))
    assert reported_counts(done) == [f"class counted {n}" for n in range(5)]
    assert done.stdout.split() == ["-15", "handled", "0", "-15"]
    assert "did not end" not in done.stderr


def test_a_pool_and_its_worker_finalize_tools_if_either_runs_the_first_release(script, cli):
    """In the first release, `finish` was in `kprof.listeners._hosting`, and pools still call it."""
    script(TOOLS, "mine.py")
    program = """
        import multiprocessing, os, sys, types, kprof
        Pool = multiprocessing.get_context("fork").Pool
        @kprof.kernel
        def work(_): ...
        def imitate_old_worker():
            host = sys.modules.pop("kprof.listeners.plugins.host")
            sys.modules["kprof.listeners._hosting"] = types.SimpleNamespace(finish=host.finish)
        with Pool(1, imitate_old_worker) as pool:
            pool.map(work, range(1))

        if not os.fork():  # a new worker, running the last task of an old pool
            work(0)
            work(0)
            try:
                sys.modules["kprof.listeners._hosting"].finish()
            finally:
                os._exit(0)
        os.wait()
    """
    done = cli("run", "--tool", "mine:Counter", script(program))
    assert reported_counts(done) == [f"class counted {count}" for count in range(3)]


def test_the_format_of_the_tools_variable_is_that_of_the_first_release():
    tool = Tool(name="a", module="b", attribute="c", folder="d", file="e", libraries="f")
    assert json.dumps([tool]) == '[["a", "b", "c", "d", "e", "f"]]'


@c_engine_only
def test_a_worker_queues_no_events_that_its_tool_does_not_want(script, cli):
    script(TOOLS, "mine.py")
    program = """
        import os, sys, kprof, numpy
        if not os.fork():
            with kprof.kernel("k"):
                for _ in range(130_000):
                    numpy.empty(1)
            sys.exit()
        os.wait()
    """
    done = cli("run", "--memory", "--tool", "mine:Counter", script(program))
    assert reported_counts(done) == ["class counted 0", "class counted 1"]
    assert "listeners missed" not in done.stderr


def test_following_finalizes_tools_when_it_is_interrupted(script, replay):
    script(TOOLS, "mine.py")
    script("def stop(event): raise KeyboardInterrupt", "stopper.py")
    with kprof.record("t", auto=False), kprof.kernel("k"):
        done = replay("t", "--follow", *tool_flags("mine:Counter", "stopper:stop"))
    assert (done.returncode, done.stderr) == (130, "class counted 1\n")


def test_a_tool_beside_the_script_shares_its_module_and_shadows_no_other(script, cli):
    tool = """
        import attrs, kprof.events, sys
        @attrs.frozen
        class Residual(kprof.events.Event):
            value: float = 0.0
        def show(event):
            print("mine" if isinstance(event, Residual) else "other", file=sys.stderr)
    """
    script(tool, "src/watch.py")
    script(TOOLS, "util.py")
    script("x = 7", "src/util.py")
    program = """
        import sys, util, watch
        from kprof import emit
        emit(watch.Residual(1.0))
        print(util.x, sys.path, "numpy" in sys.modules)
    """
    names = tool_flags(
        "src/watch.py:show", "watch:show", "util.py:Counter", "util.py:factory", "nvtx"
    )
    done = cli("run", *names, script(program, "src/main.py"))
    assert done.stdout == cli("run", "src/main.py").stdout != ""
    assert (done.stderr.splitlines().count("mine"), len(reported_counts(done))) == (2, 2)


def test_a_tools_exception_does_not_fail_the_program_but_fails_a_replay(script, cli, replay):
    script("def broken(event): 1 / 0", "bad.py")
    live = cli("run", "-o", "t", "--tool", "bad:broken", script(PROGRAM))
    replayed = replay("t", "--tool", "bad:broken")
    assert (live.returncode, live.stdout, replayed.returncode) == (0, "result\n", 1)
    assert [done.stderr.count("ZeroDivisionError") for done in (live, replayed)] == [1, 1]


def test_a_replay_into_a_closed_pipe_ends_quietly(cli):
    with kprof.record("t", auto=False):
        kprof.mark("m")
    reader, writer = os.pipe()
    os.close(reader)
    done = cli("events", "t", "--tool", "logger", capture_output=False, stdout=writer, stderr=-1)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


def test_doctor_lists_tools_without_loading_them_and_a_shared_name_is_refused(script, cli):
    script("import os; os._exit(9)", "site/numba.py")  # cuts short doctor's slow checks of numba
    os.mkdir("site/other-1.dist-info")
    script("Name: other\nVersion: 1", "site/other-1.dist-info/METADATA")
    script("[kprof.tools]\nlogger = gone:T", "site/other-1.dist-info/entry_points.txt")
    env = {"PYTHONPATH": os.path.abspath("site")}
    listed = re.findall(r"(\S+) +(\S+) \(from (\S+)\)", cli("doctor", env=env).stdout)
    assert ("logger", "gone:T", "other") in listed
    assert ("kernel-timer", "kprof.listeners:KernelTimer", "kprof") in listed
    done = cli("run", "--tool", "logger", script(PROGRAM), env=env)
    assert_one_line_error(done, "several tools", "gone:T (from other)", "kprof.listeners:Logger")
