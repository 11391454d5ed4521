"""`Executor`, which runs each stage on its own thread, a few batches ahead of the consumer."""

import contextlib
import os
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial

import kprof
from kprof.workloads.pipeline.batches import Batch
from kprof.workloads.pipeline.operators import Stage, Step

#: How often a waiting thread checks its condition, since `stop` cannot always notify it.
POLL_SECONDS = 0.5


class Executor:
    """Moves batches through `stages`, with at most `depth` of them prepared in advance.

    Batches are numbered, and every batch goes through all the stages in order. So the only
    scheduling state is the number of each stage's next batch. With a depth of 0 there are no
    threads, and `take` runs the stages itself.
    """

    def __init__(self, stages: list[Stage], batch_size: int, depth: int) -> None:
        self.stages = stages
        self._batch_size = batch_size
        self._depth = depth
        self.closed = False
        self.pid = os.getpid()
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._steps: dict[int, Step] = {}  # by batch number
        self._errors: dict[int, BaseException] = {}  # by batch number
        self._fed_counts: Counter[str] = Counter()  # the batches fed to each external input
        self.seek(0, 0)

    def seek(self, batches: int, samples: int) -> None:
        """Continue as if this many batches and samples had been delivered. Call before `start`."""
        self._first_batch = batches
        self._next_batch = [batches] * len(self.stages)  # for each stage
        self._batch_limit = batches + self._depth  # only batches with lower numbers may start
        self._sample_count = samples  # in all the batches that have started

    def start(self) -> None:
        """Start each stage's thread, unless it was started by an earlier call that then failed."""
        if not self._depth:
            return
        for index in range(len(self._threads), len(self.stages)):
            # A daemon thread, so that a stage that is stuck in a read cannot prevent an exit.
            name = f"pipeline {self.stages[index].operator.name}"
            thread = threading.Thread(
                target=self._stage_loop, args=(index,), name=name, daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def stage(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.operator.name == name)

    def has_input(self, name: str, number: int) -> bool:
        """Return whether the external input `name` has been fed for batch `number`."""
        return self._first_batch + self._fed_counts[name] > number

    def feed(self, stage: Stage, batch: Batch) -> None:
        """Queue a batch for an external input's stage."""
        assert stage.input_queue is not None
        with self._changed:
            stage.input_queue.append(batch)
            self._fed_counts[stage.operator.name] += 1
            self._changed.notify_all()

    def take(self, number: int) -> Step:
        """Wait for batch `number` and return it, or raise the error that it caused.

        This also releases the previous batch's buffers, and allows one more batch to start.
        """
        if previous := self._steps.pop(number - 1, None):
            self._release(previous)
        with self._changed:
            self._batch_limit = number + 1 + self._depth
            self._changed.notify_all()
        # Wait for one stage at a time, so that the profile shows how long each delayed the batch.
        for index, stage in enumerate(self.stages):
            starved = f"starved by {stage.operator.name}"
            runs_inline = self._depth == 0 and not self._is_finished(index, number)
            if runs_inline and self._wait_until(starved, partial(self._can_run, index)):
                self._run_stage(index)
            if not self._wait_until(starved, partial(self._is_finished, index, number)):
                raise RuntimeError("the pipeline is closed")
        if number in self._errors:
            raise self._errors[number]
        return self._steps[number]

    def stop(self) -> None:
        """Tell the threads to stop.

        This gives up on the lock after a moment. After a fork, or at exit, the thread that holds
        the lock may no longer exist.
        """
        self.closed = True
        if self._changed.acquire(timeout=0.05):
            try:
                self._changed.notify_all()
            finally:
                self._changed.release()

    def join(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the threads to end, and warn about any that has not."""
        deadline = time.monotonic() + min(timeout, threading.TIMEOUT_MAX / 2)
        current = threading.current_thread()
        other_threads = [thread for thread in self._threads if thread is not current]
        if other_threads:
            with kprof.waiting("close the pipeline"):
                for thread in other_threads:
                    thread.join(max(deadline - time.monotonic(), 0))
        if busy := [thread.name for thread in other_threads if thread.is_alive()]:
            message = f"still busy after {timeout:g} s, and left to finish: {', '.join(busy)}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _stage_loop(self, index: int) -> None:
        # All stages wait under one name. Otherwise the least busy ones would crowd the report.
        while self._wait_until("idle stage", partial(self._can_run, index)):
            if not self._run_stage(index):
                return

    def _can_run(self, index: int) -> bool:
        """Return whether the stage at `index` has everything that it needs for its next batch."""
        input_queue = self.stages[index].input_queue
        limit = self._batch_limit if index == 0 else self._next_batch[index - 1]
        return self._next_batch[index] < limit and (input_queue is None or bool(input_queue))

    def _is_finished(self, index: int, number: int) -> bool:
        """Return whether batch `number` has left the stage at `index`, or has failed."""
        return self._next_batch[index] > number or number in self._errors

    def _wait_until(self, name: str, ready: Callable[[], bool]) -> bool:
        """Wait until `ready()`. Return False if the pipeline closes first.

        The wait is recorded as a fence called `name`, but only if it has to block.
        """
        if not (self.closed or ready()):
            with kprof.waiting(name), self._changed:
                while not (self.closed or ready()):
                    self._changed.wait(POLL_SECONDS)
        return not self.closed

    def _run_stage(self, index: int) -> bool:
        """Run the stage at `index` on its next batch. Return False if that raised an error."""
        stage = self.stages[index]
        number = self._next_batch[index]
        operator = stage.operator
        try:
            if index == 0:
                self._steps[number] = Step(number, self._sample_count, self._batch_size)
            step = self._steps[number]
            with kprof.region(operator.name):
                step.data.update(zip(operator.outputs, operator.run(stage, step), strict=True))
            if index == 0:
                self._sample_count += step.size
        except BaseException as error:  # even SystemExit must be raised to the consumer
            with contextlib.suppress(Exception):  # `add_note` fails on a frozen exception
                error.add_note(f"in stage {operator.name!r} of the pipeline, for batch {number}")
            self._errors[number] = error
        with self._changed:
            succeeded = number not in self._errors
            if succeeded:
                self._next_batch[index] += 1
            self._changed.notify_all()
        return succeeded

    def _release(self, step: Step) -> None:
        """Return a batch's buffers to their pools."""
        for stage in self.stages:
            for name, pool in stage.pools.items():
                pool.give_back(step.data[name])
