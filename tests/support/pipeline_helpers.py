"""Graphs, inputs and expected results for the pipeline's tests."""

import math

import numpy as np
import pytest
from PIL import Image

import kprof
from kprof.events import BeginDeepCopyEvent
from kprof.workloads.pipeline import (
    Decoder,
    ExternalInput,
    FileReader,
    Graph,
    Output,
    Resize,
    dumps,
    loads,
)
from support.spaces_helpers import SIMULATED, assert_same, view_of

BATCH, DEPTH, FILES = 12, 2, 7
SIDE = 2 if SIMULATED else 20
HEIGHTS = [37, 12, 42, 8, 64, 32, 20, 64, 10, 60, 10, 48]
WIDTHS = [23, 22, 42, 8, 32, 64, 20, 64, 10, 50, 15, 48]
SHAPES = [(height, width, 3) for height, width in zip(HEIGHTS, WIDTHS, strict=True)]
TIMEOUT_SECONDS = 120  # only a failing test waits this long


@pytest.fixture(params=["simulator"] if SIMULATED else [pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    """A Cuda space, simulated or real, for tests that need both host and device memory."""
    if request.param == "gpu":
        request.getfixturevalue("real_gpu")
    return kprof.Cuda()


@pytest.fixture
def photos(tmp_path):
    """Write JPEG files and `list.txt`, which names them. Return the pixels that they decode to."""
    lines, pixels = [], []
    for index, sample in enumerate(samples(0)[:FILES]):
        Image.fromarray(sample).save(path := tmp_path / f"photo {index}.jpg")
        lines.append(f"{path.name} {10 * index}\n")
        with Image.open(path) as image:
            pixels.append(np.asarray(image))
    (tmp_path / "list.txt").write_text("".join(lines))
    return pixels


def device_of(space):
    return "gpu" if isinstance(space, kprof.Cuda) else "cpu"


def reader(**options):
    return FileReader("files", ".", "list.txt", **options)


def resize_graph(space, *sources, **options):
    """Return a graph that resizes the output "images" of `sources`, after saving and loading it."""
    device = device_of(space)
    operators = [*sources, Resize("resize", "images", SIDE, SIDE, device=device)]
    options = {"max_batch_size": BATCH, "depth": DEPTH, "seed": 0, **options}
    return loads(dumps(Graph(operators, [Output("resize", device)], **options)))


def file_graph(space, **options):
    """Return a graph that reads, decodes and resizes the files of the `photos` fixture."""
    return resize_graph(space, reader(), Decoder("images", "files"), **options)


def input_graph(space, device="cpu", no_copy=False):
    """Return a graph that resizes what is fed to its external input "images"."""
    return resize_graph(space, ExternalInput("images", device=device, no_copy=no_copy))


def samples(number, count=BATCH):
    """Return `count` random images with the first of `SHAPES`, using `number` as the seed."""
    random = np.random.default_rng(number)
    return [random.integers(0, 256, shape, np.uint8) for shape in SHAPES[:count]]


def one_buffer(arrays, space):
    """Copy the arrays, one after another, into a single view on `space`."""
    return view_of(np.concatenate([array.ravel() for array in arrays]), space, label="mine")


def many_buffers(arrays, space):
    """Copy each array into its own view on `space`."""
    return [view_of(array, space, label="mine") for array in arrays]


def nbytes(count=BATCH):
    return sum(map(math.prod, SHAPES[:count]))


def assert_resized(outputs, originals):
    """Check the only output against Pillow's resize of `originals`."""
    (batch,) = outputs.values()
    assert (batch.dtype, batch.layout) == (np.uint8, "HWC")
    assert batch.shapes == [(SIDE, SIDE, 3)] * len(originals)
    for actual, original in zip(batch.arrays(), originals, strict=True):
        np.testing.assert_allclose(
            actual, resize_with_pillow(original, SIDE, SIDE), atol=0.501, rtol=0
        )


def resize_with_pillow(pixels, height, width):
    """Resize each channel as floats, so that the result has no rounding error of its own."""
    planes = [Image.fromarray(plane) for plane in pixels.astype(np.float32).transpose(2, 0, 1)]
    return np.dstack([plane.resize((width, height), Image.Resampling.BILINEAR) for plane in planes])


def assert_samples(batch, expected):
    for actual, sample in zip(batch.arrays(), expected, strict=True):
        assert_same(actual, sample)


def deep_copies(events, dst=None):
    """Return (source label, source space, destination space, bytes) for each deep copy.

    With `dst`, return only the copies whose destination has that label.
    """
    return [
        (event.src.name, event.src.space, event.dst.space, event.src.size)
        for event in list(events)
        if isinstance(event, BeginDeepCopyEvent) and dst in (None, event.dst.name)
    ]


def names(events, kind):
    return [event.name for event in list(events) if isinstance(event, kind)]
