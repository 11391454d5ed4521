"""What `--sample` costs, beside pyinstrument alone."""

import json

from pyinstrument import Profiler

import kprof
from benchmarks.harness import Result, medians, seconds_of


def _many_small_calls():
    for number in range(30_000):
        json.loads(json.dumps({"number": number}))


def _under_kprof():
    with kprof.record(auto=False, sample=True):
        return seconds_of(_many_small_calls)


def _under_pyinstrument():
    with Profiler(async_mode="disabled"):
        return seconds_of(_many_small_calls)


def run():
    contenders = {
        "plain": lambda: seconds_of(_many_small_calls),
        "kprof": _under_kprof,
        "peer": _under_pyinstrument,
    }
    times = medians(contenders, 9)
    yield Result(
        "Python code of many small calls, under `--sample`",
        f"{times['kprof'] / times['plain']:.2f}x as long",
        f"pyinstrument alone: {times['peer'] / times['plain']:.2f}x",
        f"{times['kprof'] / times['peer']:.2f}x",
    )
