"""The line sampler: its cost beside other profilers, its accuracy, and the size of its traces.

KPROF_BENCH_PARTS, such as "slowdown,compile", runs only those parts; `run` has their names.
"""

import collections
import contextlib
import functools
import importlib.util
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numba
import numpy as np

import kprof
from benchmarks import lines_slowdown
from benchmarks.harness import Result, medians, seconds_of

PROGRAM = Path(__file__).with_name("lines_program.py")
HEAT = Path(__file__).parents[1] / "examples/heat.py"
ROUNDS = int(os.environ.get("KPROF_BENCH_ROUNDS", 5))  # of whole processes
SAMPLED_SECONDS = 1000 / lines_slowdown.RATE  # of CPU time, for 1,000 samples
SHARE_TRIALS = int(os.environ.get("KPROF_BENCH_ROUNDS", 15))  # one trial's error is mostly chance
KPROF = [sys.executable, "-m", "kprof"]


def _run(folder, *command):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")}
    return subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True)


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


def _sampled_lines(function, samples=1000):
    """Return the summary of some samples of `function`, and its lines by their comments."""
    function()
    with kprof.record(lines=True, auto=False) as recording:
        _repeat_for(samples / lines_slowdown.RATE, function)
    summary = recording.trace().summary().to_dict()
    lines = collections.defaultdict(list)
    for line in summary["lines"]:
        lines[(line["source"] or "").partition("# ")[2]].append(line)
    return summary, lines


def _percentages(amounts):
    return 100 * np.array(amounts) / sum(amounts)


def _shares(program):
    """The threads of a parallel loop are sampled on the same ticks, and are mostly on the same line
    then. So their samples are not independent, and the last row gives each thread 1,000."""
    for name, loops, count, samples in [
        ("Python", program.three_loops, 20_000, 1000),
        ("`@njit`", program.compiled_loops, 500_000, 1000),
        ("`prange`", program.parallel_loops, 100_000, 1000),
        ("`prange`", program.parallel_loops, 100_000, 1000 * numba.get_num_threads()),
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
            _, lines = _sampled_lines(call, samples)
            sampled = [sum(line["self_ns"] for line in lines[loop]) for loop in timed]
            trials.append(_percentages(sampled))
        true = _percentages(list(timed.values()))
        errors = np.abs(np.array(trials) - true).max(axis=1)
        yield Result(
            f"shares of three loops in {name}, in {SHARE_TRIALS} trials of {samples:,} samples",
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


def _compile_side_by_side(folder):
    """Compile with and without line tables, at once and on one core, so at the same core speed."""
    with contextlib.ExitStack() as stack:
        processes = []
        for number, options in enumerate([[], ["--no-lines"]]):
            process = subprocess.Popen(
                [*KPROF, "run", "--force", "-o", f"compile{number}.kprof", *options, PROGRAM],
                cwd=folder,
                env=os.environ | {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=folder)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            processes.append(stack.enter_context(process))
        for process in processes:
            assert process.stdout.readline() == "ready\n"
        for process in processes:
            print(file=process.stdin, flush=True)
        return [json.loads(process.communicate()[0].splitlines()[0]) for process in processes]


def _compilation(folder):
    pairs = [_compile_side_by_side(folder) for _ in range(ROUNDS)]
    is_identical = len({one["code"] for pair in pairs for one in pair}) == 1
    verdict = "identical" if is_identical else "different"
    yield Result("machine code with line tables", verdict, "", "", "identical", is_identical)
    ours, plain = np.array([[one["thread"] for one in pair] for pair in pairs]).T
    low, added, high = np.percentile(100 * (ours / plain - 1), [0, 50, 100])
    yield Result(
        f"compile time of four kernels, in {ROUNDS} pairs",
        f"{np.median(ours):.2f} s",
        f"`--no-lines`: {np.median(plain):.2f} s",
        f"{added:+.1f}%; from {low:+.1f}% to {high:+.1f}%",
        "+6%",
        bool(added <= 6),
    )
    share = statistics.median((one["process"] - one["thread"]) / one["wall"] for one, _ in pairs)
    yield Result("the sampler's own thread meanwhile", f"{share:.1%} of a core", "", "")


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
        program.compile_kernels()
    return program


def run():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        program = functools.cache(lambda: _load_program(folder))
        parts = {
            "slowdown": lambda: lines_slowdown.run(folder),
            "compile": lambda: _compilation(folder),
            "report": lambda: _report_time(folder),
            "shares": lambda: _shares(program()),
            "libraries": lambda: _library_calls(program()),
            "growth": lambda: _trace_growth(program()),
        }
        wanted = (os.environ.get("KPROF_BENCH_PARTS") or ",".join(parts)).split(",")
        if unknown := set(wanted) - set(parts):
            sys.exit(f"no part is named {unknown.pop()}; choose from {', '.join(parts)}")
        for part in wanted:
            yield from parts[part]()
