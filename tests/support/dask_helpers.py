"""Helpers for tests with Dask, including a real cluster of separate processes on loopback."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

# Dask serves /health even without a dashboard, so it still needs a free port on loopback.
NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
LOCAL = {"host": "127.0.0.1", "scheduler_port": 0, "scheduler_kwargs": NO_DASHBOARD}

# For LD_PRELOAD: adds SKEW or SKEW_DAY seconds to the clocks, but only when libkprof reads them,
# since Python's timed waits need the true time. A small cache avoids a `dladdr` for each call.
_SKEW_C = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t id, struct timespec *now) {
    static __thread void *callers[64];
    static __thread int is_kprof[64];
    void *caller = __builtin_return_address(0);
    size_t slot = (size_t)caller % 61;
    if (callers[slot] != caller) {
        Dl_info library;
        is_kprof[slot] = dladdr(caller, &library) && strstr(library.dli_fname, "libkprof");
        callers[slot] = caller;
    }
    int status = syscall(SYS_clock_gettime, id, now);
    if (is_kprof[slot]) now->tv_sec += atol(getenv(id == CLOCK_REALTIME ? "SKEW_DAY" : "SKEW"));
    return status;
}
"""

_WORKER = """
import asyncio, os, sys, time
if os.environ.get("NO_KPROF"):
    class Missing:
        def find_spec(self, name, path=None, target=None):
            if name == "kprof":
                raise ModuleNotFoundError("No module named 'kprof'", name="kprof")
    sys.meta_path.insert(0, Missing())
else:
    def skewed(clock, name):
        return lambda: clock() + int(os.environ[name]) * 10**9
    time.monotonic_ns = skewed(time.monotonic_ns, "SKEW")  # for the Python engine
    time.time_ns = skewed(time.time_ns, "SKEW_DAY")
from distributed import Worker

async def main():
    options = dict(nthreads=2, host="127.0.0.1", dashboard=False, memory_limit=0)
    options |= dict(dashboard_address="127.0.0.1:0", name=sys.argv[2])
    async with Worker(sys.argv[1], **options) as worker:
        await worker.finished()
asyncio.run(main())
"""

_SCHEDULER = """
import asyncio, sys
sys.modules["kprof"] = None  # the scheduler must work without kprof
from distributed import Scheduler

async def main():
    options = dict(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0")
    async with Scheduler(scheduler_file=sys.argv[1], **options) as scheduler:
        await scheduler.finished()
asyncio.run(main())
"""


def until(condition, seconds=120):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.05)
    return value


def calls(summary):
    return {row["name"]: row["calls"] for row in summary["rows"]}


def paths(nodes, parents=()):
    """Return the calls of each node of a call tree, by its path of names from the root."""
    calls_by_path = {}
    for node in nodes:
        calls_by_path[*parents, node["name"]] = node["calls"]
        calls_by_path |= paths(node["children"], (*parents, node["name"]))
    return calls_by_path


def losses(summary):
    """Return the messages of the findings that report lost data."""
    return [finding["message"] for finding in summary["findings"] if finding["severity"] == "error"]


class Cluster:
    """A scheduler and workers. Each worker has its own temporary folder, and its own clock skew."""

    def __init__(self, folder):
        self.folder, self.processes = Path(folder), {}
        self._skew = self.folder / "skew.so"
        compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-xc", "-", "-o", self._skew]
        subprocess.run([*compiler, "-ldl"], input=_SKEW_C, text=True, check=True)
        file = self.folder / "scheduler.json"
        self._start("scheduler", _SCHEDULER, [file], {})
        until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add(self, name, python=sys.executable, **variables):
        """Start a worker with extra environment variables, and return its process."""
        number = len(self.processes)
        skews = {"SKEW": str(5000 * number), "SKEW_DAY": str(-86400 * number)}
        variables = {"LD_PRELOAD": str(self._skew), **skews, **variables}
        return self._start(name, _WORKER, [self.address, name], variables, python)

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()

    def _start(self, name, source, arguments, variables, python=sys.executable):
        directory = self.folder / name
        directory.mkdir()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("_KPROF")}
        with open(directory / "log", "w") as log:
            self.processes[name] = subprocess.Popen(
                [python, "-c", source, *map(str, arguments)],
                env=inherited | {"TMPDIR": str(directory)} | variables,
                cwd=directory,
                stdout=log,
                stderr=log,
            )
        return self.processes[name]
