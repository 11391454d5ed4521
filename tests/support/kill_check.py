"""Kills recording programs at random moments, and prints what each one's trace lacks.

python kill_check.py KILLS [--overcount]

Each thread counts its events in shared memory, after each call returns. So the trace must hold that
many, plus at most one that was in progress. `--overcount` inflates the counts, to show that the
check can fail. It works in the current folder.
"""

import collections
import glob
import json
import mmap
import os
import random
import shutil
import signal
import sys
import threading
import time

import numba
import numpy as np

import kprof
from kprof.core.backend import engine

EMITTERS = 4  # threads; `counts` has an entry for each
COMPILED = 3  # the index of the thread that runs compiled code
STARTED = 4  # the index in `counts` of a flag that the program sets when it starts
counts = np.frombuffer(mmap.mmap(-1, 4096), np.int64)


def emit(number, step):
    """Emit events for ever, as thread `number`. Each mark adds `step` to the thread's count."""
    shared_counts, name = memoryview(counts), str(number)
    for i in range(1 << 40):
        kprof.push_region(name)
        shared_counts[number] += 1
        # so that new labels are written too
        kprof.mark(f"{name} {i % 100}" if i % 16 == 0 else name)
        shared_counts[number] += step
        kprof.pop_region()
        shared_counts[number] += 1


@numba.njit(nogil=True)
def emit_compiled(shared_counts, times):
    for _ in range(times):
        with kprof.region("3"):
            shared_counts[COMPILED] += 1
        shared_counts[COMPILED] += 1


def program(threads, step):
    """The program that is killed: it records while `threads` threads emit."""
    counts[STARTED] = 1
    with kprof.record("t", auto=False):
        for number in range(1, min(threads, COMPILED)):
            threading.Thread(target=emit, args=(number, step)).start()
        if threads > COMPILED and engine.NAME == "c":
            threading.Thread(target=emit_compiled, args=(counts, 1 << 21)).start()
        emit(0, step)


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end, "the program is stuck"
        time.sleep(1e-5)


def wait_for(moment, rng):
    """Wait for a random time during start-up or while running, or until the file grows."""
    wait_until(lambda: counts[STARTED if moment == "start-up" else 0])
    time.sleep(10 ** rng.uniform(-4.5, -2 if moment == "start-up" else -1.3))
    if moment == "growth":
        (path,) = glob.glob("t/*.kpt")
        size = os.path.getsize(path)
        wait_until(lambda: os.path.getsize(path) > size)


def events_in_trace():
    """Return how many events the trace has from each thread."""
    recorded = [0] * EMITTERS
    try:
        summary = kprof.load("t").summary().to_dict()
    except kprof.TraceError:  # killed before it had a file
        return recorded
    for row in summary["rows"]:
        recorded[int(row["name"])] += 2 * row["calls"] + row["unfinished"]
    for mark in summary["marks"]:
        recorded[int(mark["name"][0])] += mark["count"]
    assert not (summary["complete"] and any(recorded))
    return recorded


def can_be_replaced():
    """Whether a new recording with `force=True` can replace what the killed program left."""
    # Record in a child. This process must never record, so that each child starts afresh.
    if (pid := os.fork()) == 0:
        status = 1
        try:
            with kprof.record("t", auto=False, force=True):
                status = 0
        finally:
            os._exit(status)
    return os.waitpid(pid, 0)[1] == 0


def main(kills, step):
    emit_compiled(counts, 1)
    rng = random.Random(9)
    faults = []
    totals = collections.Counter()
    for kill in range(kills):
        moment = ("start-up", "running", "growth")[kill % 3]
        threads = rng.randint(1, EMITTERS)
        counts[:] = 0
        if (pid := os.fork()) == 0:
            try:
                program(threads, step)
            finally:
                os._exit(1)
        try:
            wait_for(moment, rng)
        finally:
            os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        emitted = counts[:EMITTERS].tolist()
        recorded = events_in_trace()
        if not all(0 <= have - want <= 1 for have, want in zip(recorded, emitted, strict=True)):
            faults.append(f"kill {kill}, {moment}: emitted {emitted}, found {recorded}")
        if not any(emitted) and not can_be_replaced():
            faults.append(f"kill {kill} left {os.listdir('t')}, which force=True cannot replace")
        totals.update(events=sum(emitted), before_any_event=not any(emitted))
        shutil.rmtree("t", ignore_errors=True)
    print(json.dumps({"engine": engine.NAME, "faults": faults, **totals}))


if __name__ == "__main__":
    main(int(sys.argv[1]), 2 if "--overcount" in sys.argv else 1)
