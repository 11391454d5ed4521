"""The line sampler: its cost beside other profilers, its accuracy, and the size of its traces."""

import collections
import functools
import importlib.util
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np

import kprof
from benchmarks.harness import Result, in_turns, medians, seconds_of

PROGRAM = Path(__file__).with_name("lines_program.py")
HEAT = Path(__file__).parents[1] / "examples/heat.py"
RATE = 250  # kprof's default, which the other samplers are given too
ROUNDS = 5  # of whole processes
PAIRS, PAIR_SECONDS = 41, 0.1  # of sampled and unsampled runs in this process
SAMPLED_SECONDS = 1000 / RATE  # of CPU time, for 1,000 samples
SHARE_TRIALS = 5  # one trial's error is mostly chance
KPROF = [sys.executable, "-m", "kprof"]


def _run(folder, *command, **variables):
    """Run a command in `folder`, with these extra environment variables."""
    variables = {"NUMBA_CACHE_DIR": str(folder / "cache"), **variables}
    words = list(map(str, command))
    return subprocess.run(words, cwd=folder, env=os.environ | variables, capture_output=True)


def _measure(folder, launcher, mode, **variables):
    """Run lines_program.py under a launcher, and return what it measured."""
    output = folder / "measured.json"
    output.unlink(missing_ok=True)
    done = _run(folder, *launcher, PROGRAM, mode, output, **variables)
    if not output.exists():  # py-spy's exit status is unreliable, so that is not the test
        raise RuntimeError(f"{launcher} failed: {done.stderr.decode()}")
    return json.loads(output.read_text())


def _launchers():
    """Return the words that run a script under each profiler."""
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    py_spy = shutil.which("py-spy", path=search_path) or "py-spy"
    module, interval = [sys.executable, "-m"], 1 / RATE
    return {
        "plain": [sys.executable],
        "kprof": [*KPROF, "run", "--force", "-o", "speed.kprof"],
        "py-spy": [py_spy, "record", "-r", RATE, "-o", "py-spy.svg", "--", sys.executable],
        "scalene": [*module, "scalene", "run", "--cpu-only", "--cpu-sampling-rate", interval],
        "line_profiler": [*module, "kernprof", "-l"],
        "pyinstrument": [*module, "pyinstrument", "-i", interval],
    }


def _slowdown_beside_peers(folder):
    _measure(folder, [sys.executable], "speed")  # fills numba's cache
    contenders = {
        name: functools.partial(_measure, folder, launcher, "speed")
        for name, launcher in _launchers().items()
    }
    runs = in_turns(contenders, ROUNDS)
    plain = runs.pop("plain")
    for workload in plain[0]:
        percent = {
            name: statistics.median(
                100 * (one[workload] / base[workload] - 1)
                for one, base in zip(rounds, plain, strict=True)
            )
            for name, rounds in runs.items()
        }
        ours = percent.pop("kprof")
        yield Result(
            f"slowdown of {workload} at {RATE} Hz, in separate processes",
            f"{ours:+.1f}%",
            "; ".join(f"{name}: {value:+,.1f}%" for name, value in percent.items()),
            "",
            "below each peer",
            ours < min(percent.values()),
        )


def _paired_slowdown(program):
    """Two processes differ by more than 1%, so this compares short runs within one."""
    for name, workload in program.WORKLOADS.items():
        workload()
        timed = functools.partial(program.seconds_per_call, workload, PAIR_SECONDS)

        def sampled(timed=timed):
            with kprof.record(lines=True, auto=False):
                return timed()

        times = in_turns({"sampled": sampled, "plain": timed}, PAIRS)
        ratios = np.divide(times["sampled"], times["plain"])
        low, middle, high = (100 * (ratio - 1) for ratio in statistics.quantiles(ratios))
        spread = f"quartiles {low:+.1f}% and {high:+.1f}%"
        measure = f"slowdown of {name}, in {PAIRS} pairs"
        yield Result(measure, f"{middle:+.1f}%", "", spread, "1%", middle <= 1)


def _repeat_for(cpu_seconds, function):
    """Call `function` for about this much CPU time.

    The CPU clock is read rarely, since the kernel may switch threads at each reading. On a busy
    machine the next call would then start just after a tick, and the timer would miss its start.
    """
    start, calls, batch = time.process_time(), 0, 1
    while batch:
        for _ in range(batch):
            function()
        calls += batch
        used = time.process_time() - start
        batch = min(calls, max(0, round(calls * (cpu_seconds / used - 1))))


def _cpu_seconds_of(function, *args):
    start = time.process_time()
    function(*args)
    return time.process_time() - start


def _sampled_lines(function):
    """Return the summary of 1,000 samples of `function`, and its lines by their comments."""
    function()
    with kprof.record(lines=True, auto=False) as recording:
        _repeat_for(SAMPLED_SECONDS, function)
    summary = recording.trace().summary().to_dict()
    lines = collections.defaultdict(list)
    for line in summary["lines"]:
        lines[(line["source"] or "").partition("# ")[2]].append(line)
    return summary, lines


def _percentages(amounts):
    return 100 * np.array(amounts) / sum(amounts)


