"""Subscribing to pyinstrument's sampler on each thread, and passing its samples to the trace.

pyinstrument samples from Python's profile hook (`sys.setprofile`). Only one profiler can hold it.
"""

import atexit
import sys
import threading
from types import FrameType
from typing import Any

from pyinstrument.low_level.stat_profile import get_frame_info
from pyinstrument.stack_sampler import get_stack_sampler

from kprof.common.console import notify
from kprof.core.backend import engine
from kprof.core.options import RecordingOptions
from kprof.integrations.patches import Patches
from kprof.integrations.sampling import headroom
from kprof.integrations.sampling.session import SessionBuilder
from kprof.integrations.sampling.stacks import StackTable, restart_interval
from kprof.tracefile import layout as fmt

_DEEP_STACK_FRAMES = 128  # a sample this deep takes a large part of the sampling interval
_MAX_FRAMES = 256  # of a deeper stack, a sample has only the innermost frames
_FRAMES_TO_SUBSCRIBE = 10  # the stack space that subscribing needs

# The recordings that want samples. A worker saves no pyinstrument session, so its value is None.
_sessions: dict[RecordingOptions, SessionBuilder | None] = {}
_stacks = StackTable()
_patches = Patches()
_thread_state = threading.local()  # `sampler` is the thread's `_ThreadSampler`, if it has one


def start(options: RecordingOptions, worker: bool) -> None:
    """Sample this thread, and the threads that start from now on."""
    if worker and "resource_tracker import main" in " ".join(sys.orig_argv):
        return  # multiprocessing's resource tracker, which only waits
    _sessions[options] = None if worker else SessionBuilder(options.folder, options.token)
    hook = sys.getprofile()
    if hook is not None and not _is_pyinstrument(hook):
        _report_problem(f"another profiler ({_name_of(hook)}) holds Python's profile hook")
        return
    if not _patches:
        headroom.reserve(_patches)
    _sample_this_thread(is_main=True)
    thread_hook = threading.getprofile()
    if thread_hook in (None, _on_thread_start):
        threading.setprofile(_on_thread_start)
    else:
        _report_problem(
            f"another profiler ({_name_of(thread_hook)}) holds the profile hook of new threads"
        )


def stop(options: RecordingOptions) -> None:
    """Save the recording's pyinstrument session, and stop sampling if no other recording does."""
    if options not in _sessions:
        return
    sampler: _ThreadSampler | None = getattr(_thread_state, "sampler", None)
    hook = sys.getprofile()
    if sampler and hook is None:
        _report_problem(
            "Python's profile hook was removed during the run. Another profiler does that, "
            "and so does an exception during a sample, such as Ctrl-C or a RecursionError"
        )
    elif sampler and not _is_pyinstrument(hook):
        _report_problem(
            f"another profiler ({_name_of(hook)}) took Python's profile hook during the run"
        )
    session = _sessions.pop(options)
    if not _sessions:
        if threading.getprofile() is _on_thread_start:
            threading.setprofile(None)
        if sampler:
            sampler.close()  # other threads close theirs at their next sample
        _patches.undo()
    if session:
        session.save(_stacks)


def drop_sessions() -> None:
    """In a forked child, keep sampling, but leave the saving of sessions to the parent."""
    for options in _sessions:
        _sessions[options] = None


