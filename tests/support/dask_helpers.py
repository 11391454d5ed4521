"""Real Dask clusters on loopback, whose workers are programs of their own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

NO_PAGE = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # Dask always serves /health
LOCAL = {"host": "127.0.0.1", "scheduler_port": 0, "scheduler_kwargs": NO_PAGE}

# Moves the clocks that libkprof reads. Python's own timed waits need the true ones.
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
    static __thread int ours[64];
    void *caller = __builtin_return_address(0);
    size_t at = (size_t)caller % 61;
    if (callers[at] != caller) {
        Dl_info place;
        ours[at] = dladdr(caller, &place) && strstr(place.dli_fname, "libkprof");
        callers[at] = caller;
    }
    int status = syscall(SYS_clock_gettime, id, now);
    if (ours[at]) now->tv_sec += atol(getenv(id == CLOCK_REALTIME ? "SKEW_DAY" : "SKEW"));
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
sys.modules["kprof"] = None  # it needs none
from distributed import Scheduler

async def main():
    options = dict(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0")
    async with Scheduler(scheduler_file=sys.argv[1], **options) as scheduler:
        await scheduler.finished()
asyncio.run(main())
"""


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return value


def calls(summary):
    return {row["name"]: row["calls"] for row in summary["rows"]}


def paths(nodes, above=()):
    found = {}
    for node in nodes:
        found[*above, node["name"]] = node["calls"]
        found |= paths(node["children"], (*above, node["name"]))
    return found


def losses(summary):
    return [found["message"] for found in summary["findings"] if found["severity"] == "error"]


class Cluster:
    """Each worker has a private temporary folder, and clocks that are wrong in their own way."""

    def __init__(self, folder):
        self.folder, self.processes = Path(folder), {}
        self._skew = self.folder / "skew.so"
        compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-xc", "-", "-o", self._skew]
        subprocess.run([*compiler, "-ldl"], input=_SKEW_C, text=True, check=True)
        file = self.folder / "scheduler.json"
        self._start("scheduler", _SCHEDULER, [file], {})
        until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add(self, name, **variables):
        number = len(self.processes)
        skews = {"SKEW": str(5000 * number), "SKEW_DAY": str(-86400 * number)}
        variables = {"LD_PRELOAD": str(self._skew), **skews, **variables}
        return self._start(name, _WORKER, [self.address, name], variables)

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()

    def _start(self, name, source, arguments, variables):
        (home := self.folder / name).mkdir()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("_KPROF")}
        with open(home / "log", "w") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-c", source, *map(str, arguments)],
                env=inherited | {"TMPDIR": str(home)} | variables,
                cwd=home,
                stdout=log,
                stderr=log,
            )
        return self.processes[name]
