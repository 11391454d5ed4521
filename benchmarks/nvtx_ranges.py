"""What an NVTX range from Python costs under `kprof run`, against its cost with no tool."""

import os
import subprocess
import sys
import tempfile

import kprof
from benchmarks.harness import Result, medians
from kprof.core import kokkos

RANGES = 200_000
ROUNDS = int(os.environ.get("KPROF_BENCH_ROUNDS", "7"))
# NVTX attaches its tool once, so each measurement needs a new process.
PROGRAM = f"""
import time, nvtx
start = time.thread_time_ns()
for _ in range({RANGES}):
    with nvtx.annotate("x"):
        pass
print((time.thread_time_ns() - start) / {RANGES})
"""


def cost(*launcher):
    command = [*launcher, sys.executable, "-c", PROGRAM]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def recorded_cost():
    with tempfile.TemporaryDirectory() as folder:
        trace = os.path.join(folder, "trace")
        ns = cost(sys.executable, "-m", "kprof", "run", "-o", trace, "--")
        (row,) = kprof.load(trace).summary().to_dict()["rows"]
    assert row["calls"] == RANGES
    return ns


def run():
    if not kokkos.library():
        return
    ns = medians({"recorded": recorded_cost, "no tool": cost}, ROUNDS)
    yield Result(
        "`with nvtx.annotate`, under `kprof run`",
        f"{ns['recorded']:,.0f} ns",
        f"with no tool: {ns['no tool']:,.0f} ns",
        f"{ns['recorded'] / ns['no tool']:.1f}",
    )
