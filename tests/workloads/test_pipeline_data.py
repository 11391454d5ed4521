"""What goes into the pipeline and what comes out, on every space."""

import attrs
import numpy as np
import pytest
from PIL import Image

import kprof
from kprof import View
from kprof.events import AllocateDataEvent, BeginParallelForEvent, PushRegionEvent
from kprof.workloads.pipeline import (
    Decoder,
    ExternalInput,
    FileReader,
    Graph,
    Output,
    Pipeline,
    Resize,
    dumps,
    loads,
)
from support.pipeline_helpers import (  # noqa: F401
    BATCH,
    DEPTH,
    FILES,
    SHAPES,
    SIDE,
    assert_resized,
    assert_samples,
    deep_copies,
    device_of,
    file_graph,
    gpu,
    input_graph,
    many_buffers,
    names,
    nbytes,
    one_buffer,
    photos,
    reader,
    resize_graph,
    resize_with_pillow,
    samples,
)
from support.spaces_helpers import assert_same, contents, space, unoptimised  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("unoptimised")
HOST = kprof.Serial()


def passthrough_pipeline(space, batch_size=BATCH, **options):
    """Return a pipeline that outputs what is fed to its input "in"."""
    device = device_of(space)
    operators = [ExternalInput("in", device=device, **options)]
    return Pipeline(Graph(operators, [Output("in", device)], batch_size), space)


def test_outputs_have_their_names_in_order(space, photos):
    wanted = [Output(name, device_of(space)) for name in ("files", "labels")]
    graph = loads(dumps(Graph([reader()], wanted, 2)))
    assert [output.name for output in graph.outputs] == ["files", "labels"]
    with Pipeline(graph, space) as pipeline:
        outputs = next(pipeline)
    assert list(outputs) == [batch.name for batch in outputs.values()] == ["files", "labels"]
    assert_samples(outputs["labels"], np.int32([0, 10]))
    assert_samples(outputs["files"], [np.fromfile(f"photo {i}.jpg", np.uint8) for i in (0, 1)])


@pytest.mark.parametrize("changes", [{}, {"depth": 1, "max_batch_size": 3}], ids=["saved", "own"])
def test_files_are_read_decoded_and_resized_in_order(space, photos, received, changes):
    graph = attrs.evolve(file_graph(space), **changes)
    size = graph.max_batch_size
    with Pipeline(graph, space) as pipeline:
        pipeline.prefetch()
        for number in range(DEPTH + 1):
            wanted = [photos[(number * size + i) % FILES] for i in range(size)]
            assert_resized(next(pipeline), wanted)
    uploads = ["upload images"] if isinstance(space, kprof.Cuda) else []
    stages = ["files", "images", *uploads, "resize", "output resize"]
    assert list(dict.fromkeys(names(received, PushRegionEvent))) == stages
    launches = [event for event in received if isinstance(event, BeginParallelForEvent)]
    assert {(event.name, event.dev_id) for event in launches} == {("resample", space.dev_id)}
    assert deep_copies(received, "files")[0][3] == len(np.fromfile("photo 0.jpg", np.uint8))
    assert deep_copies(received, "images")[0] == ("Pillow", "Host", "Host", photos[0].nbytes)


def test_a_mixed_decoder_needs_no_upload(gpu, photos, received):
    graph = resize_graph(gpu, reader(), Decoder("images", "files", device="mixed"), depth=0)
    with Pipeline(attrs.evolve(graph, max_batch_size=2), gpu) as pipeline:
        assert_resized(next(pipeline), photos[:2])
    assert "upload images" not in names(received, PushRegionEvent)
    assert deep_copies(received, "images") == [
        ("Pillow", "Host", "Cuda", p.nbytes) for p in photos[:2]
    ]


