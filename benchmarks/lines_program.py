"""The code that benchmarks/lines.py samples. It does not import kprof, so any profiler can run it.

As a script, it prints a line when it is ready, and waits for one. It then compiles four kernels,
and prints the time that this took and a hash of the machine code, as JSON.

The comments that end some lines are how the benchmark finds those lines.
"""

import gc
import hashlib
import io
import json
import math
import os
import time

import numpy as np
from numba import njit, prange
from threadpoolctl import ThreadpoolController

MATRIX = np.random.default_rng(0).random((500, 500))
THREAD_POOLS = ThreadpoolController()


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def three_loops(first, second, third):
    x = 1.0
    for _ in range(first):  # loop 1
        x = x * 0.999 + 0.5  # loop 1
    for _ in range(second):  # loop 2
        x = x * 0.999 + 0.5  # loop 2
    for _ in range(third):  # loop 3
        x = x * 0.999 + 0.5  # loop 3
    return x


compiled_loops = njit(cache=True)(three_loops)


@njit(cache=True, parallel=True)
def parallel_loops(first, second, third):
    results = np.ones(16)
    for i in prange(results.size):
        x = results[i]
        for _ in range(first):  # loop 1
            x = x * 0.999 + 0.5  # loop 1
        for _ in range(second):  # loop 2
            x = x * 0.999 + 0.5  # loop 2
        for _ in range(third):  # loop 3
            x = x * 0.999 + 0.5  # loop 3
        results[i] = x
    return results


@njit(cache=True)
def calls_libm(count):
    total = 0.0
    for i in range(count):
        x = np.sin(i * 0.1)  # library call
        y = math.exp(x)  # library call
        total += y**1.3  # library call
    return total


@njit(cache=True)
def calls_blas(matrix):
    return matrix @ matrix  # library call


def numba_loop():
    compiled_loops(4_000_000, 0, 0)


def matrix_product():
    return MATRIX @ MATRIX


def serial_matrix_product():
    with THREAD_POOLS.limit(limits=1):
        return MATRIX @ MATRIX


WORKLOADS = {
    "call-heavy Python": lambda: fibonacci(23),
    "a numba loop": numba_loop,
    "a matrix product on one core": serial_matrix_product,
    "a matrix product on every core": matrix_product,
}


def seconds_per_call(workload, seconds):
    """Call `workload` for about `seconds`, and return the mean wall time of a call."""
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        workload()
        calls += 1
    return elapsed / calls


def compile_kernels():
    compiled_loops(1, 1, 1), parallel_loops(1, 1, 1), calls_libm(1), calls_blas(MATRIX)


def measure_compilation():
    from elftools.elf.constants import SH_FLAGS
    from elftools.elf.elffile import ELFFile

    njit(lambda: 0)()  # numba's own start-up is not compile time
    # A full collection takes 5% of the time, and the imports decide whether one is nearly due.
    gc.collect()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # this thread, and not the sampler's
    print("ready", flush=True)
    input()
    clocks = {"thread": time.thread_time, "process": time.process_time, "wall": time.perf_counter}
    starts = {name: clock() for name, clock in clocks.items()}
    compile_kernels()
    seconds = {name: clock() - starts[name] for name, clock in clocks.items()}
    code = hashlib.sha256()
    for function in (compiled_loops, parallel_loops, calls_libm, calls_blas):
        (overload,) = function.overloads.values()
        for section in ELFFile(io.BytesIO(overload.library._get_compiled_object())).iter_sections():
            if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR:
                code.update(section.data())
    return {**seconds, "code": code.hexdigest()}


if __name__ == "__main__":
    print(json.dumps(measure_compilation()), flush=True)
