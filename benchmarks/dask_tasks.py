"""What recording adds to each Dask task, beside what Dask itself spends on one."""

import contextlib
import operator
import threading
import time

from dask.task_spec import Task
from distributed import Client, worker

import kprof
from benchmarks.harness import Result, fraction, medians, seconds_of

CALLS, TASKS, ROUNDS = 5000, 1000, 7
LOOPBACK = {
    "host": "127.0.0.1",
    "scheduler_port": 0,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


def recording_if(wanted, **options):
    return kprof.record(**options) if wanted else contextlib.nullcontext()


def call_ns(recorded):
    """Time the function that a worker's thread runs for each task."""
    task, lock = Task("neg-1", operator.neg, 1), threading.Lock()
    with recording_if(recorded):
        start = time.thread_time_ns()
        for _ in range(CALLS):
            worker._run_task(task, {}, {"worker": None}, task.key, {}, lock, 0)
        return (time.thread_time_ns() - start) / CALLS


def task_us(client, recorded):
    def compute():
        client.gather(client.map(operator.neg, range(TASKS), pure=False))

    with recording_if(recorded, client=client) as recording:
        seconds = seconds_of(compute)
    if recorded:
        assert [row["calls"] for row in recording.summary().to_dict()["rows"]] == [TASKS]
    return seconds / TASKS * 1e6


def start_and_stop():
    with kprof.record(client=Client.current()):
        pass


def run():
    ns = medians({"on": lambda: call_ns(True), "off": lambda: call_ns(False)}, ROUNDS)
    # These workers start before the recordings, so they upload their files as remote ones do.
    with Client(n_workers=2, threads_per_worker=1, **LOOPBACK) as client:
        task_us(client, True)
        rounds = {"on": lambda: task_us(client, True), "off": lambda: task_us(client, False)}
        us = medians(rounds, ROUNDS)
        ends = medians({"both": lambda: seconds_of(start_and_stop)}, ROUNDS)["both"]
    added_us = (ns["on"] - ns["off"]) / 1e3
    yield fraction("A Dask task's region", added_us, "an empty task", us["off"], 100, "µs")
    yield Result(
        "An empty Dask task, recorded and sent home",
        f"{us['on']:,.0f} µs",
        f"not recorded: {us['off']:,.0f} µs",
        f"{us['on'] / us['off']:.0%}",
    )
    yield Result("Starting and stopping on two workers", f"{ends * 1e3:,.0f} ms", "", "")