def feed_and_check(space, data_space, buffers, counts=(BATCH,) * 3, device="cpu", **options):
    """Feed `DEPTH` batches and check their outputs, and then do so for one more with a layout.

    Each buffer is overwritten as soon as it has been fed, to show that it was copied.
    """

    def feed(number, **more):
        data = buffers(samples(number, counts[number]), data_space)
        pipeline.feed("images", data, SHAPES[: counts[number]], **options, **more)
        for view in data if isinstance(data, list) else [data]:
            kprof.deep_copy(view, 0)

    with Pipeline(input_graph(space, device), space) as pipeline:
        for number in range(DEPTH):
            feed(number)
        pipeline.prefetch()
        for number in range(DEPTH):
            assert_resized(next(pipeline), samples(number, counts[number]))
        feed(DEPTH, layout="HWC")
        assert_resized(next(pipeline), samples(DEPTH, counts[DEPTH]))


def test_a_single_buffer_is_copied_in_one_transfer(space, received):
    feed_and_check(space, space, one_buffer)
    assert deep_copies(received, "images") == [("mine", space.memory, "Host", nbytes())] * 3


def test_batches_may_vary_in_size(space, received):
    feed_and_check(space, space, one_buffer, counts=(6, 3, 12))
    assert [copy[3] for copy in deep_copies(received, "images")] == [
        nbytes(6),
        nbytes(3),
        nbytes(12),
    ]


def test_separate_buffers_are_copied_one_by_one(space, received):
    feed_and_check(space, space, many_buffers)
    assert [copy[3] for copy in deep_copies(received, "images")] == [
        s.nbytes for s in samples(0)
    ] * 3


@pytest.mark.parametrize("buffers", [one_buffer, many_buffers])
def test_host_data_reaches_a_gpu_operator_in_one_upload(gpu, received, buffers):
    feed_and_check(gpu, HOST, buffers, counts=(3, 3, 3))
    assert deep_copies(received, "upload images") == [("images", "Host", "Cuda", nbytes(3))] * 3


@pytest.mark.parametrize("buffers", [one_buffer, many_buffers])
def test_gpu_data_reaches_a_host_operator(gpu, received, buffers):
    feed_and_check(HOST, gpu, buffers, counts=(3, 3, 3))
    assert {copy[1:3] for copy in deep_copies(received, "images")} == {("Cuda", "Host")}


def test_a_kernel_can_do_the_copying(space, received):
    feed_and_check(space, space, one_buffer, (4, 4, 4), device_of(space), kernel=True)
    assert names(received, BeginParallelForEvent).count("copy") == 3
    assert deep_copies(received, "images") == [("mine", space.memory, space.memory, nbytes(4))] * 3


def test_no_kernel_copies_between_memories(gpu, received):
    feed_and_check(gpu, HOST, one_buffer, (2, 2, 2), "gpu", kernel=True)
    assert "copy" not in names(received, BeginParallelForEvent)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_no_copy_is_refused_across_devices(gpu, received, device):
    data = one_buffer(samples(0, 2), gpu if device == "cpu" else HOST)
    with Pipeline(input_graph(gpu, device), gpu) as pipeline:
        with pytest.raises(ValueError, match=r"must be copied\. Feed it with copy=True"):
            pipeline.feed("images", data, SHAPES[:2], copy=False)
        assert deep_copies(received, "images") == []
        pipeline.feed("images", data, SHAPES[:2], copy=True)
        assert_resized(next(pipeline), samples(0, 2))


def test_a_copy_can_be_forced(space, received):
    with Pipeline(input_graph(space, device_of(space), no_copy=True), space) as pipeline:
        for number in range(DEPTH):
            data = one_buffer(samples(number), space)
            pipeline.feed("images", data, SHAPES, copy=True)
            kprof.deep_copy(data, 0)
        for number in range(DEPTH):
            assert_resized(next(pipeline), samples(number))
    assert len(deep_copies(received, "images")) == DEPTH


