"""The pipeline's demo, and its GPU side on the real compiler and the stub driver."""

import re

import numpy as np
import pytest
from numba import types

import kprof
from kprof.spaces.reductions import PatternOptions
from kprof.workloads.pipeline import Pipeline, demo, images
from support.pipeline_helpers import deep_copies, file_graph, photos  # noqa: F401
from support.ptx_helpers import array, pattern_ptx
from support.spaces_helpers import unoptimised  # noqa: F401

# ruff: noqa: F811


def test_the_demos_consumer_sees_every_pixel(tmp_path, unoptimised):
    demo.make_images(tmp_path, 4, 32)
    mean = demo.consume(demo.make_graph(tmp_path, "cpu", 2, 8), kprof.Serial(), 2)
    # The mean of the images' gradients, plus that of their noise.
    assert mean == pytest.approx((50 + 80) / 2 + 31.5, abs=2)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_the_resize_kernel_compiles_to_ptx(stub, dtype):
    given = [array(dtype, 3), array(dtype, 3), types.boolean, types.float64]
    (ptx,) = pattern_ptx(PatternOptions("for"), 3, images.resample, given)
    assert re.search(r"\bst\.global\.", ptx)


@pytest.mark.cuda
def test_on_the_driver_a_batch_is_one_upload_and_is_finished_when_it_is_returned(
    stub, photos, received
):
    space = kprof.Cuda()
    with Pipeline(file_graph(space, depth=0, max_batch_size=2), space) as pipeline:
        batch = next(pipeline)["resize"]
        assert len(stub.kernels) == 2
        assert stub.waits == ["cuStreamSynchronize"] * 2
        assert {work.stream for work in stub.kernels} == {int(space.stream)}
        batch.copy_samples([None, np.empty(batch.shapes[1], np.uint8)])
    size = photos[0].nbytes + photos[1].nbytes
    assert deep_copies(received, "upload images") == [("images", "Host", "Cuda", size)]
