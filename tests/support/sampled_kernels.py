"""Samples numba kernels whose profile is known, and prints what was found as JSON.

Usage: sampled_kernels.py early|late SAMPLES KERNEL...

With `late`, the kernels are compiled before kprof patches numba. Each runs until it has SAMPLES
samples. The kernels are cached, so set NUMBA_CACHE_DIR.
"""

import collections
import json
import math
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from numba import njit, prange

import kprof
from kprof.analysis.symbols.compiled import USER, CompiledObject
from kprof.core.backend import engine
from kprof.integrations.numba import lines
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import open_run


@njit(cache=True)
def second_loop(x, n):
    for _ in range(2 * n):  # loop 2
        x = x * 0.999 + 0.5  # loop 2
    return x


@njit(cache=True)
def serial(x, n):
    for _ in range(n):  # loop 1
        x = x * 0.999 + 0.5  # loop 1
    x = second_loop(x, n)
    for _ in range(4 * n):  # loop 3
        x = x * 0.999 + 0.5  # loop 3
    return x


@njit(cache=True, parallel=True)
def parallel(a, n):
    for i in prange(a.size):
        x = a[i]
        for _ in range(n):  # loop 1
            x = x * 0.999 + 0.5  # loop 1
        x = second_loop(x, n)
        for _ in range(4 * n):  # loop 3
            x = x * 0.999 + 0.5  # loop 3
        a[i] = x


@njit(cache=True)
def libm(n):
    total = 0.0
    for i in range(n):
        x = np.sin(i * 0.1)  # sin
        y = math.exp(x)  # exp
        total += y**1.3  # pow
    return total


@njit(cache=True, parallel=True)
def parallel_libm(a):
    for i in prange(a.size):
        a[i] = np.sin(a[i] + i)  # sin


@njit(cache=True)
def blas(a):
    return a @ a  # product


@njit(cache=True)
def temporaries(a, n):
    for _ in range(n):
        a = a * 0.5 + 1  # temporary
    return a


# Calls differ in length, so that they cannot run in step with the sampler.
CALLS = {
    "serial": lambda: serial(1.0, random.randrange(10_000, 40_000)),
    "parallel": lambda: parallel(np.ones(64), random.randrange(5_000, 20_000)),
    "libm": lambda: libm(100_000),
    "parallel_libm": lambda: parallel_libm(np.ones(500_000)),
    "blas": lambda: blas(np.ones((500, 500))),
    "temporaries": lambda: temporaries(np.ones(3), 100_000),
}


def saved_objects(path):
    """Return the compiled objects in a trace file, by the id of their MODULE label."""
    data = Path(path).read_bytes()
    objects = collections.defaultdict(bytes)
    for index, (head, _) in enumerate(fmt.SLOT.iter_unpack(data[: len(data) // 16 * 16])):
        if (head & 0xFF, head >> fmt.FLAGS_SHIFT & 0xFF) == (fmt.ATTACHMENT, fmt.ATTACHMENT_OBJECT):
            ends = range(index + 2, index + 1 + (head >> fmt.LENGTH_SHIFT & 0xFFFF))
            text = b"".join(data[end * 16 - fmt.TEXT_PER_SLOT : end * 16] for end in ends)
            name_size, size = fmt.TEXT_SIZES.unpack_from(text)
            objects[head >> fmt.REF_SHIFT] += text[fmt.TEXT_SIZES.size + name_size :][:size]
    return {label: CompiledObject(contents) for label, contents in objects.items()}


def describe_samples(trace):
    """Return, for each CPU sample, its innermost library, function, line's comment and callee."""
    (process,) = open_run(trace).processes
    reader, objects = Reader(process), saved_objects(process.path)
    stacks = []
    for batch in reader.batches():
        samples = batch[(batch.kind == fmt.STACK_SAMPLE) & (batch.flags & fmt.SAMPLE_WAITING == 0)]
        stacks += samples.field(fmt.FIELD_NATIVE_STACK).tolist()
    return [describe_stack(reader.labels, objects, stack) for stack in stacks]


def describe_stack(labels, objects, stack):
    source = Path(__file__).read_text().splitlines()
    library = None
    while stack > 0 and labels[stack].last_label:
        frame, stack = labels[labels[stack].last_label], labels[stack].parent
        if library is None:
            library = os.path.basename(labels[frame.parent].file) if frame.parent else "?"
        if compiled := objects.get(frame.parent):
            for found in compiled.frames_at(frame.offset):
                if found.role == USER:
                    comment = source[found.line - 1].partition("# ")[2] if found.line else ""
                    return library, found.function, comment, compiled.callee_at(frame.offset)
    return library, None, "", None


def sample(call, count):
    """Call a kernel until it has `count` samples, and return their descriptions."""
    samples = []
    while len(samples) < count:
        with tempfile.TemporaryDirectory() as folder:
            with kprof.record(f"{folder}/trace"):
                assert engine.start_sampler(0, 250) is None
                end = time.process_time() + 1
                while time.process_time() < end:
                    call()
            samples += describe_samples(f"{folder}/trace")
    return samples


def main(when, count, *names):
    if when == "early":
        lines.install(Patches(), recompile=False)
    for name in names:
        CALLS[name]()
    if when == "late":
        lines.install(Patches(), recompile=False)
    print(json.dumps({name: sample(CALLS[name], int(count)) for name in names}))


if __name__ == "__main__":
    main(*sys.argv[1:])
