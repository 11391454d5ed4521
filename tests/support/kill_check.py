"""Kills recording programs at random moments, and prints what each one's trace lacks.

python kill_check.py KILLS [--overcount]

Each emitter counts its events in shared memory once the call has returned, so a trace must hold
that many, and at most the one more that was under way. It works in the current folder.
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

EMITTERS, COMPILED, STARTED = 4, 3, 4
counts = np.frombuffer(mmap.mmap(-1, 4096), np.int64)


def emit(number, step):
    cells, name = memoryview(counts), str(number)
    for i in range(1 << 40):
        kprof.push_region(name)
        cells[number] += 1
        kprof.mark(f"{name} {i % 100}" if i % 16 == 0 else name)  # new names are written too
        cells[number] += step
        kprof.pop_region()
        cells[number] += 1


@numba.njit(nogil=True)
def emit_compiled(cells, times):
    for _ in range(times):
        with kprof.region("3"):
            cells[COMPILED] += 1
        cells[COMPILED] += 1


def program(threads, step):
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


def wait_for(moment, chance):
    wait_until(lambda: counts[STARTED if moment == "start-up" else 0])
    time.sleep(10 ** chance.uniform(-4.5, -2 if moment == "start-up" else -1.3))
    if moment == "growth":
        (path,) = glob.glob("t/*.kpt")
        size = os.path.getsize(path)
        wait_until(lambda: os.path.getsize(path) > size)


def events_in_trace():
    found = [0] * EMITTERS
    try:
        summary = kprof.load("t").summary().to_dict()
    except kprof.TraceError:  # killed before it had a file
        return found
    for row in summary["rows"]:
        found[int(row["name"])] += 2 * row["calls"] + row["unfinished"]
    for mark in summary["marks"]:
        found[int(mark["name"][0])] += mark["count"]
    assert not (summary["complete"] and any(found))
    return found


def can_be_replaced():
    if (pid := os.fork()) == 0:  # this process must not record: each child is to start afresh
        status = 1
        try:
            with kprof.record("t", auto=False, force=True):
                status = 0
        finally:
            os._exit(status)
    return os.waitpid(pid, 0)[1] == 0


def main(kills, step):
    emit_compiled(counts, 1)
    chance, faults, totals = random.Random(9), [], collections.Counter()
    for kill in range(kills):
        moment, threads = ("start-up", "running", "growth")[kill % 3], chance.randint(1, EMITTERS)
        counts[:] = 0
        if (pid := os.fork()) == 0:
            try:
                program(threads, step)
            finally:
                os._exit(1)
        try:
            wait_for(moment, chance)
        finally:
            os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        emitted, found = counts[:EMITTERS].tolist(), events_in_trace()
        if not all(0 <= have - want <= 1 for have, want in zip(found, emitted, strict=True)):
            faults.append(f"kill {kill}, {moment}: emitted {emitted}, found {found}")
        if not any(emitted) and not can_be_replaced():
            faults.append(f"kill {kill} left {os.listdir('t')}, which force=True cannot replace")
        totals.update(events=sum(emitted), before_any_event=not any(emitted))
        shutil.rmtree("t", ignore_errors=True)
    print(json.dumps({"engine": engine.NAME, "faults": faults, **totals}))


if __name__ == "__main__":
    main(int(sys.argv[1]), 2 if "--overcount" in sys.argv else 1)
