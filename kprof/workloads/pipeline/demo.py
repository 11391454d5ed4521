"""A consumer that is faster than its decoder, as the report's `starved by` fences show."""

import tempfile
from pathlib import Path
from typing import Any

import attrs
import numba
import numpy as np
from PIL import Image

import kprof
from kprof.workloads.pipeline import Decoder, FileReader, Graph, Output, Pipeline, Resize


def make_images(root: Path, count: int, side: int) -> None:
    """Write `count` noisy gradients as JPEG files, about `side` pixels wide, in two classes."""
    random = np.random.default_rng(0)
    for index in range(count):
        height, width = random.integers(side * 3 // 4, side * 5 // 4, 2)
        gradient = np.linspace(0, 100 + 60 * (index % 2), width).astype(np.uint8)[:, None]
        pixels = gradient + random.integers(0, 64, (height, width, 3), np.uint8)
        folder = root / ("bright" if index % 2 else "dim")
        folder.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.jpg", quality=90)


def make_graph(root: Path, device: str, batch_size: int, side: int) -> Graph:
    """Return a graph that reads and decodes the images in `root`, and resizes them to `side`."""
    operators = [
        FileReader("read", root, shuffle=True),
        Decoder("decode", "read"),
        Resize("resize", "decode", side, side, antialias=False, device=device),
    ]
    return Graph(operators, [Output("resize", device, "uint8", 3)], batch_size, depth=2, seed=0)


def _pixel(i: int, pixels: Any) -> Any:
    return pixels[i]


def consume(graph: Graph, space: kprof.Space, batches: int) -> float:
    """Take this many batches from the pipeline, and return the mean value of their pixels."""
    total = count = 0
    with Pipeline(graph, space) as pipeline:
        for _ in range(batches):
            images = next(pipeline)["resize"]
            total += int(kprof.parallel_reduce("brightness", images.size, _pixel, images.whole))
            count += images.size
    return total / count


def main(space: kprof.Space) -> None:
    """Run the demo on `space`, with images in a temporary folder."""
    on_gpu = isinstance(space, kprof.Cuda)
    simulated = on_gpu and numba.config.ENABLE_CUDASIM
    files = 4 if simulated else 12
    stored_side = 16 if simulated else 512
    side = 4 if simulated else 64
    batch_size = 2 if simulated else 8
    batches = 4 if simulated else 30
    with tempfile.TemporaryDirectory(prefix="kprof-demo-") as folder:
        graph = make_graph(Path(folder), "gpu" if on_gpu else "cpu", batch_size, side)
        with kprof.region("make images"):
            make_images(Path(folder), files, stored_side)
        with kprof.region("warm up"):  # so that the consumer's waits include no compilation
            consume(attrs.evolve(graph, depth=0), space, 1)
        with kprof.region("consumer"):
            mean = consume(graph, space, batches)
    print(f"{batches} batches of {batch_size} images, {side} x {side}; mean brightness {mean:.1f}")
    print('Under "consumer", the longest "starved by" fence names the stage to speed up.')
