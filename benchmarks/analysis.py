"""How many events a second one core summarises, with the C loops and with their NumPy versions."""

import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import kprof
from benchmarks.harness import Result, medians
from benchmarks.report import emit

SPANS = 10_000_000
ROUNDS = 5
GOAL = 50e6

# The first summary loads the modules, and brings the file into the cache.
TIMED = """
import sys, time, kprof
trace = kprof.load(sys.argv[1])
trace.summary()
start = time.perf_counter()
rows = trace.summary().to_dict()["rows"]
print(2 * sum(row["calls"] for row in rows) / (time.perf_counter() - start))
"""


def on_two_threads():
    threads = [threading.Thread(target=emit, args=[kprof.kernel, SPANS // 4]) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


TRACES = {
    "ten names": lambda: emit(kprof.kernel, SPANS),
    "two threads": on_two_threads,
    "declared bytes": lambda: emit(kprof.kernel(bytes=8), SPANS // 2),
}


def rate(path, engine):
    command = [sys.executable, "-c", TIMED, path]
    return float(subprocess.check_output(command, env=os.environ | {"KPROF_ENGINE": engine}))


def run():
    for name, program in TRACES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace")
            with kprof.record(path, auto=False):
                program()
            turns = {one: lambda one=one, path=path: rate(path, one) for one in ("c", "python")}
            rates = medians(turns, ROUNDS)
        yield Result(
            f"analysis, {name}",
            f"{rates['c'] / 1e6:.0f} M events/s",
            f"its NumPy twin: {rates['python'] / 1e6:.1f} M",
            f"{rates['c'] / rates['python']:.1f}x",
            "50 M",
            rates["c"] >= GOAL,
        )
