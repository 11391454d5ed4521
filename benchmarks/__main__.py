"""Prints a Markdown table. `python -m benchmarks spans` runs one group."""

import argparse
import importlib
import os
import platform
from importlib.metadata import distributions

from kprof.core.backend import engine

GROUPS = [
    "spans",
    "compiled",
    "folding",
    "kokkos",
    "nvtx_ranges",
    "startup",
    "analysis",
    "report",
    "scale_out",
    "dask_tasks",
    "export",
    "page",
    "distortion",
    "memory",
    "patterns",
    "pattern_options",
    "is_inf",
    "workloads",
    "gpu",
    "live",
    "listeners",
    "connector",
    "lines",
    "advice",
    "regressions",
    "release",
]
VERDICTS = {True: "yes", False: "no", None: ""}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
groups = parser.parse_args().groups or GROUPS
if unknown := set(groups) - set(GROUPS):
    parser.error(f"no group is named {unknown.pop()}; choose from {', '.join(GROUPS)}")

peers = ("numba", "numba-cuda", "viztracer", "nvtx")  # not every group needs them all
libraries = ", ".join(f"{d.name} {d.version}" for name in peers for d in distributions(name=name))
print(f"Python {platform.python_version()}, {libraries}")
print(f"{os.cpu_count()} {platform.machine()} cores, {engine.NAME} engine, {engine.clock_name()}\n")
print("| Measure | kprof | Peer | Ratio | Goal | Met |\n|---|---|---|---|---|---|")
for group in groups:
    for *cells, met in importlib.import_module(f"benchmarks.{group}").run():
        print(f"| {' | '.join(cells)} | {VERDICTS[met]} |", flush=True)
