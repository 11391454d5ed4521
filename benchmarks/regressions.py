"""How often `kprof diff` raises a false alarm, and how often it catches a real regression."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import kprof
from benchmarks.harness import Result
from kprof.cli import main

COMPARISONS = 20
REPEATS = 5
THRESHOLD = 10

# Kernels bound by arithmetic, by memory and by the interpreter, and one that is called once.
PROGRAM = """
import os
import numpy as np
import kprof

passes = int(os.environ["PASSES"])
x = np.linspace(0, 1, 20_000)
y, a, b = np.empty_like(x), np.ones(400_000), np.ones(400_000)

@kprof.kernel
def wave():
    for _ in range(passes):
        np.sin(x, out=y)

@kprof.kernel
def stream():
    np.add(a, b, out=a)

@kprof.kernel
def squares():
    return sum(i * i for i in range(3000))

with kprof.region("solve"):
    for _ in range(60):
        with kprof.region("step"):
            wave()
            stream()
            squares()
    with kprof.kernel("check"):
        np.sort(np.sin(np.arange(200_000)))
"""


def record(script, name, passes):
    trace = script.with_name(name)
    subprocess.run(
        [sys.executable, "-m", "kprof", "run", "-o", trace, "--repeat", str(REPEATS), script],
        env=os.environ | {"PASSES": str(passes), "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        check=True,
    )
    return trace


def diff(old, new):
    """Return the verdict, and the names of the rows that failed."""
    flags = ["--fail-above", str(THRESHOLD), "--format", "json"]
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        status = main(["diff", str(old), str(new), *flags])
    comparison = json.loads(out.getvalue())
    failed = [row["name"] for row in comparison["rows"] if row["past_limit"]]
    assert status == bool(failed)
    return comparison["verdict"], failed


def totals(trace, name):
    repeats = kprof.load(trace).summary().to_dict()["repeats"]
    return [row["total_ns"] for one in repeats for row in one["rows"] if row["name"] == name]


def run():
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "program.py")
        script.write_text(PROGRAM)
        # Whole batches, one after another, as a user records them: drift falls between them.
        unchanged, slower = [record(script, "same-0", 1)], []
        for number in range(1, COMPARISONS + 1):
            slower.append(record(script, f"slower-{number}", 2))
            unchanged.append(record(script, f"same-{number}", 1))
        olds, news = unchanged[:-1], unchanged[1:]

        times = [ns for trace in unchanged for ns in totals(trace, "wave")]
        spread = f"{max(times) / min(times):.1f}x"
        yield Result("The kernel's total over identical runs, most to least", spread, "", "")
        for label, part in ((f"{REPEATS} repeats", ""), ("single runs", "repeat-1")):
            same = [diff(old / part, new / part) for old, new in zip(olds, news, strict=True)]
            slow = [diff(old / part, new / part) for old, new in zip(olds, slower, strict=True)]
            alarms = sum(bool(failed) for _, failed in same)
            unsure = sum(verdict == "unsure" for verdict, _ in same)
            caught = sum("wave" in failed for _, failed in slow)
            goals = [("", None)] * 2
            if not part:
                goals = [("at most 1", alarms <= 1), ("all", caught == COMPARISONS)]
            measure = f"`kprof diff --fail-above {THRESHOLD}`, {label}"
            ours = f"{alarms} of {COMPARISONS} ({unsure} could not tell)"
            yield Result(f"{measure}: false alarms", ours, "", "", *goals[0])
            ours = f"{caught} of {COMPARISONS}"
            yield Result(f"{measure}: a kernel twice as slow, caught", ours, "", "", *goals[1])