def _shares(program):
    for name, loops, count in [
        ("Python", program.three_loops, 20_000),
        ("`@njit`", program.compiled_loops, 500_000),
        ("`prange`", program.parallel_loops, 100_000),
    ]:
        counts = count * np.array([1, 2, 4])
        # Timed at 50 times the length: other threads' CPU time advances only at the kernel's tick.
        alone = {
            f"loop {number}": functools.partial(_cpu_seconds_of, loops, *only.tolist())
            for number, only in enumerate(np.diag(50 * counts), 1)
        }
        timed = medians(alone, 7)

        def call(loops=loops, counts=counts):
            """Calls differ in length, so that they cannot run in step with the sampler."""
            loops(*(counts * random.uniform(0.5, 1.5)).astype(int).tolist())

        trials = []
        for _ in range(SHARE_TRIALS):
            _, lines = _sampled_lines(call)
            sampled = [sum(line["self_ns"] for line in lines[loop]) for loop in timed]
            trials.append(_percentages(sampled))
        true = _percentages(list(timed.values()))
        errors = np.abs(np.array(trials) - true).max(axis=1)
        yield Result(
            f"shares of three loops in {name}, in {SHARE_TRIALS} trials of 1,000 samples",
            "mean: " + ", ".join(f"{share:.1f}%" for share in np.mean(trials, axis=0)),
            "timed: " + ", ".join(f"{share:.1f}%" for share in true),
            f"median {np.median(errors):.1f} points, worst {errors.max():.1f}",
            "2 points",
            bool(np.median(errors) <= 2),
        )


def _library_calls(program):
    for name, prefixes, call in [
        ("libm", ("libm",), lambda: program.calls_libm(100_000)),
        (
            "BLAS",
            ("openblas", "libopenblas", "libscipy_openblas"),
            lambda: program.calls_blas(program.MATRIX),
        ),
    ]:
        summary, lines = _sampled_lines(call)

        def ns_in_library(entries, key, prefixes=prefixes):
            return sum(
                one[key] for one in entries if (one["library"] or "").lower().startswith(prefixes)
            )

        traced = sum(ns_in_library(line["native"], "ns") for line in lines["library call"])
        percent = 100 * traced / ns_in_library(summary["functions"], "self_ns")
        measure = f"{name} samples traced to their numba line"
        yield Result(measure, f"{percent:.1f}%", "", "", "98%", percent >= 98)


def _compilation(folder):
    def compile_afresh(*options):
        launcher = [*KPROF, "run", "--force", "-o", "compile.kprof", *options]
        return _measure(folder, launcher, "compile", NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=folder))

    runs = in_turns({"lines": compile_afresh, "none": lambda: compile_afresh("--no-lines")}, 3)
    is_identical = len({one["code"] for one in runs["lines"] + runs["none"]}) == 1
    verdict = "identical" if is_identical else "different"
    yield Result("machine code with line tables", verdict, "", "", "identical", is_identical)
    ours, plain = (min(one["seconds"] for one in runs[name]) for name in ("lines", "none"))
    figures = f"{ours:.2f} s", f"`--no-lines`: {plain:.2f} s", f"{100 * (ours / plain - 1):+.1f}%"
    yield Result("compile time of four kernels, best of 3", *figures, "+6%", ours <= 1.06 * plain)


def _report_time(folder):
    reports = {}
    for name, options in {"lines": [], "none": ["--no-lines"]}.items():
        _run(folder, *KPROF, "run", "-o", f"{name}.kprof", *options, HEAT).check_returncode()
        reports[name] = functools.partial(
            seconds_of, _run, folder, *KPROF, "report", f"{name}.kprof"
        )
    seconds = medians(reports, ROUNDS)
    added = seconds["lines"] - seconds["none"]
    figures = (
        f"{seconds['lines']:.2f} s",
        f"`--no-lines`: {seconds['none']:.2f} s",
        f"{added:+.2f} s",
    )
    yield Result("`kprof report` of `examples/heat.py`", *figures, "+0.3 s", added <= 0.3)


def _trace_growth(program):
    import pandas as pd
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import cross_val_score

    values = np.random.default_rng(0).random((20_000, 8))
    table = pd.DataFrame(values).assign(key=np.arange(len(values)) % 100)

    def pandas_code():
        means = table.groupby("key").agg(["mean", "std"])[0].reset_index()
        table.merge(means, on="key").sort_values("mean").rolling(10).mean().describe()

    def scikit_learn_code():
        cross_val_score(
            RandomForestClassifier(10), values[:2000], values[:2000, 0] > values[:2000, 1]
        )

    for name, function in {
        "a numba loop": program.numba_loop,
        "pandas code": pandas_code,
        "scikit-learn code": scikit_learn_code,
    }.items():
        function()
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "trace")
            with kprof.record(trace, lines=True, auto=False):
                # A stack is saved only once, so the first seconds cost more than later ones.
                _repeat_for(SAMPLED_SECONDS / 2, function)
                (path,) = trace.glob("*.kpt")
                sizes_kb = [len(path.read_bytes().rstrip(b"\0")) / 1e3]
                for _ in range(2):
                    _repeat_for(SAMPLED_SECONDS, function)
                    sizes_kb.append(len(path.read_bytes().rstrip(b"\0")) / 1e3)
        growth, later_growth = np.diff(sizes_kb) / SAMPLED_SECONDS
        yield Result(
            f"growth of the trace for each CPU second of {name}",
            f"{growth:.1f} kB, then {later_growth:.1f} kB",
            "",
            f"{sizes_kb[0]:.0f} kB in the first {SAMPLED_SECONDS / 2:.0f} s",
            "20 kB",
            bool(growth <= 20),
        )


def _load_program(folder):
    """Import a new copy of lines_program.py, and compile its kernels with line tables."""
    spec = importlib.util.spec_from_file_location(PROGRAM.stem, shutil.copy(PROGRAM, folder))
    program = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with kprof.record(lines=True, auto=False):
        spec.loader.exec_module(program)
        program.measure_compilation()
    return program


def run():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from _slowdown_beside_peers(folder)
        program = _load_program(folder)
        yield from _paired_slowdown(program)
        yield from _shares(program)
        yield from _library_calls(program)
        yield from _compilation(folder)
        yield from _report_time(folder)
        yield from _trace_growth(program)
