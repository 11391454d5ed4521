"""kprof on free-threaded Python: the GIL stays off, and the results are those with a GIL."""

import sys
import threading

import pytest

import kprof
from support.helpers import Result, next_line
from support.raw_samples import read_samples

pytestmark = pytest.mark.free_threaded

NUMBA_PROGRAM = """
    import sys
    from concurrent.futures import ThreadPoolExecutor

    import numba
    import numpy as np

    @numba.njit
    def total(values):
        return values.sum()

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda _: total(np.ones(100)), range(200))) == 20_000
    print("kprof" in sys.modules, sys._is_gil_enabled())
"""


def test_numba_loads_kprof_and_the_gil_stays_off(script, python):
    done = python(script(NUMBA_PROGRAM))
    assert (done.stdout, done.stderr) == ("True False\n", "")


def test_kprof_run_and_every_reader_leave_the_gil_off(script, run_main):
    flags = ["--memory", "--sample", "--tool", "kernel-timer"]
    done = run_main("run", "-o", "t", *flags, script(NUMBA_PROGRAM))
    assert (done.returncode, done.stdout) == (0, "True False\n")
    assert "KernelTimer" in done.stderr and "pyinstrument --load" in done.stderr
    result = Result("t")
    assert result.calls["total"] == 200 and result["sampling"]
    assert result["memory"][0]["allocated_bytes"] >= 200 * 800

    for command in (
        ["report", "t", "--format", "html", "-o", "t.html"],
        ["lines", "t"],
        ["events", "t"],
        ["export", "t", "-o", "t.pftrace"],
        ["diff", "t", "t"],
    ):
        assert run_main(*command).returncode == 0, command
    assert not sys._is_gil_enabled()


def test_a_program_that_records_itself_leaves_the_gil_off(script, python):
    source = """
        import sys
        import capstone  # the report imports it for a hot loop
        import kprof, kprof.live.app, kprof.listeners.kokkos, kprof.testing

        with kprof.record("t", memory=True, sample=True, lines=True) as recording:
            kprof.parallel_for("fill", 8, lambda i, view: None, kprof.View("view", 8))
        print("fill" in str(recording.summary()), sys._is_gil_enabled())
    """
    done = python(script(source))
    assert (done.stdout, done.stderr) == ("True False\n", "")


def test_the_fallback_sampler_is_refused_with_the_reason(script, cli):
    program = script("import sys; print(sys._is_gil_enabled())")
    done = cli("run", "-o", "t", "--sample", program, env={"KPROF_ENGINE": "python"})
    assert done.stdout == "False\n" and "set PYTHON_GIL=1" in done.stderr
    (finding,) = [each for each in Result("t")["findings"] if each["code"] == "not-sampled"]
    assert "would turn the GIL on" in finding["message"]


def test_each_thread_is_sampled_at_its_own_line():
    """Each thread runs its own copy of the function's bytecode."""
    lines, stopping = {}, threading.Event()

    def spin(index):
        with kprof.region(f"thread {index}"):
            while not stopping.is_set():
                if index == 0:  # noqa: SIM114  (the two threads need different lines)
                    lines[index] = next_line()
                    sum(range(100_000))
                elif index == 1:
                    lines[index] = next_line()
                    sum(range(100_000))
                else:
                    lines[index] = next_line()
                    stopping.wait()

    def sampled_lines():
        """Return each thread's index with each of its lines that has a sample so far."""
        return {
            (int(sample.spans[0].removeprefix("thread ")), line)
            for sample in read_samples("t").samples
            for name, line in sample.frames
            if sample.spans and name.endswith("spin")
        }

    threads = [threading.Thread(target=spin, args=[index]) for index in range(3)]
    with kprof.record("t", lines=True):
        for thread in threads:
            thread.start()
        for _ in range(600):
            if len(lines) == len(threads) and sampled_lines() >= set(lines.items()):
                break
            stopping.wait(0.1)
        stopping.set()
        for thread in threads:
            thread.join()
    on_those_lines = {(index, line) for index, line in sampled_lines() if line in lines.values()}
    assert on_those_lines == set(lines.items())
