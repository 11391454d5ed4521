"""The pipeline's graphs: queries, saving, and checkpoints."""

import json
import pickle
from pathlib import Path

import attrs
import numpy as np
import pytest

from kprof.workloads.pipeline import (
    Contiguous,
    ExternalInput,
    FileReader,
    Graph,
    Output,
    Pipeline,
    Resize,
    Uniform,
    dumps,
    is_loadable,
    loads,
)
from support.pipeline_helpers import (  # noqa: F401
    FILES,
    assert_samples,
    deep_copies,
    device_of,
    file_graph,
    gpu,
    photos,
    reader,
)
from support.spaces_helpers import space  # noqa: F401

# ruff: noqa: F811
BACKENDS = Graph(
    [
        ExternalInput("far", device="gpu"),
        ExternalInput("near"),
        Contiguous("moved", "near", device="mixed"),
    ],
    [Output("far", "gpu"), Output("moved", "gpu")],
)


def reloaded(graph):
    """Save and load a graph, check that it is unchanged, and return the loaded one."""
    again = loads(dumps(graph))
    assert again == graph
    return again


def test_only_a_complete_graph_is_loadable(space):
    saved = dumps(file_graph(space))  # its files do not exist, which must not matter
    assert is_loadable(saved) and is_loadable(dumps(Graph()))
    others = [b"", b"Some words.", b"\xff\xfe\x00", b"[]", b"null", b"{}", b"[" * 10**5]
    for data in [*others, saved[:-1], pickle.dumps(Graph())]:
        assert not is_loadable(data)
        with pytest.raises(ValueError, match="this is not a saved pipeline"):
            loads(data)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"kind": "checkpoint"},
        {"depth": -1},
        {"max_batch_size": "1"},
        {"more": 1},
        {"outputs": [{"name": "absent"}]},
        {"operators": [["print", {}]]},
        {"operators": [["Uniform", {"name": "u", "shape": [1.5]}]]},
    ],
)
def test_a_saved_graph_is_plain_data_that_is_checked(change):
    fields = json.loads(dumps(Graph([Uniform("u")], ["u"])))
    assert is_loadable(json.dumps(fields).encode())
    assert not is_loadable(json.dumps(fields | change).encode())


def test_an_unknown_operator_is_not_saved_as_its_base():
    with pytest.raises(TypeError, match="'u' cannot be saved"):
        dumps(Graph([type("Uniform", (Uniform,), {})("u")]))


def test_backend_gives_each_operators_device():
    graph = reloaded(BACKENDS)
    assert [graph.backend(name) for name in ("near", "far", "moved")] == ["cpu", "gpu", "mixed"]
    with pytest.raises(KeyError, match="no operator 'x'"):
        graph.backend("x")
    with pytest.raises(ValueError, match=r"give space=kprof\.Cuda"):
        Pipeline(graph)


def test_gpu_and_mixed_operators_put_their_outputs_on_the_gpu(gpu, received):
    with Pipeline(reloaded(BACKENDS), gpu) as pipeline:
        for name in ("far", "near"):
            pipeline.feed(name, np.ones((1, 2)))
        for batch in next(pipeline).values():
            assert batch.device == "gpu"
            assert_samples(batch, np.ones((1, 2)))
    assert deep_copies(received, "moved") == [("near", "Host", "Cuda", 16)]


def test_inputs_are_listed_by_name_with_what_they_declare(space):
    operators = [
        ExternalInput("c", np.float16, 3, "HWC"),
        ExternalInput("a", np.uint32, layout="NHWC", device=device_of(space)),
        ExternalInput("b"),
    ]
    graph = reloaded(Graph(operators, ["c", Output("a", device_of(space)), "b"]))
    with Pipeline(graph, space) as pipeline:
        declared = [(name, i.layout, i.ndim, i.dtype) for name, i in pipeline.graph.inputs.items()]
    assert declared == [
        ("a", "NHWC", 4, "uint32"),
        ("b", "", None, None),
        ("c", "HWC", 3, "float16"),
    ]


def test_the_maximum_batch_size_survives_saving(space):
    with Pipeline(reloaded(Graph([ExternalInput("x")], ["x"], 13)), space) as pipeline:
        assert pipeline.graph.max_batch_size == 13
        pipeline.feed("x", np.ones(13))
        assert len(next(pipeline)["x"]) == 13


