"""Samples awkward code at the highest rate, checks its results, and prints counts as JSON.

Usage: sampler_stress.py SAMPLES LIBRARY

LIBRARY is a build of sampler_library.cpp. The jobs run in short recordings until there are SAMPLES
samples and each job has some. Without perf events the rate is lower, and so is the goal.
"""

import asyncio
import collections
import ctypes
import dis
import json
import shutil
import sys
import threading
import time

import numpy as np
from numba import njit

import kprof
from kprof.runtime import finisher
from kprof.tracefile import layout as fmt
from support.raw_samples import read_samples

RATE = 10_000
SECONDS_FOR_EACH_JOB = 0.05
MAX_ROUNDS_WITHOUT_PROGRESS = 20
library = ctypes.CDLL(sys.argv[2])
# Only raw samples are read here. The helper that finishes a trace would inherit the sanitizer,
# which refuses to load the disassembler: capstone opens its library with RTLD_DEEPBIND.
finisher.is_needed = lambda options: False


def calls():
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert fibonacci(16) == 987


def recursion():
    """Deep enough that the interpreter maps and unmaps chunks of its stack of frames."""

    def descend(depth):
        return descend(depth - 1) + 1 if depth else 0

    assert descend(700) == 700


def generators():
    def count(depth):
        yield from count(depth - 1) if depth else range(100)

    assert sum(number for number in count(10)) == 4950
    assert sorted(range(100), key=lambda number: -number)[0] == 99


def exceptions():
    def fail(depth):
        try:
            return fail(depth - 1) if depth else 1 // depth
        finally:
            cleaned.append(depth)

    cleaned = []
    try:
        fail(30)
    except ZeroDivisionError:
        cleaned.append(31)
    assert cleaned == list(range(32))


def tasks():
    async def step(number):
        with kprof.region("step"):
            await asyncio.sleep(0)
            return sum(range(200)) and number

    async def gather():
        return await asyncio.gather(*map(step, range(20)))

    assert asyncio.run(gather()) == list(range(20))


def generated_code():
    """Each code object is freed before the sampler's thread can look at it."""
    for number in range(10):
        names = {}
        exec(f"def f{number}():\n    return sum(range(2000))\ntotal = f{number}()", names)
        assert names.pop("total") == 1999000
        names.clear()


def threads():
    def run(job):
        with kprof.region("thread"):
            for _ in range(20):
                job()
        finished.append(job)

    finished = []
    jobs = (calls, cpp_exceptions, generators, compiled)
    started = [threading.Thread(target=run, args=(job,)) for job in jobs]
    for thread in started:
        thread.start()
    calls()
    for thread in started:
        thread.join()
    assert len(finished) == len(jobs)


@njit(nogil=True)
def _kernel(count):
    total = 0.0
    for i in range(count):
        values = np.full(4, 0.1 * i)
        total += np.sin(values[0]) ** 2 + np.cos(values[1]) ** 2
    return total


def compiled():
    assert round(_kernel(5000)) == 5000


def cpp_exceptions():
    assert library.throw_and_catch(100) == 100


JOBS = [calls, recursion, generators, exceptions, tasks, generated_code, threads]
JOBS += [compiled, cpp_exceptions]


def record_round(repeats):
    """Run each job in one recording, and return its samples and metadata."""
    with kprof.record("stress", lines=True, rate=RATE, force=True):
        for job in JOBS * repeats:
            end = time.process_time() + SECONDS_FOR_EACH_JOB
            while time.process_time() < end:
                job()
    sampled = read_samples("stress")
    shutil.rmtree("stress")
    return sampled


def main():
    lines = {job.__name__: {line for _, line in dis.findlinestarts(job.__code__)} for job in JOBS}
    counts, jobs = collections.Counter(no_stack=0, cut_short=0), collections.Counter()
    goal, rate, idle_rounds = int(sys.argv[1]), RATE, 0
    while counts["samples"] < goal * rate / RATE or len(jobs) < len(JOBS):
        before = len(jobs), min(counts["samples"], goal * rate / RATE)
        sampled = record_round(1 if goal < 100_000 else 10)
        assert fmt.SAMPLER_PROBLEM not in sampled.metadata, sampled.metadata
        rate = int(sampled.metadata.get(fmt.SAMPLER_RATE, str(RATE)).split()[0])
        for sample in sampled.samples:
            counts["waits" if sample.is_waiting else "samples"] += 1
            if not sample.frames:
                counts["no_stack"] += 1
            elif sample.frames[-1][0] not in ("<module>", "Thread._bootstrap"):
                counts["cut_short"] += not sample.flags & fmt.SAMPLE_TRUNCATED
            for name, line in sample.frames:
                if name in lines:
                    jobs[name] += 1
                    assert line in lines[name], f"{name} has no line {line}: {sample}"
        idle_rounds += before == (len(jobs), min(counts["samples"], goal * rate / RATE))
        assert idle_rounds < MAX_ROUNDS_WITHOUT_PROGRESS, (counts, jobs)
    print(json.dumps({"rate": rate, **counts, "jobs": jobs}))


main()
