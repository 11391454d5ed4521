"""Samples of the Python stack, which pyinstrument takes, written among the other events."""

import atexit
import contextlib
import os
import sys
import threading
from typing import Any

from pyinstrument.stack_sampler import get_stack_sampler

from kprof.core import sinks
from kprof.core.backend import engine
from kprof.core.notices import notify
from kprof.integrations.sampling.session import SessionLog
from kprof.integrations.sampling.stacks import Stacks, restart
from kprof.tracefile import layout as fmt

_DEEP = 128  # frames; a sample of this many takes a fair part of the interval

_logs: dict[sinks.RecordingOptions, SessionLog | None] = {}  # a worker has none
_stacks = Stacks()
_local = threading.local()


def start(target: sinks.RecordingOptions, worker: bool) -> None:
    """Sample this thread, and those that start from now on."""
    if worker and "resource_tracker import main" in " ".join(sys.orig_argv):
        return  # multiprocessing's own helper, which only waits
    _logs[target] = None if worker else SessionLog(target.folder, target.token)
    if _is_foreign(hook := sys.getprofile()):
        _complain(f"another profiler ({_name_of(hook)}) holds Python's profile hook")
        return
    _subscribe(is_main=True)
    if (hook := threading.getprofile()) in (None, _start_thread):
        threading.setprofile(_start_thread)
    else:
        _complain(f"another profiler ({_name_of(hook)}) holds the profile hook of new threads")


def stop(target: sinks.RecordingOptions) -> None:
    if target not in _logs:
        return
    sampler: _ThreadSampler | None = getattr(_local, "sampler", None)
    if sampler and not _is_pyinstrument(hook := sys.getprofile()):
        _complain(
            f"another profiler ({_name_of(hook)}) took Python's profile hook during the run"
            if hook
            else "Python's profile hook was removed during the run. Another profiler does that, "
            "and so does an exception during a sample, such as Ctrl-C or a RecursionError"
        )
    log = _logs.pop(target)
    if not _logs:
        if threading.getprofile() is _start_thread:
            threading.setprofile(None)
        if sampler:
            sampler.leave()  # other threads do so at their next sample
    if log and log.pid == os.getpid():
        log.save(_stacks)


class _ThreadSampler:
    def __init__(self, is_main: bool) -> None:
        self._is_main = is_main
        self._missed = self._has_left = False
        self._source = get_stack_sampler()
        # Its warning about a slow clock names options that kprof does not have.
        self._source.has_warned_about_timing_overhead = True
        self._join()

    def _join(self) -> None:
        self._source.subscribe(
            self._take, desired_interval=fmt.SAMPLE_INTERVAL_NS / 1e9, use_async_context=False
        )

    def _take(self, stack: list[str], seconds: float, _: object) -> None:
        if self._has_left or not _logs:
            self.leave()
            return
        if not (epoch := engine.live_epoch()):
            self._missed = True
        elif self._missed:  # what it stands for began in a pause
            self._missed = False
            restart(epoch)
        else:
            # Python would raise this in the program, and take the hook away.
            with contextlib.suppress(RecursionError):
                number = _stacks.write(stack, self._is_main, epoch)
                for log in filter(None, list(_logs.values())):
                    log.add(number, seconds)
        if len(stack) > _DEEP and len(self._source.subscribers) == 1:
            self._start_interval_again()

    def _start_interval_again(self) -> None:
        """It runs from a sample's start, so after a slow one every call would be sampled."""
        with contextlib.suppress(RecursionError):
            _descend(10)  # fails now, or else there is room to join again
            self._source.unsubscribe(self._take)
            self._join()

    def leave(self) -> None:
        if self._has_left:  # a sample that falls due in here comes back in here
            return
        self._has_left, _local.sampler = True, None
        if _is_pyinstrument(sys.getprofile()):
            self._source.unsubscribe(self._take)
        else:  # unsubscribing would take the hook from whoever has it now
            self._source.subscribers = [
                one for one in self._source.subscribers if one.target != self._take
            ]
            self._source.current_sampling_interval = None


def _descend(frames: int) -> None:
    if frames:
        _descend(frames - 1)


def _subscribe(is_main: bool) -> None:
    if getattr(_local, "sampler", None) is None:
        _local.sampler = _ThreadSampler(is_main)
    restart(engine.live_epoch())


def _start_thread(*_: Any) -> None:
    """A new thread's first profile function, which puts the sampler in its own place."""
    sys.setprofile(None)
    if _logs:
        _subscribe(is_main=False)


def _is_pyinstrument(hook: object) -> bool:
    return type(hook).__module__.startswith("pyinstrument")


def _is_foreign(hook: object) -> bool:
    return hook is not None and not _is_pyinstrument(hook)


def _name_of(hook: object) -> str:
    named = hook if hasattr(hook, "__qualname__") else type(hook)
    return f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', '')}"


def _complain(problem: str) -> None:
    engine.write_meta(fmt.SAMPLING_PROBLEM, problem)
    notify(f"samples are missing, as {problem}.")


@atexit.register
def _stop_at_exit() -> None:
    for target in list(_logs):
        stop(target)
