"""`record()`, and the `Recording` that it returns."""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from kprof.core import sinks
from kprof.core.backend import engine
from kprof.core.options import DEFAULT_MAX_SIZE, parse_size
from kprof.core.sinks import RecordingOptions
from kprof.integrations import dask, pools
from kprof.runtime import lifecycle
from kprof.tracefile.directory import folder, staging
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.errors import TraceError

if TYPE_CHECKING:
    from pathlib import Path

    from kprof.trace import Summary, Trace


_accept = lifecycle.accept  # where the invitation of a parent of any version looks for it


class Recording:
    """What `record` returns. It records inside its `with` block, and can be read afterwards."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        auto: bool,
        force: bool,
        max_size: int,
        memory: bool = False,
        sample: bool = False,
        local_dir: str | os.PathLike[str] | None = None,
        client: Any = None,
    ) -> None:
        self._folder = None if path is None else os.path.abspath(os.fsdecode(path))
        self._auto, self._force, self._max_size = auto, force, max_size
        self._extras = bool(memory), bool(sample)
        self._local_dir = staging.choice(local_dir)
        self._target: RecordingOptions | None = None
        self._gather: Callable[[], None] | None = None
        self._client = client

    def __enter__(self) -> Self:
        clients = None if self._client is None else dask.checked(self._client, awaited=False)
        target = self._begin()
        try:
            if clients:
                clients.follow(target, self._client)
        except BaseException:
            self.__exit__()
            raise
        return self

    async def __aenter__(self) -> Self:
        clients = None if self._client is None else dask.checked(self._client, awaited=True)
        target = self._begin()
        try:
            if clients:
                await clients.follow_async(target, self._client)
        except BaseException:
            self.__exit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self._target and (clients := dask.loaded()):
                await clients.finish_async(self._target)
        finally:
            self.__exit__()

    def _begin(self) -> RecordingOptions:
        if self._target is not None:
            raise RuntimeError("a recording runs only once; call kprof.record() again")
        if self._folder is None:
            import tempfile

            self._folder = tempfile.mkdtemp(prefix="kprof-", suffix=".kprof")
            weakref.finalize(self, _remove_temporary, self._folder, os.getpid())
        claim = Claim(self._folder, self._force, "pass force=True to replace it")
        target = RecordingOptions(
            claim.folder,
            self._auto,
            self._max_size,
            claim.rank,
            lifecycle.new_token(),
            *self._extras,
        )
        try:
            if stage := staging.begin(claim.folder, claim.rank, self._local_dir):
                claim.stage, target = stage, target._replace(stage=stage.path)
            sinks.calibrate(target.place, target.memory)
            lifecycle.start(target, worker=False)
        except TraceError:
            claim.release()
            raise
        self._target, self._gather = target, stage and lifecycle.gather_at_exit(stage)
        if (running := pools.out_of_reach() - dask.local_workers(self._client)) > 0:
            engine.write_meta(f"earlier-workers:{target.token}", str(running))
        return target

    def __exit__(self, *exception: object) -> None:
        try:
            if self._target and (clients := dask.loaded()):
                clients.finish(self._target)
        finally:
            self._end()

    def _end(self) -> None:
        if self._target in sinks.targets():
            lifecycle.stop(self._target)
        if self._gather and self._gather in sinks.after_exit:  # which it is not in a forked child
            self._gather()
            sinks.after_exit.remove(self._gather)

    @property
    def path(self) -> "Path":
        """The trace's folder. A temporary one lasts as long as this object."""
        from pathlib import Path

        if self._target is None:
            raise RuntimeError("nothing is recorded yet; use `with kprof.record() as recording:`")
        return Path(self._target.folder)

    def trace(self) -> "Trace":
        """Open what has been recorded so far."""
        from kprof.trace import Trace

        trace = Trace(self.path)
        trace._owner = self
        return trace

    def summary(self, *, within: str | None = None, skip_first: int = 0) -> "Summary":
        """Analyse what has been recorded so far. The keywords are those of `Trace.summary`."""
        return self.trace().summary(within=within, skip_first=skip_first)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        from kprof.report.html.inline import Display

        return {} if self._target is None else Display(self.summary()._data)._repr_mimebundle_()


def record(
    path: str | os.PathLike[str] | None = None,
    *,
    auto: bool = True,
    memory: bool = False,
    sample: bool = False,
    force: bool = False,
    max_size: int | str = DEFAULT_MAX_SIZE,
    local_dir: str | os.PathLike[str] | None = None,
    client: Any = None,
) -> Recording:
    """Record a `with` block, and the workers that it starts, to the folder `path`.

    `auto` also records calls into numba and its compilations. `memory` records the arrays that
    NumPy and numba allocate. `sample` finds the Python functions that spent the time. `force`
    replaces an earlier trace at `path`. Past `max_size` bytes in a process, events are counted but
    not kept. `local_dir` is a folder on this host to record under, until the block ends; by default
    one is chosen if `path` is on a network file system, and "off" forbids that. `client` is a Dask
    client whose workers are recorded too; for an asynchronous one, write `async with`.
    """
    return Recording(path, auto, force, parse_size(max_size), memory, sample, local_dir, client)


def _remove_temporary(path: str, owner: int) -> None:
    if os.getpid() == owner:
        import shutil

        with contextlib.suppress(TraceError):
            for stage in folder.scan(path).stages:
                stage.discard()
        shutil.rmtree(path, ignore_errors=True)
