"""How much each profiler slows the workloads of lines_program.py. Part of the `lines` group.

Two processes differ in speed by more than 1%, and so does one process from second to second. So
each profiler has a process of its own, in which it is switched on and off for many short turns.
While it is off it has no timer, hook or polling thread, and so cannot disturb another's turn.

Run as a script, this file is that process. It reads requests, and answers with the ratios of turns.
"""

import contextlib
import ctypes
import functools
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import sysconfig
import time

import numpy as np

RATE = 250  # kprof's default, which the other samplers are given too
TURN_SECONDS = 0.04
# In each round, each profiler has this long with each workload. kprof's goal needs more precision.
ROUNDS = int(os.environ.get("KPROF_BENCH_ROUNDS", 6))
SECONDS = {"kprof": 2.5, "py-spy": 1, "scalene": 1.5, "line_profiler": 0.6, "pyinstrument": 0.6}
SETTLING_SECONDS = 0.15  # in which the BLAS workers of the previous process stop spinning


@contextlib.contextmanager
def _between(start, stop):
    start()
    try:
        yield
    finally:
        stop()


# Each of these yields a function that returns a context manager, in which the profiler is on.


def _kprof(program):
    """One long recording, as in a real run. The sampler is stopped as it is for a fork."""
    import kprof
    from kprof.core.backend import engine

    with kprof.record(lines=True, auto=False) as recording:
        engine.suspend_sampler()
        yield functools.partial(_between, engine.resume_sampler, engine.suspend_sampler)
        engine.resume_sampler()
    assert recording.trace().summary().to_dict()["lines"], "kprof took no samples"


def _py_spy(program):
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    py_spy = shutil.which("py-spy", path=search_path) or "py-spy"
    command = [py_spy, "record", "-r", str(RATE), "-p", str(os.getpid()), "-o", "py-spy.svg"]
    pr_set_ptracer = 0x59616D61  # lets this process's children attach, where Yama forbids that
    ctypes.CDLL(None).prctl(pr_set_ptracer, ctypes.c_ulong(os.getpid()))

    @contextlib.contextmanager
    def attached():
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, **output) as process:
            first_line = process.stdout.readline()
            assert "Sampling process" in first_line, first_line
            try:
                yield
            finally:
                process.send_signal(signal.SIGINT)
                process.stdout.read()

    yield attached


def _scalene(program):
    from scalene import scalene_profiler

    yield scalene_profiler.enable_profiling


def _line_profiler(program):
    from line_profiler import LineProfiler

    profiler = LineProfiler(program.fibonacci, *program.WORKLOADS.values())
    yield lambda: profiler


def _pyinstrument(program):
    from pyinstrument import Profiler

    yield lambda: Profiler(interval=1 / RATE)


PROFILERS = {
    "kprof": _kprof,
    "py-spy": _py_spy,
    "scalene": _scalene,
    "line_profiler": _line_profiler,
    "pyinstrument": _pyinstrument,
}


def _ratios(program, profiling, workload, seconds):
    """Take pairs of turns for `seconds`. Return each pair's profiled time over its plain time."""

    def turn(context):
        with context():
            workload()  # switching leaves the caches cold, and may leave the BLAS workers asleep
            return program.seconds_per_call(workload, TURN_SECONDS)

    program.seconds_per_call(workload, SETTLING_SECONDS)
    ratios, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        times = {each: turn(each) for each in random.sample([profiling, contextlib.nullcontext], 2)}
        ratios.append(times[profiling] / times[contextlib.nullcontext])
    return ratios


def _serve(name):
    import lines_program as program

    for workload in program.WORKLOADS.values():
        workload()
    with contextlib.contextmanager(PROFILERS[name])(program) as profiling:
        print(json.dumps(list(program.WORKLOADS)), flush=True)
        for request in sys.stdin:
            ratios = _ratios(program, profiling, program.WORKLOADS[request.strip()], SECONDS[name])
            print(json.dumps(ratios), flush=True)


@contextlib.contextmanager
def _server(name, folder):
    """Start a profiler's process. Yield its workloads' names, and a function that measures one."""
    launcher = [sys.executable]
    if name == "scalene":
        launcher += ["-m", "scalene", "run", "--off", "--cpu-only"]
        launcher += ["--cpu-sampling-rate", str(1 / RATE)]
    process = subprocess.Popen(
        [*launcher, __file__, name],
        cwd=folder,
        env=os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    with process:

        def answer():
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"the process for {name} failed")
            return json.loads(line)

        def measure(workload):
            print(workload, file=process.stdin, flush=True)
            return answer()

        yield answer(), measure
        process.communicate()
    if process.returncode:
        raise RuntimeError(f"the process for {name} failed")


def _slowdown(ratios):
    """Return the median slowdown in percent, and half the width of its 95% confidence interval."""
    percents = 100 * (np.array(ratios) - 1)
    resampled = np.random.default_rng(0).choice(percents, (2000, len(percents)))
    low, high = np.percentile(np.median(resampled, axis=1), [2.5, 97.5])
    return statistics.median(percents), (high - low) / 2


def run(folder):
    from benchmarks.harness import Result, in_turns  # the script cannot import this package

    with contextlib.ExitStack() as stack:
        contenders = {}
        for name in PROFILERS:
            workloads, measure = stack.enter_context(_server(name, folder))
            contenders |= {(name, each): functools.partial(measure, each) for each in workloads}
        rounds = in_turns(contenders, ROUNDS)
    for workload in workloads:
        ratios = {name: np.concatenate(rounds[name, workload]) for name in PROFILERS}
        slowdowns = {name: _slowdown(each) for name, each in ratios.items()}
        texts = {name: "{:+,.1f}% ± {:,.1f}".format(*each) for name, each in slowdowns.items()}
        (ours, _), our_text = slowdowns.pop("kprof"), texts.pop("kprof")
        measure = f"slowdown of {workload} at {RATE} Hz"
        yield Result(measure, our_text, "", f"{len(ratios['kprof'])} pairs", "1%", bool(ours <= 1))
        peers = "; ".join(f"{name}: {text}" for name, text in texts.items())
        is_lowest = all(ours < theirs for theirs, _ in slowdowns.values())
        yield Result("the same, beside the peers", our_text, peers, "", "below each", is_lowest)


if __name__ == "__main__":
    _serve(sys.argv[1])
