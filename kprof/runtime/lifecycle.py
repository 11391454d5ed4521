"""Starting and stopping this process's part in a recording: its own, or one that it joins."""

import functools
import os
from collections.abc import Callable
from typing import Any

from kprof import integrations
from kprof.core import sinks
from kprof.core.backend import announce_fallback
from kprof.core.notices import notify
from kprof.core.sinks import RecordingOptions
from kprof.integrations import arrays, pools
from kprof.integrations.imports import when_imported
from kprof.tracefile.directory import staging
from kprof.tracefile.errors import TraceError

starters: dict[RecordingOptions, int] = {}  # the pid of the process whose own recording it is
_accepted = ""  # the last description of a parent's recordings


def gather_at_exit(stage: staging.Stage) -> Callable[[], None]:
    sinks.after_exit.append(functools.partial(_gather, stage))
    return sinks.after_exit[-1]


def _gather(stage: staging.Stage) -> None:
    try:
        stage.gather()
    except TraceError as error:
        notify(str(error))


def join(description: str, as_rank: bool = False) -> None:
    """Write to the recordings described, and to no others but this process's own."""
    global _accepted
    _accepted = description
    wanted, paused = sinks.adopt(description)
    if as_rank:  # which is a main process, with samples and workers of its own
        wanted = [target._replace(token=new_token()) for target in wanted]
    for target in sinks.targets():
        if target not in wanted and starters.get(target) != os.getpid():
            stop(target)
    sinks.set_paused(paused)
    for target in wanted:
        if target not in sinks.targets():
            start(target, worker=not as_rank)


def start(target: RecordingOptions, worker: bool) -> None:
    announce_fallback()
    if target.auto:
        integrations.attach()  # first, so that the recording does not include it
    if target.memory:
        arrays.attach()
    if target.sample:
        from kprof.integrations import sampling
    try:
        sinks.start(target, worker)
    except BaseException:
        if target.memory:
            arrays.detach()
        if target.auto:
            integrations.detach()
        raise
    if not worker:
        starters[target] = os.getpid()
        integrations.note_versions()
    when_imported("multiprocessing.process", _follow_into_workers)
    pools.follow(_Invitation)
    if target.sample:
        sampling.start(target, worker)


def stop(target: RecordingOptions) -> None:
    if target.sample:
        from kprof.integrations import sampling

        sampling.stop(target)
    sinks.stop(target)
    starters.pop(target, None)
    if target.memory:
        arrays.detach()
    if target.auto:
        integrations.detach()
    if not sinks.targets():
        when_imported("multiprocessing.process", None)
        pools.follow(None)


class _Invitation:
    """Pickled with each new worker or executor's task. The worker joins as it unpickles that.

    The environment is not enough: a fork server keeps the one that it started with.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        # An expression, not a reference to `accept`: the worker's Python may lack kprof.
        call = f"__import__('kprof.recording').recording._accept({sinks.describe()!r})"
        return eval, (f"__import__('importlib.util').util.find_spec('kprof') and {call}", {})


def accept(description: str) -> _Invitation:
    try:
        if description != _accepted:
            join(description)
    except Exception as error:  # else the worker would die, and its executor break
        notify(f"not recording: {error}")
    return _Invitation()


def _accept_by_fork() -> None:
    """A forked worker has joined already, so its first task must not undo its own `pause()`."""
    global _accepted
    _accepted = sinks.describe()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_accept_by_fork)


def _follow_into_workers(process_module: Any) -> None:
    process_module.current_process()._config["kprof"] = _Invitation()


def new_token() -> str:
    return os.urandom(4).hex()
