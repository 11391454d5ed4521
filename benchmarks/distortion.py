"""What an annotation in the wrong place costs compiled code, even with nothing listening."""

import numba
import numpy as np

import kprof
from benchmarks.harness import Result, medians, seconds_of

ROUNDS = 21


@numba.njit(parallel=True)
def statements(a):
    b = a + 1
    return (b * b).sum()


@numba.njit(parallel=True)
def statements_in_one_block(a):
    with kprof.region("both"):
        b = a + 1
        return (b * b).sum()


@numba.njit(parallel=True)
def statements_apart(a):
    with kprof.region("first"):
        b = a + 1
    return (b * b).sum()


@numba.njit
def loop(a):
    for i in range(len(a)):
        a[i] = a[i] * 0.5 + 1


@numba.njit
def region_round_loop(a):
    with kprof.region("loop"):
        for i in range(len(a)):
            a[i] = a[i] * 0.5 + 1


@numba.njit
def region_in_loop(a):
    for i in range(len(a)):
        with kprof.region("element"):
            a[i] = a[i] * 0.5 + 1


def compare(plain, variants, size, calls):
    data = np.ones(size)

    def timer(function):
        function(data)
        return lambda: seconds_of(lambda: [function(data) for _ in range(calls)]) / calls * 1e6

    us = medians({f: timer(f) for f in (plain, *variants.values())}, ROUNDS)
    for measure, function in variants.items():
        ratio = f"{us[function] / us[plain]:.1f}x"
        yield Result(measure, f"{us[function]:,.1f} us", f"no region: {us[plain]:,.1f} us", ratio)


def run():
    fusion = {
        "one region round two array statements": statements_in_one_block,
        "a region round only the first": statements_apart,
    }
    yield from compare(statements, fusion, 4_000_000, 5)
    vectors = {
        "a region round a vectorised loop": region_round_loop,
        "a region inside it": region_in_loop,
    }
    yield from compare(loop, vectors, 20_000, 200)
