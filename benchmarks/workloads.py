"""What recording adds to the demos' work."""

import statistics
import tempfile
from pathlib import Path

import numpy as np

import kprof
from benchmarks.harness import Result, seconds_of
from kprof.workloads.is_inf import any_inf, is_inf
from kprof.workloads.pipeline import demo as pipeline
from kprof.workloads.shapes import Format, Tensor, concat, convert
from kprof.workloads.shapes.demo import ROUTE

ROUNDS = 41


def workloads(folder, space):
    random = np.random.default_rng(0)
    array = random.random((16, 30, 48, 48), np.float32)
    features = Tensor.upload("features", array, space, Format.NCHW)
    gradient = Tensor.upload("gradient", random.random(1 << 22).astype(np.float16), space)
    pipeline.make_images(folder, 12, 512)
    graph = pipeline.make_graph(folder, "cpu", 8, 64)

    def shapes():
        for _ in range(3):
            y = concat([features, features], 1)
            for storage in ROUTE:
                y = convert(y, storage)

    def overflow():
        for _ in range(100):
            any_inf(is_inf.run(gradient)[1])

    batches = lambda: pipeline.consume(graph, space, 8)  # noqa: E731
    return {"shapes": shapes, "is_inf": overflow, "pipeline": batches}


def run():
    with tempfile.TemporaryDirectory() as folder:
        for name, work in workloads(Path(folder), kprof.Threads()).items():
            work()
            plain, ratios = [], []
            for number in range(ROUNDS):
                before = seconds_of(work) if number % 2 else None
                with kprof.record() as recording:
                    recorded = seconds_of(work)
                plain.append(before or seconds_of(work))
                ratios.append(recorded / plain[-1])
            events, seconds = len(list(recording.trace().events())), statistics.median(plain)
            low, middle, high = (100 * (one - 1) for one in statistics.quantiles(ratios))
            yield Result(
                f"`{name}`, recording {events / seconds:,.0f} events a second",
                f"{seconds * (100 + middle) * 10:.0f} ms",
                f"not recording: {seconds * 1e3:.0f} ms",
                f"{middle:+.1f}%; quartiles {low:+.1f}% and {high:+.1f}%",
            )
