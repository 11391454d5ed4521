"""Patterns and pauses in whole jobs: workers, ranks, and Kokkos programs without Python."""

import contextlib
import os
import subprocess
import sys

from kprof.core import kokkos
from support.helpers import Result, c_engine_only
from support.kokkos_helpers import native_command
from support.line_helpers import line_marked, needs_sampler, row_names
from support.rank_helpers import rank_variables

KPROF_RUN = (sys.executable, "-m", "kprof", "run", "-o", "t")


@contextlib.contextmanager
def running(*command, **variables):
    """Start a program that prints a line and reads one between its phases.

    Yield a function that lets it run its next phase, and waits for that to end.
    """
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **options) as job:

        def next_phase():
            print(file=job.stdin, flush=True)
            assert job.stdout.readline() == "waiting\n"

        assert job.stdout.readline() == "waiting\n"
        yield next_phase
    assert job.returncode == 0


def pause_for_one_phase(run_main, *jobs):
    """Run the jobs' second phase during a pause, and their third after it."""
    for verb in ("pause", "resume"):
        done = run_main(verb, "t")
        assert done.returncode == 0, done.stderr
        for next_phase in jobs:
            next_phase()


def test_workers_follow_the_patterns_and_the_pause_even_if_they_start_in_it(script, run_main):
    program = script("""
        import multiprocessing, sys, time
        import kprof

        def work(name):
            time.sleep(0.002)  # a worker that has no file yet looks for a resume once a millisecond
            with kprof.region("noise"), kprof.kernel(name):
                pass

        if __name__ == "__main__":
            pools = {}
            for phase, methods in dict(a=["fork"], b=["fork", "spawn"], c=[]).items():
                for method in methods:
                    pools[f"{method} in {phase}"] = multiprocessing.get_context(method).Pool(1)
                work(f"{phase}: main")
                for name, pool in pools.items():
                    pool.apply(work, [f"{phase}: {name}"])
                print("waiting", flush=True)
                sys.stdin.readline()
            for pool in pools.values():
                pool.close()
                pool.join()
    """)
    with running(*KPROF_RUN, "--exclude", "no?se", program) as job:
        pause_for_one_phase(run_main, job)
    result = Result("t")
    assert sorted(result.calls) == [
        "a: fork in a", "a: main", "c: fork in a", "c: fork in b", "c: main", "c: spawn in b",
    ]  # fmt: skip
    assert (result["complete"], result.codes) == (True, [])
    assert result["paused_ns"] > 0


def test_every_rank_on_this_host_follows_the_patterns_and_the_pause(script, run_main):
    program = script("""
        import sys
        import kprof

        for phase in "abc":
            with kprof.region("noise"), kprof.kernel(phase):
                pass
            print("waiting", flush=True)
            sys.stdin.readline()
    """)
    with contextlib.ExitStack() as stack:
        variables = {"KPROF_OUTPUT": "t", "KPROF_ONLY": "a\n[bc]"}
        ranks = [
            stack.enter_context(running(sys.executable, program, **variables, **rank))
            for rank in (rank_variables(0, 2), rank_variables(1, 2))
        ]
        pause_for_one_phase(run_main, *ranks)
    result = Result("t")
    assert (result.calls, len(result["ranks"]), result.codes) == ({"a": 2, "c": 2}, 2, [])


def test_a_pause_says_that_it_ends_with_the_present_repeat(script, run_main):
    program = script("import sys, kprof; print('waiting', flush=True); sys.stdin.readline()")
    with running(*KPROF_RUN, "--repeat", "2", program) as next_repeat:
        assert "the 1 repeat after it will be recorded" in run_main("pause", "t").stderr
        next_repeat()


@needs_sampler
def test_samples_skip_excluded_spans_and_stop_and_start_with_no_event(script, run_main):
    program = script("""
        import sys, time
        import kprof

        def wait():
            print("waiting", flush=True)
            sys.stdin.readline()
            return time.thread_time() + 0.2

        with kprof.region("main"), kprof.region("noise"):
            end = wait()
            while time.thread_time() < end: sum(range(1000))  # paused
            end = wait()
            while time.thread_time() < end: sum(range(1000))  # resumed
            wait()
    """)
    with running(*KPROF_RUN, "--exclude", "noise", program) as job:
        pause_for_one_phase(run_main, job)
    result = Result("t")
    assert row_names(line_marked(result, "resumed")) == ["main"]
    assert [line for line in result["lines"] if line["source"].endswith("# paused")] == []


KOKKOS_PHASES = """
    for phase in "abc":
        with app.span("Kokkos::View::initialization [x]"):
            app.kernel(phase)
        print("waiting", flush=True)
        sys.stdin.readline()
"""


@c_engine_only
def test_a_kokkos_program_under_kprof_run_follows_the_patterns_and_the_pause(run_main):
    with running(*KPROF_RUN, "--exclude", "Kokkos::*", "--", *native_command(KOKKOS_PHASES)) as job:
        pause_for_one_phase(run_main, job)
    result = Result("t")
    assert (result.calls, result.codes) == ({"a": 1, "c": 1}, [])
    assert result["selection"]["left_out"] == ["Kokkos::View::initialization [x]"]
    assert result["paused_ns"] > 0


@c_engine_only
def test_so_does_a_kokkos_program_in_a_job_script(run_main):
    variables = {kokkos.TOOLS_VARIABLE: kokkos.library(), "KPROF_OUTPUT": "t"}
    with running(*native_command(KOKKOS_PHASES), **variables, KPROF_ONLY="a\nb\nc") as job:
        pause_for_one_phase(run_main, job)
    result = Result("t")
    assert (result.calls, result["selection"]["only"]) == ({"a": 1, "c": 1}, ["a", "b", "c"])


@c_engine_only
def test_a_kokkos_program_that_python_starts_inherits_the_patterns(python, script):
    command = native_command("app.kernel('axpy é'); app.kernel('dot')")
    program = f"""
        import subprocess, kprof
        with kprof.record("t", only=["x y", "* é"]), kprof.record("u", exclude="* é"):
            subprocess.run({command!r}, check=True)
    """
    assert python(script(program)).returncode == 0
    assert (Result("t").calls, Result("u").calls) == ({"axpy é": 1}, {"dot": 1})
