"""The pipeline, as its consumer sees it."""

import os
import secrets
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import kprof
from kprof import Space
from kprof.workloads.pipeline import saving
from kprof.workloads.pipeline.batches import Batch, Shape
from kprof.workloads.pipeline.executor import Executor
from kprof.workloads.pipeline.external import ExternalInput, describe
from kprof.workloads.pipeline.graph import Graph
from kprof.workloads.pipeline.operators import Stage
from kprof.workloads.pipeline.pools import Pool, Usage


class Pipeline:
    """An endless iterator over a graph's outputs, for one consumer. Any thread may feed or close.

    "gpu" and "mixed" operators need a Cuda `space`; beside one, the others run on `Threads()`.
    """

    def __init__(self, graph: Graph, space: Space | None = None) -> None:
        if not graph.outputs:
            raise ValueError("the graph has no outputs")
        self.graph = graph
        #: How many batches have been delivered. After `restore`, feed from this one on.
        self.batches = 0
        self._samples = 0
        self._started = False
        self._held: list[Batch] = []
        stages = _stages(graph, space or kprof.Threads())
        self._fingerprint = saving.fingerprint(graph, [stage.prepared for stage in stages])
        self._executor: Executor | None = Executor(stages, graph.max_batch_size, graph.depth)
        self._reseed(self._executor, secrets.randbits(63) if graph.seed is None else graph.seed)

    def feed(
        self,
        name: str,
        data: Any,
        shapes: Sequence[Shape] | None = None,
        *,
        layout: str = "",
        copy: bool | None = None,
        kernel: bool = False,
    ) -> None:
        """Queue a batch for an input: a list of samples, or one contiguous buffer.

        A buffer holds samples of `shapes` end to end, or else one for each index of its first axis.
        `copy` overrules the input's `no_copy`. Copied data is yours again when this returns; other
        data when you ask for the batch after its own. `kernel` prefers a kernel for the copy.
        """
        executor, inputs = self._open(), self.graph.inputs
        if name not in inputs:
            raise KeyError(f"there is no input {name!r}, only {list(inputs)}")
        stage = executor.stage(name)
        with kprof.region(f"feed {name}"):
            given = describe(data, shapes, layout, self.graph.max_batch_size)
            executor.feed(stage, inputs[name].accept(stage, given, copy, kernel))

    def prefetch(self) -> None:
        """Start the stages. The first `next` does so too."""
        executor = self._open()
        self._started = True
        executor.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Batch]:
        """Return the outputs by name. They last until the next call."""
        executor = self._open()
        for name, each in self.graph.inputs.items():
            if not (each.blocking or executor.has_input(name, self.batches)):
                raise RuntimeError(
                    f"input {name!r} has not been fed for batch {self.batches}. Feed it first, or "
                    "make it with blocking=True if another thread does"
                )
        self.prefetch()
        while self._held:
            self._held.pop().expire()
        try:
            step = executor.take(self.batches)
        except StopIteration as error:  # which would end the caller's loop in silence
            raise RuntimeError("a stage raised StopIteration") from error
        outputs = {each.name: step.data[each.stage] for each in self.graph.outputs}
        for output in self.graph.outputs:
            output.check(outputs[output.name])
        for name, batch in outputs.items():  # two outputs may be one batch
            outputs[name] = Batch(batch.samples, batch.layout, batch.whole)
            outputs[name].name = name
        self._held = list(outputs.values())
        self.batches, self._samples = step.number + 1, step.first + step.size
        return outputs

    def metadata(self) -> dict[str, dict[str, Usage]]:
        """Return the memory of each stage's outputs. One that passes data on has none."""
        return {
            stage.operator.name: {name: pool.usage() for name, pool in stage.pools.items()}
            for stage in self._open().stages
        }

    def checkpoint(self, **data: bytes) -> bytes:
        """Return the state after the last batch that was delivered, with the caller's own data."""
        state = saving.Checkpoint(self._fingerprint, self._seed, self.batches, self._samples, data)
        return state.dumps()

    def restore(self, checkpoint: bytes) -> dict[str, bytes]:
        """Go on from a checkpoint of the same graph and files, and return the caller's data."""
        executor, state = self._open(), saving.Checkpoint.loads(checkpoint)
        if self._started:
            raise RuntimeError("this pipeline has started; restore into a new one")
        if state.fingerprint != self._fingerprint:
            raise ValueError("the checkpoint is of other operators, files or batch size")
        self.batches, self._samples = state.batches, state.samples
        self._reseed(executor, state.seed)
        executor.seek(state.batches, state.samples)
        return state.data

    def close(self, timeout: float = 10.0) -> None:
        """Stop the stages and let their buffers go. One that is stuck is left, with a warning."""
        executor, self._executor = self._executor, None
        if executor is not None:
            self._held = []
            executor.stop()
            executor.join(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if executor := getattr(self, "_executor", None):
            executor.stop()

    def _open(self) -> Executor:
        if (executor := self._executor) is None:
            raise RuntimeError("the pipeline is closed")
        if executor.pid != os.getpid():
            raise RuntimeError("a pipeline does not survive a fork; make one in this process")
        return executor

    def _reseed(self, executor: Executor, seed: int) -> None:
        self._seed = seed
        for stage in executor.stages:  # by name, so that another operator changes no sequence
            stage.seed = (seed, zlib.crc32(ascii(stage.operator.name).encode()))


def _stages(graph: Graph, space: Space) -> list[Stage]:
    on_gpu = isinstance(space, kprof.Cuda)
    stages = []
    for operator in graph.plan():
        if operator.device != "cpu" and not on_gpu:
            raise ValueError(f"{operator.name!r} is {operator.device!r}; give space=kprof.Cuda()")
        home = kprof.Threads() if on_gpu and operator.device == "cpu" else space
        pools = {name: Pool(name, home) for name in operator.outputs}
        fed: deque[Batch] | None = deque() if isinstance(operator, ExternalInput) else None
        stages.append(Stage(operator, home, (), operator.prepare(), pools, fed))
    return stages
