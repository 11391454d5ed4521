"""`Pipeline`, the object that the consumer iterates over."""

import os
import secrets
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import kprof
from kprof import Space
from kprof.workloads.pipeline import serialization
from kprof.workloads.pipeline.batches import Batch, Shape
from kprof.workloads.pipeline.executor import Executor
from kprof.workloads.pipeline.external import ExternalInput, wrap_as_batch
from kprof.workloads.pipeline.graph import Graph
from kprof.workloads.pipeline.operators import Stage
from kprof.workloads.pipeline.pools import Pool, Usage


class Pipeline:
    """An endless iterator over the outputs of `graph`.

    Only one thread may iterate, but any thread may call `feed` or `close`. Operators run on
    `space`, which is `Threads()` by default. "gpu" and "mixed" operators need a Cuda space, and the
    "cpu" operators then run on `Threads()`.
    """

    def __init__(self, graph: Graph, space: Space | None = None) -> None:
        if not graph.outputs:
            raise ValueError("the graph has no outputs")
        self.graph = graph
        #: The number of batches delivered. After `restore`, it is the next batch to feed.
        self.batches = 0
        self._sample_count = 0
        self._started = False
        self._delivered: list[Batch] = []  # the results of the latest `next`
        stages = _make_stages(graph, space or kprof.Threads())
        self._fingerprint = serialization.fingerprint(graph, [stage.prepared for stage in stages])
        self._executor: Executor | None = Executor(stages, graph.max_batch_size, graph.depth)
        self._set_seed(self._executor, secrets.randbits(63) if graph.seed is None else graph.seed)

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
        """Queue a batch for the external input `name`.

        `data` is a list of samples, or one contiguous buffer. A buffer holds samples of `shapes`,
        one after another; without `shapes`, each index of its first axis is a sample. `layout`
        names a sample's axes, as in "HWC".

        `copy` overrides the input's `no_copy`. If the data is copied, you may reuse it as soon as
        this returns. If not, leave it unchanged until you have asked for the batch after this one.
        With `kernel`, the copy uses a kernel where possible.
        """
        executor = self._live_executor()
        inputs = self.graph.inputs
        if name not in inputs:
            raise KeyError(f"there is no input {name!r}, only {list(inputs)}")
        stage = executor.stage(name)
        with kprof.region(f"feed {name}"):
            given = wrap_as_batch(data, shapes, layout, self.graph.max_batch_size)
            executor.feed(stage, inputs[name].accept(stage, given, copy, kernel))

    def prefetch(self) -> None:
        """Start preparing batches in the background. The first `next` also does this."""
        executor = self._live_executor()
        self._started = True
        executor.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Batch]:
        """Return the next batch of each output, by name. They are valid until the next call."""
        executor = self._live_executor()
        for name, external in self.graph.inputs.items():
            if not (external.blocking or executor.has_input(name, self.batches)):
                raise RuntimeError(
                    f"input {name!r} has not been fed for batch {self.batches}. Feed it first, or "
                    "make it with blocking=True if another thread does"
                )
        self.prefetch()
        while self._delivered:
            self._delivered.pop().expire()
        try:
            step = executor.take(self.batches)
        except StopIteration as error:  # it would silently end the caller's loop
            raise RuntimeError("a stage raised StopIteration") from error
        outputs = {output.name: step.data[output.stage] for output in self.graph.outputs}
        for output in self.graph.outputs:
            output.check(outputs[output.name])
        for name, batch in outputs.items():  # two outputs may share a batch, so wrap each anew
            outputs[name] = Batch(batch.samples, batch.layout, batch.whole)
            outputs[name].name = name
        self._delivered = list(outputs.values())
        self.batches = step.number + 1
        self._sample_count = step.first_sample + step.size
        return outputs

    def metadata(self) -> dict[str, dict[str, Usage]]:
        """Return the memory usage of each output of each stage, as {stage: {output: usage}}.

        A stage that passes its input on without copying uses none.
        """
        return {
            stage.operator.name: {name: pool.usage() for name, pool in stage.pools.items()}
            for stage in self._live_executor().stages
        }

    def checkpoint(self, **data: bytes) -> bytes:
        """Serialize the position after the last delivered batch, with any `data` of your own."""
        state = serialization.Checkpoint(
            self._fingerprint, self._seed, self.batches, self._sample_count, data
        )
        return state.dumps()

    def restore(self, checkpoint: bytes) -> dict[str, bytes]:
        """Resume from a checkpoint of the same graph and files, and return its `data`.

        Call this before the pipeline has started.
        """
        executor = self._live_executor()
        state = serialization.Checkpoint.loads(checkpoint)
        if self._started:
            raise RuntimeError("this pipeline has started; restore into a new one")
        if state.fingerprint != self._fingerprint:
            raise ValueError("the checkpoint was made with other operators, files or batch size")
        self.batches = state.batches
        self._sample_count = state.samples
        self._set_seed(executor, state.seed)
        executor.seek(state.batches, state.samples)
        return state.data

    def close(self, timeout: float = 10.0) -> None:
        """Stop the stages and release their buffers.

        A stage that is still running after `timeout` seconds is left to finish, with a warning.
        """
        executor, self._executor = self._executor, None
        if executor is not None:
            self._delivered = []
            executor.stop()
            executor.join(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if executor := getattr(self, "_executor", None):
            executor.stop()

    def _live_executor(self) -> Executor:
        """Return the executor, or raise if the pipeline is closed or belongs to another process."""
        if (executor := self._executor) is None:
            raise RuntimeError("the pipeline is closed")
        if executor.pid != os.getpid():
            raise RuntimeError("a pipeline does not survive a fork; make one in this process")
        return executor

    def _set_seed(self, executor: Executor, seed: int) -> None:
        self._seed = seed
        # A stage's seed depends on its name, so adding an operator changes no other's numbers.
        for stage in executor.stages:
            stage.seed = (seed, zlib.crc32(ascii(stage.operator.name).encode()))


def _make_stages(graph: Graph, space: Space) -> list[Stage]:
    """Return a stage for each operator of the graph's plan."""
    on_gpu = isinstance(space, kprof.Cuda)
    stages = []
    for operator in graph.plan():
        if operator.device != "cpu" and not on_gpu:
            raise ValueError(f"{operator.name!r} is {operator.device!r}; give space=kprof.Cuda()")
        stage_space = kprof.Threads() if on_gpu and operator.device == "cpu" else space
        pools = {name: Pool(name, stage_space) for name in operator.outputs}
        is_external = isinstance(operator, ExternalInput)
        input_queue: deque[Batch] | None = deque() if is_external else None
        stages.append(Stage(operator, stage_space, (), operator.prepare(), pools, input_queue))
    return stages