@pytest.mark.parametrize(
    ("no_copy", "copy", "buffers"), [(False, False, one_buffer), (True, None, many_buffers)]
)
def test_no_copy_input_emits_no_deep_copy(space, received, no_copy, copy, buffers):
    data = [buffers(samples(number), space) for number in range(DEPTH)]
    received.clear()
    with Pipeline(input_graph(space, device_of(space), no_copy), space) as pipeline:
        for each in data:
            pipeline.feed("images", each, SHAPES, copy=copy)
        next(pipeline)
        outputs = next(pipeline)
        assert deep_copies(received) == [] and pipeline.metadata()["images"] == {"images": (0, 0)}
        assert_resized(outputs, samples(1))


def test_metadata_has_each_stage_and_agrees_with_the_allocations(space, photos, received):
    with Pipeline(file_graph(space, depth=0, max_batch_size=2), space) as pipeline:
        for _ in range(3):  # each batch needs a larger buffer than the one before
            next(pipeline)
        metadata = pipeline.metadata()
        live = {}  # with depth 0, each output has one buffer at a time
        for event in (event for event in received if isinstance(event, AllocateDataEvent)):
            live[event.alloc.name] = event.alloc.size
    assert len(metadata) == (5 if isinstance(space, kprof.Cuda) else 4)
    usages = {name: usage for stage in metadata.values() for name, usage in stage.items()}
    for name, usage in usages.items():
        assert usage.real <= usage.reserved == live.get(name, 0)
    assert usages["images"].real == photos[4].nbytes + photos[5].nbytes < usages["images"].reserved
    assert usages["resize"] == (2 * SIDE * SIDE * 3,) * 2


@pytest.mark.parametrize("kernel", [False, True])
def test_an_output_is_copied_whole_or_for_chosen_samples(space, photos, received, kernel):
    with Pipeline(file_graph(space, depth=0, max_batch_size=4), space) as pipeline:
        batch = next(pipeline)["resize"]
        each, expected = SIDE * SIDE * 3, np.stack(batch.arrays()).reshape(4, -1)
        whole, all_, halves = (View("to", (4, each), batch.dtype, space) for _ in range(3))
        received.clear()
        batch.copy_to(whole, kernel=kernel)
        batch.copy_samples(
            [all_.reinterpret(shape=each, start=i * each) for i in range(4)], kernel=kernel
        )
        rows = [halves.reinterpret(shape=each, start=i * each) for i in range(4)]
        batch.copy_samples([rows[0], None, rows[2], None], kernel=kernel)
        assert_same(contents(halves), expected * np.uint8([[1], [0], [1], [0]]))
        batch.copy_samples([None, rows[1], None, rows[3]], kernel=kernel)
    assert [copy[3] for copy in deep_copies(received, "to")] == [4 * each] + [each] * 8
    assert names(received, BeginParallelForEvent) == (["copy"] * 9 if kernel else [])
    for view in (whole, all_, halves):
        assert_same(contents(view), expected)


def test_a_wrong_destination_is_refused_before_anything_is_written(space):
    with passthrough_pipeline(space) as pipeline:
        pipeline.feed("in", np.ones((2, 3)))
        batch, good = next(pipeline)["in"], np.zeros(3)
        with pytest.raises(ValueError, match="has 6 elements, not 3"):
            batch.copy_to(good)
        with pytest.raises(ValueError, match="Give None for each sample to skip"):
            batch.copy_samples([good])
        with pytest.raises(ValueError, match=r"sample 1 .* float64, not 3 of float32"):
            batch.copy_samples([good, np.zeros(3, np.float32)])
        assert not good.any()
        pipeline.feed("in", np.ones((2, 3)))
        next(pipeline)
        with pytest.raises(RuntimeError, match="has gone back to the pipeline"):
            batch.arrays()


