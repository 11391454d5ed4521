"""Runs each stage on a thread of its own, a bounded number of batches ahead of the consumer."""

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

#: Seconds after which a wait looks again, since `stop` cannot always wake it.
RECHECK = 0.5


class Executor:
    """Every batch passes the stages in order, so a count for each stage says where all are."""

    def __init__(self, stages: list[Stage], batch_size: int, depth: int) -> None:
        self.stages, self._batch_size, self._depth = stages, batch_size, depth
        self.closed, self.pid = False, os.getpid()
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._steps: dict[int, Step] = {}
        self._errors: dict[int, BaseException] = {}  # by the number of the batch
        self._fed: Counter[str] = Counter()
        self.seek(0, 0)

    def seek(self, batches: int, samples: int) -> None:
        """Go on as if this much had been delivered. Only before `start`."""
        self._first, self._done = batches, [batches] * len(self.stages)
        self._limit, self._samples = batches + self._depth, samples

    def start(self) -> None:
        """Start the threads that are missing, as after a start that failed half way."""
        for index in range(len(self._threads), len(self.stages) if self._depth else 0):
            # Daemons, since a stage that is stuck in a read must not keep the process alive.
            name = f"pipeline {self.stages[index].operator.name}"
            thread = threading.Thread(target=self._work, args=(index,), name=name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def stage(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.operator.name == name)

    def has_input(self, name: str, number: int) -> bool:
        return self._first + self._fed[name] > number

    def feed(self, stage: Stage, batch: Batch) -> None:
        assert stage.fed is not None
        with self._changed:
            stage.fed.append(batch)
            self._fed[stage.operator.name] += 1
            self._changed.notify_all()

    def take(self, number: int) -> Step:
        """Return a finished batch, and let another begin. The one before it is over."""
        if previous := self._steps.pop(number - 1, None):
            self._release(previous)
        with self._changed:
            self._limit = number + 1 + self._depth
            self._changed.notify_all()
        # The wait follows the batch from stage to stage, so each gets the blame for its own part.
        for index, stage in enumerate(self.stages):
            starved = f"starved by {stage.operator.name}"
            is_ours = not (self._depth or self._has_passed(index, number))
            if is_ours and self._wait(starved, partial(self._can_run, index)):
                self._run(index)
            if not self._wait(starved, partial(self._has_passed, index, number)):
                raise RuntimeError("the pipeline is closed")
        if number in self._errors:
            raise self._errors[number]
        return self._steps[number]

    def stop(self) -> None:
        """Never wait for the lock: after a fork, or at exit, its holder may be gone for good."""
        self.closed = True
        if self._changed.acquire(timeout=0.05):
            try:
                self._changed.notify_all()
            finally:
                self._changed.release()

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + min(timeout, threading.TIMEOUT_MAX / 2)
        if others := [each for each in self._threads if each is not threading.current_thread()]:
            with kprof.waiting("close the pipeline"):
                for thread in others:
                    thread.join(max(deadline - time.monotonic(), 0))
        if busy := [thread.name for thread in others if thread.is_alive()]:
            message = f"still busy after {timeout:g} s, and left to finish: {', '.join(busy)}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _work(self, index: int) -> None:
        # One name for all, or the stages that have least to do would fill the report's fences.
        while self._wait("idle stage", partial(self._can_run, index)) and self._run(index):
            pass

    def _can_run(self, index: int) -> bool:
        fed = self.stages[index].fed
        arrived = self._done[index] < (self._done[index - 1] if index else self._limit)
        return arrived and (fed is None or bool(fed))

    def _has_passed(self, index: int, number: int) -> bool:
        return self._done[index] > number or number in self._errors

    def _wait(self, name: str, ready: Callable[[], bool]) -> bool:
        """Return False if the pipeline has closed. Only a real wait is a fence."""
        if not (self.closed or ready()):
            with kprof.waiting(name), self._changed:
                while not (self.closed or ready()):
                    self._changed.wait(RECHECK)
        return not self.closed

    def _run(self, index: int) -> bool:
        stage, number = self.stages[index], self._done[index]
        operator = stage.operator
        try:
            if not index:
                self._steps[number] = Step(number, self._samples, self._batch_size)
            step = self._steps[number]
            with kprof.region(operator.name):
                step.data.update(zip(operator.outputs, operator.run(stage, step), strict=True))
            if not index:
                self._samples += step.size
        except BaseException as error:  # whatever ends a stage, its consumer must hear of it
            with contextlib.suppress(Exception):  # a frozen exception takes no note
                error.add_note(f"in stage {operator.name!r} of the pipeline, for batch {number}")
            self._errors[number] = error
        with self._changed:
            passed = number not in self._errors
            self._done[index] += passed
            self._changed.notify_all()
        return passed

    def _release(self, step: Step) -> None:
        for stage in self.stages:
            for name, pool in stage.pools.items():
                pool.give_back(step.data[name])