class _ThreadSampler:
    """One thread's subscription to pyinstrument. `is_main`: the thread started the recording."""

    def __init__(self, is_main: bool) -> None:
        self._is_main = is_main
        self._was_paused = False
        self._is_closed = False
        self._pyinstrument = get_stack_sampler()
        # Silence its warning about a slow clock, which suggests options that kprof does not have.
        self._pyinstrument.has_warned_about_timing_overhead = True
        # pyinstrument gives this method to its hook when a subscriber is added.
        self._take_full_sample = self._pyinstrument._sample
        vars(self._pyinstrument)["_sample"] = self._take_sample
        self._subscribe()

    def _take_sample(self, frame: FrameType, event: str, argument: Any) -> None:
        """Take a sample as pyinstrument does, but at a cost that does not grow with the depth."""
        try:
            if len(self._pyinstrument.subscribers) == 1 and not self._is_closed and _is_too_deep():
                self._take_innermost_frames(frame, event)
            else:
                self._take_full_sample(frame, event, argument)
        except RecursionError:
            pass  # Python would raise it in the program, and remove the profile hook

    def _take_innermost_frames(self, innermost: FrameType, event: str) -> None:
        if event == "context_changed":
            return
        # On entry to a function, the time so far was spent in its caller.
        frame = innermost.f_back if event == "call" else innermost
        stack: list[str] = []
        while frame and len(stack) < _MAX_FRAMES:
            stack.append(get_frame_info(frame))
            frame = frame.f_back
        stack.append(threading.current_thread().name)
        now = self._pyinstrument._timer()  # type: ignore[no-untyped-call]
        seconds = now - self._pyinstrument.last_profile_time
        self._pyinstrument.last_profile_time = now
        self._on_sample(stack[::-1], seconds, None)

    def _subscribe(self) -> None:
        self._pyinstrument.subscribe(
            self._on_sample, desired_interval=fmt.SAMPLE_INTERVAL_NS / 1e9, use_async_context=False
        )

    def _on_sample(self, stack: list[str], seconds: float, _: object) -> None:
        """Record `stack`, which accounts for the `seconds` since the previous sample."""
        if self._is_closed or not _sessions:
            self.close()
            return
        epoch = engine.live_epoch()
        if not epoch:
            self._was_paused = True
        elif self._was_paused:  # this sample's interval began during the pause, so drop it
            self._was_paused = False
            restart_interval(epoch)
        else:
            stack_id = _stacks.write(stack, self._is_main, epoch)
            for session in filter(None, list(_sessions.values())):
                session.add(stack_id, seconds)
        if len(stack) > _DEEP_STACK_FRAMES and len(self._pyinstrument.subscribers) == 1:
            self._reset_timer()

    def _reset_timer(self) -> None:
        """Time the next interval from now.

        pyinstrument times it from the start of the last sample. If taking a sample lasts as long as
        the interval, every call would be sampled, and the program would hardly run.
        """
        # If the stack is nearly full, fail before unsubscribing and not after.
        _check_stack_space(_FRAMES_TO_SUBSCRIBE)
        self._pyinstrument.unsubscribe(self._on_sample)
        self._subscribe()

    def close(self) -> None:
        """Stop sampling. Call it on the sampled thread."""
        if self._is_closed:  # a sample that is taken during this method calls it again
            return
        self._is_closed = True
        _thread_state.sampler = None
        vars(self._pyinstrument).pop("_sample", None)
        if _is_pyinstrument(sys.getprofile()):
            self._pyinstrument.unsubscribe(self._on_sample)
        else:  # `unsubscribe` would remove the hook of the profiler that holds it now
            self._pyinstrument.subscribers = [
                subscriber
                for subscriber in self._pyinstrument.subscribers
                if subscriber.target != self._on_sample
            ]
            self._pyinstrument.current_sampling_interval = None


def _is_too_deep() -> bool:
    """Whether the program's stack has more than `_MAX_FRAMES` frames below the hook's two."""
    try:
        sys._getframe(_MAX_FRAMES + 2)
    except ValueError:
        return False
    return True


def _check_stack_space(frames: int) -> None:
    """Raise RecursionError unless there is room for `frames` more nested calls."""
    if frames:
        _check_stack_space(frames - 1)


def _sample_this_thread(is_main: bool) -> None:
    if getattr(_thread_state, "sampler", None) is None:
        _thread_state.sampler = _ThreadSampler(is_main)
    restart_interval(engine.live_epoch())


def _on_thread_start(*_: Any) -> None:
    """A new thread's first profile hook, which replaces itself with the sampler."""
    sys.setprofile(None)
    if _sessions:
        _sample_this_thread(is_main=False)


def _is_pyinstrument(hook: object) -> bool:
    return type(hook).__module__.startswith("pyinstrument")


def _name_of(hook: object) -> str:
    named = hook if hasattr(hook, "__qualname__") else type(hook)
    return f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', '')}"


def _report_problem(problem: str) -> None:
    """Say why samples are missing, in a notice now and in the trace for the report."""
    engine.write_meta(fmt.SAMPLING_PROBLEM, problem)
    notify(f"samples are missing, as {problem}.")


@atexit.register
def _stop_at_exit() -> None:
    for options in list(_sessions):
        stop(options)
