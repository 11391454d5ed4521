"""Kills recording programs at random moments, and prints what each one's trace lacks.

python kill_check.py KILLS [--folding] [--overcount]

Each thread counts its events in shared memory, after each call returns. So the trace must hold that
many, plus at most one that was in progress. With `--folding`, the programs take turns to record
under a small size limit and with totals only. Now and then the totals outgrow that limit, and the
trace must then count exactly the events that it lacks. `--overcount` inflates the counts, to show
that the check can fail. It works in the current folder.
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
SIZE_LIMIT = 96 << 10
FOLDING_OPTIONS = [{"max_size": SIZE_LIMIT}, {"totals_only": True}]
counts = np.frombuffer(mmap.mmap(-1, 4096), np.int64)


def emit(number, step, names):
    """Emit events for ever, as thread `number`. Each mark adds `step` to the thread's count.

    The marks have about `names` different names.
    """
    shared_counts, name = memoryview(counts), str(number)
    for i in range(1 << 40):
        kprof.push_region(name)
        shared_counts[number] += 1
        # so that new labels are written too
        kprof.mark(f"{name} {i % names}" if i % 16 == 0 else name)
        shared_counts[number] += step
        kprof.pop_region()
        shared_counts[number] += 1


@numba.njit(nogil=True)
def emit_compiled(shared_counts, times):
    for _ in range(times):
        with kprof.region("3"):
            shared_counts[COMPILED] += 1
        shared_counts[COMPILED] += 1


def program(threads, step, options):
    """The program that is killed: it records while `threads` threads emit."""
    names = 8 if options else 100  # the totals must fit under the size limit
    counts[STARTED] = 1
    with kprof.record("t", auto=False, **options):
        for number in range(1, min(threads, COMPILED)):
            threading.Thread(target=emit, args=(number, step, names)).start()
        if threads > COMPILED and engine.NAME == "c":
            threading.Thread(target=emit_compiled, args=(counts, 1 << 21)).start()
        emit(0, step, names)


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end, "the program is stuck"
        time.sleep(1e-5)


def wait_for(moment, rng):
    """Wait for a random time during start-up, while running or while folding, or for growth."""
    wait_until(lambda: counts[STARTED if moment == "start-up" else 0])
    if moment == "folding":
        # An event takes 16 bytes, and folding starts when the file is half full.
        events = rng.uniform(0.3, 0.9) * SIZE_LIMIT / 16
        wait_until(lambda: counts[:EMITTERS].sum() > events)
    time.sleep(10 ** rng.uniform(-4.5, -1.3 if moment in ("running", "growth") else -2))
    if moment == "growth":
        (path,) = glob.glob("t/*.kpt")
        size = os.path.getsize(path)
        wait_until(lambda: os.path.getsize(path) > size)


def events_in_trace():
    """Return the trace's events from each thread, its dropped events, and its folded spans."""
    recorded = [0] * EMITTERS
    try:
        summary = kprof.load("t").summary().to_dict()
    except kprof.TraceError:  # killed before it had a file
        return recorded, 0, 0
    for row in summary["rows"]:
        recorded[int(row["name"])] += 2 * row["calls"] + row["unfinished"]
    for mark in summary["marks"]:
        recorded[int(mark["name"][0])] += mark["count"]
    assert not (summary["complete"] and any(recorded))
    return recorded, summary["dropped_events"], summary["folded_spans"]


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


def main(kills, step, folding):
    emit_compiled(counts, 1)
    rng = random.Random(9)
    faults = []
    totals = collections.Counter()
    for kill in range(kills):
        moment, options = ("start-up", "running", "growth")[kill % 3], {}
        if folding:
            moment, options = "folding" if kill % 5 else "start-up", FOLDING_OPTIONS[kill % 2]
        threads = rng.randint(1, EMITTERS)
        counts[:] = 0
        if (pid := os.fork()) == 0:
            try:
                program(threads, step, options)
            finally:
                os._exit(1)
        try:
            wait_for(moment, rng)
        finally:
            os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        emitted = counts[:EMITTERS].tolist()
        recorded, dropped, folded_spans = events_in_trace()
        surplus = [have - want for have, want in zip(recorded, emitted, strict=True)]
        if dropped and "max_size" in options:
            is_exact = max(surplus) <= 1 and 0 <= sum(surplus) + dropped <= threads
        else:
            is_exact = all(0 <= each <= 1 for each in surplus)
        if not is_exact:
            faults.append(f"kill {kill}, {moment}, {options}: emitted {emitted}, found {recorded}")
        if not any(emitted) and not can_be_replaced():
            faults.append(f"kill {kill} left {os.listdir('t')}, which force=True cannot replace")
        totals.update(events=sum(emitted), before_any_event=not any(emitted))
        totals.update(after_folding=folded_spans > 0 and not dropped and moment == "folding")
        shutil.rmtree("t", ignore_errors=True)
    print(json.dumps({"engine": engine.NAME, "faults": faults, **totals}))


if __name__ == "__main__":
    main(int(sys.argv[1]), 2 if "--overcount" in sys.argv else 1, "--folding" in sys.argv)
