"""The inference context finds inputs by index, and by declared position and instance."""

import numpy as np
import pytest

import kprof
from kprof.events import DataEvent
from kprof.workloads.shapes import Format, InferContext, Tensor, storage_shape
from support.spaces_helpers import space  # noqa: F401

# ruff: noqa: F811
ND, NCHW, HWCN, NC1HWC0, FRACTAL_Z, FRACTAL_NZ = Format
IMAGES = (8, 3, 224, 224)
HALF = np.dtype(np.float16)


def images(space):
    return Tensor(IMAGES, (8, 1, 224, 224, 16), NCHW, NC1HWC0, HALF, space)


def matrices(count, space):
    return Tensor((count, 2, 3, 8), (count, 2, 3, 8), ND, FRACTAL_NZ, HALF, space)


def convolution(space):
    weights = Tensor((2, 2, 3, 8), (8, 1, 2, 2, 16), HWCN, FRACTAL_Z, HALF, space)
    return InferContext([images(space), weights], [images(space)])


def test_an_index_gives_the_origin_shape_and_none_past_the_end(space):
    shapes = [convolution(space).input_shape(index) for index in (0, 1, 2, -1)]
    assert shapes == [IMAGES, (2, 2, 3, 8), None, None]


def test_positions_count_declarations_however_many_instances_each_has(space):
    inputs = [images(space), [matrices(2, space), matrices(3, space)], None, matrices(4, space)]
    context = InferContext(inputs, [images(space)])
    assert context.optional_input_shape(0) == IMAGES
    instances = [context.dynamic_input_shape(1, instance) for instance in (0, 1, 2, -1)]
    assert instances == [(2, 2, 3, 8), (3, 2, 3, 8), None, None]
    later = [context.optional_input_shape(position) for position in (2, 3, 4, -1)]
    assert later == [None, (4, 2, 3, 8), None, None]
    assert [context.input_shape(index)[0] for index in range(4)] == [8, 2, 3, 4]


def test_an_output_gives_its_origin_shape_and_none_past_the_end(space):
    assert [convolution(space).output_shape(index) for index in (0, 1, -1)] == [IMAGES, None, None]


def test_an_absent_optional_input_is_not_the_value_that_follows(space):
    context = InferContext([images(space), None], attributes=[storage_shape])
    assert context.input_shape(0) == IMAGES
    assert context.optional_input(1) is None and context.input_shape(1) is None
    assert context.input(1) is storage_shape and context.input(2) is None


def test_a_present_optional_input_comes_before_the_value_that_follows(space):
    bias = Tensor((1, 16, 256), (1, 16, 256), ND, FRACTAL_NZ, HALF, space).allocated("bias")
    context = InferContext([images(space), bias], attributes=[storage_shape])
    assert context.input_shape(0) == IMAGES
    assert context.optional_input(1) is context.input(1) is bias
    assert context.input(2) is storage_shape


def test_required_and_dynamic_tensors_keep_their_placement_and_address(space, received):
    last = matrices(4, space).allocated("last")
    first, pair = images(space), [matrices(2, space), matrices(3, space)]
    context = InferContext([first, pair, [], last], [images(space)])
    assert context.required_input(0) is first and context.required_input_shape(0) == IMAGES
    for instance, tensor in enumerate(pair):
        assert context.dynamic_input(1, instance) is tensor
        assert context.dynamic_input_shape(1, instance) == (2 + instance, 2, 3, 8)
    assert context.optional_input_shape(2) is context.required_input(2) is None
    assert context.required_input(3) is last and context.required_input_shape(3) == (4, 2, 3, 8)
    (block,) = [e.alloc for e in received if isinstance(e, DataEvent) and e.alloc.name == "last"]
    assert [tensor.address for tensor in context.inputs] == [None, None, None, block.ptr]
    assert (block.space, block.size, last.placement) == (space.memory, 384, space)


def test_outputs_are_allocated_and_counted_by_their_storage_shapes(space, received):
    x = Tensor.describe((2, 3, 5, 5), HALF, space, NCHW)
    context = InferContext([x], [Tensor.describe(x.origin_shape, HALF, space, NCHW, NC1HWC0)])
    context.allocate(["padded"])
    (block,) = [e.alloc for e in received if isinstance(e, DataEvent) and e.alloc.name == "padded"]
    assert (block.size, block.ptr, context.bytes) == (1600, context.output(0).address, 1900)


@pytest.mark.parametrize(
    ("shape", "origin", "storage", "stored"),
    [
        (IMAGES, NCHW, NC1HWC0, (8, 1, 224, 224, 16)),
        ((2, 2, 3, 8), HWCN, NC1HWC0, (8, 1, 2, 2, 16)),
        ((2, 3, 17, 33), HWCN, FRACTAL_Z, (12, 3, 16, 16)),
        ((2, 3, 4, 5), NCHW, HWCN, (4, 5, 3, 2)),
        ((1, 16, 256), ND, FRACTAL_NZ, (1, 16, 1, 16, 16)),
        ((2, 3, 4, 5), HWCN, ND, (2, 3, 4, 5)),
    ],
)
def test_storage_shapes_are_padded_to_whole_blocks(shape, origin, storage, stored):
    assert storage_shape(shape, origin, storage) == stored


def test_an_invalid_tensor_is_refused():
    host = kprof.Serial()
    for make, words in [
        (lambda: Tensor.describe((2, 3), HALF, host, NCHW), "NCHW has 4 axes"),
        (lambda: Tensor.describe(IMAGES, HALF, host, NC1HWC0), "an origin format is"),
        (lambda: Tensor.describe(IMAGES, HALF, host, ND, FRACTAL_Z), "needs named axes"),
        (lambda: Tensor.describe((5,), HALF, host, ND, FRACTAL_NZ), "holds matrices"),
        (lambda: Tensor.describe((-1,), HALF, host), "negative"),
        (lambda: Tensor.of(kprof.View("x", (2, 3), layout="F")), "view 'x' has .*'F'.*needs .*'C'"),
        (lambda: images(host).data, "has no data"),
    ]:
        with pytest.raises(ValueError, match=words):
            make()