@pytest.mark.parametrize(
    "data",
    [
        np.arange(6, dtype=np.float16).reshape(3, 2),
        np.arange(3),
        [np.ones((0, 2)), np.ones((2, 2)), np.eye(4)[::2, ::2]],
        [np.ones(0, bool)],
    ],
    ids=["float16", "scalars", "ragged", "empty"],
)
@pytest.mark.parametrize("kernel", [False, True])
def test_any_samples_pass_unchanged(space, data, kernel):
    with passthrough_pipeline(space) as pipeline:
        pipeline.feed("in", data, kernel=kernel)
        assert_samples(next(pipeline)["in"], data)


def test_an_output_gathers_scattered_samples(space, received):
    with passthrough_pipeline(space, no_copy=True) as pipeline:
        pipeline.feed("in", many_buffers(samples(0, 3), space))
        batch = next(pipeline)["in"]
        assert_same(contents(batch.whole), contents(one_buffer(samples(0, 3), HOST)))
    assert len(deep_copies(received, "output in")) == 3


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "from 1 to 2 samples, not 0"),
        (np.ones((3, 1, 1)), {}, "from 1 to 2 samples, not 3"),
        (np.ones((2, 1, 1), np.int8), {}, "takes dtype float64, not int8"),
        (np.ones((2, 1)), {}, "takes ndim 2, not 1"),
        (np.ones((2, 1, 1)), {"layout": "WH"}, "takes layout HW, not WH"),
        (np.ones(5), {"shapes": [(2, 2)]}, "need 4 elements, but 5"),
        ([np.ones(4)], {"shapes": [(2, 2)] * 2}, "1 buffers were fed with 2 shapes"),
        ([np.ones((1, 1)), np.ones(1)], {}, "one rank"),
        ([np.ones((1, 1)), np.ones((1, 1), int)], {}, "one dtype"),
        (np.array([["a"]]), {}, "carries numbers"),
        (np.ones((2, 2, 4))[..., ::2], {}, "not contiguous"),
    ],
)
def test_bad_input_is_refused_when_fed_and_queues_nothing(space, data, options, message):
    with passthrough_pipeline(space, 2, dtype=float, layout="HW") as pipeline:
        with pytest.raises(ValueError, match=message):
            pipeline.feed("in", data, **options)
        with pytest.raises(RuntimeError, match="has not been fed for batch 0"):
            next(pipeline)


@pytest.mark.parametrize("antialias", [True, False])
def test_resize_matches_pillow_and_without_antialias_reads_four_neighbours(space, antialias):
    device = device_of(space)
    resize = Resize("out", "in", 3, 4, antialias, device=device)
    graph = Graph([ExternalInput("in"), resize], [Output("out", device)], 5)
    shapes = [(1, 1, 1), (2, 3, 2), (3, 4, 1), (9, 12, 1), (2, 17, 4)]
    images = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
    expected = [resize_with_pillow(image, 3, 4) for image in images]
    if not antialias:  # enlarging is unaffected; shrinking by 3 takes the centre of each 3 x 3
        images, expected = images[:4], [*expected[:3], images[3][1::3, 1::3]]
    with Pipeline(graph, space) as pipeline:
        pipeline.feed("in", images)
        for actual, wanted in zip(next(pipeline)["out"].arrays(), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-6, strict=True)


def test_folders_are_classes_and_any_image_mode_decodes(tmp_path):
    for folder, mode in [("b", "RGBA"), ("a", "L"), ("c", "P")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / ".hidden").touch()
        Image.new("RGB", (2, 1), (51, 51, 51)).convert(mode).save(tmp_path / folder / "x.png")
    operators = [FileReader("f", tmp_path), Decoder("rgb", "f"), Decoder("grey", "f", "L")]
    with Pipeline(Graph(operators, ["labels", "rgb", "grey"], 3)) as pipeline:
        labels, rgb, grey = next(pipeline).values()
    assert_samples(labels, np.int32([0, 1, 2]))
    assert_samples(rgb, np.full((3, 1, 2, 3), 51, np.uint8))
    assert_samples(grey, np.full((3, 1, 2, 1), 51, np.uint8))
