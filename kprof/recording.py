"""`record()`, and the `Recording` that it returns."""

import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from kprof.core import sinks
from kprof.core.options import DEFAULT_MAX_SIZE, DEFAULT_RATE, RecordingOptions, from_keywords
from kprof.integrations import cells, dask, pools
from kprof.runtime import lifecycle
from kprof.tracefile.directory import folder, staging
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.errors import TraceError

if TYPE_CHECKING:
    from pathlib import Path

    from kprof.trace import Summary, Trace


# Parents of every version pickle a call to `kprof.recording._accept`, so this name must stay.
_accept = lifecycle.accept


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
        **later_options: Any,
    ) -> None:
        """The arguments are those of `record`. Callers rely on the order of the first eight.

        Any option that is added to `record` arrives in `later_options`, and needs no change here.
        """
        self._folder = None if path is None else os.path.abspath(os.fsdecode(path))
        self._requested = from_keywords(
            {
                "auto": auto,
                "max_size": max_size,
                "memory": memory,
                "sample": sample,
                "local_dir": local_dir,
                **later_options,
            }
        )
        self._force = force
        self._is_temporary = path is None
        self._client = client
        self._cell_title: str | None = None  # of the notebook's cell in which it started
        # Once started: the requested options, with the folder and the token filled in.
        self._options: RecordingOptions | None = None
        # What remains to do once it stops: gathering the staged files, and finishing the trace.
        self._after_stop: list[Callable[[], None]] = []

    def __enter__(self) -> Self:
        if self._client is not None:
            dask.check_client(self._client, can_await=False)
        options = self._start()
        try:
            if self._client is not None:
                dask.record_cluster(options, self._client)
        except BaseException:
            self.__exit__()
            raise
        return self

    async def __aenter__(self) -> Self:
        if self._client is not None:
            dask.check_client(self._client, can_await=True)
        options = self._start()
        try:
            if self._client is not None:
                await dask.record_cluster_async(options, self._client)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self._options is not None:
                dask.finish_clusters(self._options)
        finally:
            self._stop()

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self._options is not None:
                await dask.finish_clusters_async(self._options)
        finally:
            self.__exit__()

    def _start(self) -> RecordingOptions:
        """Claim the trace's folder, and start recording in this process."""
        if self._options is not None:
            raise RuntimeError("a recording runs only once; call kprof.record() again")
        if self._folder is None:
            import tempfile

            self._folder = tempfile.mkdtemp(prefix="kprof-", suffix=".kprof")
            weakref.finalize(self, _remove_temporary_trace, self._folder, os.getpid())
        claim = Claim(self._folder, self._force, "pass force=True to replace it")
        options = self._requested._replace(
            folder=claim.folder, claim=claim.rank, token=lifecycle.new_token()
        )
        try:
            if stage := staging.begin(claim.folder, claim.rank, options.local_dir):
                claim.stage = stage
                options = options._replace(stage=stage.path)
            sinks.calibrate(options.write_folder, options.memory)
            lifecycle.start(options, worker=False)
        except TraceError:
            claim.release()
            raise
        finally:
            claim.unlock()  # from here on, this process's open trace file shows that it is running
        self._options = options
        self._cell_title = cells.running_cell_title()
        if stage:
            self._after_stop.append(lifecycle.gather_at_exit(stage))
        # A temporary trace is read on this machine, so it needs no saved symbols.
        needs_finishing = options.sample or not self._is_temporary
        if needs_finishing and (finish := lifecycle.finish_at_exit(options)):
            self._after_stop.append(finish)
        # Workers of a `multiprocessing.Pool` that is already running cannot join.
        unrecorded = pools.count_unreachable_workers() - dask.count_local_workers(self._client)
        pools.note_unrecorded_workers(options.token, unrecorded)
        return options

    def _stop(self) -> None:
        """Stop recording in this process, and complete the trace. It is safe to call this twice."""
        if self._options in sinks.open_recordings():
            lifecycle.stop(self._options)
        for callback in self._after_stop:
            # A forked child must leave these to its parent, and its `after_exit` has been cleared.
            if callback in sinks.after_exit:
                callback()
                sinks.after_exit.remove(callback)

    @property
    def path(self) -> "Path":
        """The trace's folder. A temporary one lasts as long as this object."""
        from pathlib import Path

        if self._options is None:
            raise RuntimeError("nothing is recorded yet; use `with kprof.record() as recording:`")
        return Path(self._options.folder)

    def trace(self) -> "Trace":
        """Open what has been recorded so far."""
        from kprof.trace import Trace

        trace = Trace(self.path)
        trace._owner = self  # keeps a temporary trace from being removed
        trace._title = self._cell_title
        return trace

    def summary(
        self,
        *,
        within: str | None = None,
        skip_first: int = 0,
        from_ns: int | None = None,
        to_ns: int | None = None,
    ) -> "Summary":
        """Analyse what has been recorded so far. The keywords are those of `Trace.summary`."""
        return self.trace().summary(
            within=within, skip_first=skip_first, from_ns=from_ns, to_ns=to_ns
        )

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Show the summary in a notebook."""
        from kprof.report.html.inline import Display

        if self._options is None:
            return {}
        return Display(self.summary()._data, title=self._cell_title)._repr_mimebundle_()


def record(
    path: str | os.PathLike[str] | None = None,
    *,
    auto: bool = True,
    memory: bool = False,
    sample: bool = False,
    lines: bool = False,
    rate: int = DEFAULT_RATE,
    recompile: bool = False,
    only: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    force: bool = False,
    max_size: int | str = DEFAULT_MAX_SIZE,
    totals_only: bool = False,
    local_dir: str | os.PathLike[str] | None = None,
    client: Any = None,
) -> Recording:
    """Record a `with` block, and the workers that it starts.

    Args:
        path: The trace's folder. By default, a temporary one that lasts as long as the result.
        auto: Also record calls into numba, its compilations, Kokkos's kernels and Dask's tasks.
        memory: Record the arrays that NumPy and numba allocate.
        sample: Sample Python's call stack, to find the functions that take the time.
        lines: Sample the lines of Python and compiled code, as `kprof run` does by default.
        rate: The samples of lines for each second of a thread's CPU time.
        recompile: Compile numba's cached functions again, into a separate cache, for their lines.
        only: Record only the spans and marks whose names match this glob, or one of these.
        exclude: Do not record those whose names match. What runs inside them is still recorded.
        force: Replace an earlier trace at `path`.
        max_size: The size limit for each process's trace file, in bytes or as text such as "500M".
            At the limit, the oldest events leave the timeline, but stay in the totals.
        totals_only: Keep exact totals but no timeline, so that the trace stays small.
        local_dir: A folder on this host to record under, until the block ends. By default, one is
            chosen if `path` is on a network file system; "off" prevents that.
        client: A Dask client whose workers are recorded too. If it is asynchronous, use
            `async with`.
    """
    return Recording(**locals())  # passes every argument on, by name


def _remove_temporary_trace(path: str, owner_pid: int) -> None:
    """Remove a trace and its staging folders, unless this process is a fork of its owner."""
    if os.getpid() == owner_pid:
        import shutil

        with contextlib.suppress(TraceError):
            for stage in folder.scan(path).stages:
                stage.discard()
        shutil.rmtree(path, ignore_errors=True)
