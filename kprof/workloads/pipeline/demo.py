"""A consumer that is quicker than its decoder. The report's `starved by` fences show that."""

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
    """Write grainy gradients as JPEG files, each about `side` pixels wide, in two classes."""
    random = np.random.default_rng(0)
    for index in range(count):
        height, width = random.integers(side * 3 // 4, side * 5 // 4, 2)
        gradient = np.linspace(0, 100 + 60 * (index % 2), width).astype(np.uint8)[:, None]
        pixels = gradient + random.integers(0, 64, (height, width, 3), np.uint8)
        folder = root / ("dim", "bright")[index % 2]
        folder.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.jpg", quality=90)


def make_graph(root: Path, device: str, batch_size: int, side: int) -> Graph:
    operators = [
        FileReader("read", root, shuffle=True),
        Decoder("decode", "read"),
        Resize("resize", "decode", side, side, antialias=False, device=device),
    ]
    return Graph(operators, [Output("resize", device, "uint8", 3)], batch_size, depth=2, seed=0)


def _element(i: int, pixels: Any) -> Any:
    return pixels[i]


def consume(graph: Graph, space: kprof.Space, batches: int) -> float:
    """Return the mean of every pixel in this many batches."""
    total = count = 0
    with Pipeline(graph, space) as pipeline:
        for _ in range(batches):
            images = next(pipeline)["resize"]
            total += int(kprof.parallel_reduce("brightness", images.size, _element, images.whole))
            count += images.size
    return total / count


def main(space: kprof.Space) -> None:
    on_gpu = isinstance(space, kprof.Cuda)
    is_tiny = on_gpu and numba.config.ENABLE_CUDASIM
    files, stored, side, batch_size, batches = (4, 16, 4, 2, 4) if is_tiny else (12, 512, 64, 8, 30)
    with tempfile.TemporaryDirectory(prefix="kprof-demo-") as folder:
        graph = make_graph(Path(folder), "gpu" if on_gpu else "cpu", batch_size, side)
        with kprof.region("make images"):
            make_images(Path(folder), files, stored)
        with kprof.region("warm up"):  # or the first wait would be for the compiler
            consume(attrs.evolve(graph, depth=0), space, 1)
        with kprof.region("consumer"):
            mean = consume(graph, space, batches)
    print(f"{batches} batches of {batch_size} images, {side} x {side}; mean brightness {mean:.1f}")
    print('Under "consumer", the longest "starved by" fence names the stage to speed up.')