@pytest.mark.parametrize(
    ("dtype", "problem"),
    [("uint8", "dtype uint8, but has float16"), ("float16", "ndim 2, but has 3")],
)
def test_an_outputs_declaration_is_kept_and_checked(space, dtype, problem):
    output = Output("x", device_of(space), np.dtype(dtype), 2)
    graph = reloaded(Graph([ExternalInput("x", np.float16, 3, "HWC")], [output], 13))
    assert (graph.outputs[0].dtype, graph.outputs[0].ndim) == (dtype, 2)
    with Pipeline(graph, space) as pipeline:
        pipeline.feed("x", np.ones((1, 1, 1, 1), np.float16))
        with pytest.raises(ValueError, match=f"declares {problem}"):
            next(pipeline)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Graph([Uniform("u"), Uniform("u")]), "'u' is used twice"),
        (lambda: Graph([Resize("r", "u", 1, 1), Uniform("u")]), "no earlier operator"),
        (lambda: attrs.evolve(BACKENDS, outputs=["far"]), "needs device='gpu'"),
        (lambda: Graph(max_batch_size=0), "max_batch_size must be an int of at least 1"),
        (lambda: Uniform("u", device="gpu"), "runs on 'cpu', not 'gpu'"),
        (lambda: Uniform("u", low=1, high=1), "low below high"),
        (lambda: ExternalInput("x", ndim=2, layout="HWC"), "does not have 2 axes"),
        (lambda: Pipeline(Graph()), "no outputs"),
        (lambda: Pipeline(Graph([FileReader("f", ".")], ["f"])), "finds no files"),
        (lambda: Pipeline(Graph([FileReader("f", ".", __file__)], ["f"])), "line 1: expected a"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def take_batches(pipeline, count):
    """Return the outputs of the next `count` batches, as nested lists."""
    return [
        [np.stack(batch.arrays()).tolist() for batch in next(pipeline).values()]
        for _ in range(count)
    ]


def test_a_checkpoint_resumes_an_unseeded_source_and_carries_the_callers_data(space):
    outputs = [Output("u", device_of(space))]
    graph = reloaded(Graph([Uniform("u", dtype=np.float64)], outputs, depth=1))
    user_data = {"model": b"\x00\xffweights", "iterator": b"place", "nothing": b""}
    with Pipeline(graph, space) as first, Pipeline(graph, space) as second:
        before = take_batches(first, 3)
        saved = first.checkpoint(**user_data)
        assert second.restore(saved) == user_data and second.batches == 3
        assert take_batches(second, 3) == take_batches(first, 3) != before
        with pytest.raises(RuntimeError, match="has started"):
            second.restore(saved)
    with Pipeline(graph, space) as third:
        assert take_batches(third, 3) != before


@pytest.mark.parametrize("stop", range(4))
def test_a_checkpoint_is_exact_across_epochs_depths_and_batch_sizes(space, photos, stop):
    operators = [reader(shuffle=True), Uniform("u", (2,)), ExternalInput("x")]
    outputs = [Output(name, device_of(space)) for name in ("labels", "u", "x")]
    graph, sizes = Graph(operators, outputs, 5, depth=3), [5, 1, 4, 4]

    def run(pipeline, count):
        for size in sizes[pipeline.batches :]:
            pipeline.feed("x", np.arange(size))
        return take_batches(pipeline, count)

    with Pipeline(attrs.evolve(graph, seed=1), space) as first:
        head, saved = run(first, stop), first.checkpoint()
        tail = take_batches(first, len(sizes) - stop)
    with Pipeline(attrs.evolve(graph, depth=0), space) as second:
        second.restore(saved)
        assert run(second, len(sizes) - stop) == tail
    labels = [label for batch in head + tail for label in batch[0]]
    assert sorted(labels[:FILES]) == sorted(labels[FILES:]) == list(range(0, 10 * FILES, 10))
    assert labels[:FILES] != labels[FILES:]


def test_a_damaged_checkpoint_or_one_from_another_graph_is_refused(photos):
    graph = Graph([reader()], ["labels"])
    with Pipeline(graph) as pipeline:
        saved = pipeline.checkpoint()
        for data in (saved[:-1], dumps(graph)):
            with pytest.raises(ValueError, match="not a saved checkpoint"):
                pipeline.restore(data)
    others = [Pipeline(attrs.evolve(graph, max_batch_size=2))]
    Path("list.txt").write_text("photo 1.jpg 0")
    for other in [*others, Pipeline(graph)]:
        with other, pytest.raises(ValueError, match="other operators, files or batch size"):
            other.restore(saved)


def test_uniform_follows_its_seed_and_fills_its_range():
    def values(seed, low=2, high=4):
        operators = [Uniform(name, (500,), low, high) for name in "ab"]
        with Pipeline(Graph(operators, "ab", 2, seed=seed)) as pipeline:
            return np.array(take_batches(pipeline, 2))

    seed_0_values = values(0)
    assert np.array_equal(seed_0_values, values(0)) and not np.array_equal(seed_0_values, values(1))
    assert len({tuple(sample) for sample in seed_0_values.reshape(-1, 500)}) == 8
    assert (
        2 <= seed_0_values.min() < 2.01
        and 3.99 < seed_0_values.max() < 4
        and abs(seed_0_values.mean() - 3) < 0.05
    )
    assert values(0, 1, 1 + 2**-23).max() == 1
