"""Reading trace files on the workers of a Dask cluster.

Every worker must see the files at the same paths as the client, and must run the same kprof.
"""

import contextlib
import os
import pickle
import queue
import time
from collections.abc import Iterator, Sequence
from typing import Any

from kprof.analysis.parallel.map_reduce import (
    ClusterError,
    PartialResult,
    ReadFiles,
    Task,
    read_files,
)
from kprof.analysis.parallel.shards import build, split_into_shards
from kprof.tracefile.errors import ReadError, TraceError
from kprof.tracefile.header import read_header
from kprof.tracefile.read.duplicates import identity_of, length_of
from kprof.tracefile.read.reader import ProgressCallback

CONNECT_TIMEOUT_SECONDS = 10
# How long to wait while there is no worker. An adaptive cluster starts some when it gets tasks.
NO_WORKERS_TIMEOUT_SECONDS = 60
_SHARDS_PER_THREAD = 8
_MIN_SHARDS = 64
_OR_READ_LOCALLY = "or leave out the scheduler to read the trace on this machine"

# Each Dask task calls `eval` on this expression, with `wanted` and `shard` as its globals. It gives
# (outcome, value, the worker's address); see `_result_of`.
#
# It is text because a function would have to be unpickled by the scheduler, which need not have
# kprof, and by a worker that may have no kprof or another version, and must be able to report that.
# `find` raises if a module's parent package is missing, as `kprof.analysis.parallel` is in older
# versions, so each level is looked up in turn. A worker without `shards.build` can report only its
# version number, so keep that function where it is.
_TASK_EXPRESSION = """(lambda find, load: (
    ("no kprof", "") if not find("kprof")
    else ("version", load("kprof").__version__) if not (
        find("kprof.analysis")
        and find("kprof.analysis.parallel")
        and find("kprof.analysis.parallel.shards")
    )
    else ("version", other) if (other := load("kprof.analysis.parallel.shards").build()) != wanted
    else load("kprof.analysis.parallel.dask").serve(shard)
) + (load("distributed").get_worker().address,))(
    __import__("importlib.util").util.find_spec, __import__("importlib").import_module
)"""


@contextlib.contextmanager
def connected(scheduler: Any) -> Iterator[ReadFiles]:
    """Connect to a Dask cluster, and yield a function that reads files on it.

    `scheduler` is an address, the path of a scheduler file, or a client. A client is left open.
    """
    try:
        import distributed
    except ImportError:
        raise ClusterError("a scheduler needs Dask; pip install 'dask[distributed]'") from None
    with contextlib.ExitStack() as stack:
        if isinstance(scheduler, distributed.Client):
            client = scheduler
        elif isinstance(scheduler, str | os.PathLike):
            client = stack.enter_context(_connect(distributed, os.fsdecode(scheduler)))
        else:
            raise TypeError(f"scheduler must be an address or a Dask client, not {scheduler!r}")
        yield lambda tasks, on_progress: _read_on_cluster(client, tasks, on_progress)


def _connect(distributed: Any, address: str) -> Any:
    """Return a new client for an address or a scheduler file. Raises `ClusterError` on failure."""
    is_file = address.endswith(".json") or os.path.isfile(address)
    if is_file and not os.path.isfile(address):  # Dask would wait for it for ever
        raise ClusterError(f"there is no scheduler file {address}; check its path")
    if not (is_file or address.rpartition(":")[0]):  # Dask would start a local cluster
        raise ClusterError(f"{address!r} is not a scheduler address; give one like tcp://HOST:8786")
    try:
        where = {"scheduler_file" if is_file else "address": address}
        return distributed.Client(**where, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except Exception as error:
        raise ClusterError(
            f"cannot reach a Dask scheduler at {address} ({_first_line(error)}); check it, "
            + _OR_READ_LOCALLY
        ) from None


def _read_on_cluster(
    client: Any, tasks: Sequence[Task], on_progress: ProgressCallback | None
) -> PartialResult:
    """Submit the files in shards, and merge the results as they arrive."""
    result = PartialResult()
    pending: dict[Any, list[Task]] = {}
    try:
        threads = sum(client.nthreads().values())
        for shard in split_into_shards(tasks, max(threads * _SHARDS_PER_THREAD, _MIN_SHARDS)):
            values = {"wanted": build(), "shard": pickle.dumps(list(map(_task_for_worker, shard)))}
            key = f"kprof-read-{os.urandom(8).hex()}"
            pending[client.submit(eval, _TASK_EXPRESSION, values, key=key)] = shard
        for future in _as_completed(client, list(pending)):
            shard = pending.pop(future)
            result.merge(_result_of(shard, *future.result()))
            future.release()
            if on_progress:
                on_progress(sum(task.process.header.size for task in shard))
    except ClusterError:
        raise
    except Exception as error:
        message = (
            f"the Dask cluster failed ({_first_line(error)}); see its logs, {_OR_READ_LOCALLY}"
        )
        raise ClusterError(message) from error
    finally:
        for future in pending:
            future.release()
    return result


def _as_completed(client: Any, futures: list[Any]) -> Iterator[Any]:
    """Yield futures as they finish. Raises `ClusterError` if there are no workers for too long.

    Dask's own functions for this either need a default client, or wait for ever.
    """
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(finished.put)
    remaining = len(futures)
    last_saw_workers = time.monotonic()
    while remaining:
        try:
            yield finished.get(timeout=1)
            remaining -= 1
            last_saw_workers = time.monotonic()
        except queue.Empty:
            if client.nthreads():
                last_saw_workers = time.monotonic()
            elif time.monotonic() - last_saw_workers > NO_WORKERS_TIMEOUT_SECONDS:
                raise ClusterError(
                    f"the Dask cluster has had no workers for {NO_WORKERS_TIMEOUT_SECONDS} s; "
                    f"start some, {_OR_READ_LOCALLY}"
                ) from None


def _task_for_worker(task: Task) -> tuple[Task, int]:
    """Return the task with an absolute path, and the file's size as the client sees it."""
    path = os.path.abspath(task.process.path)
    return task._replace(process=task.process._replace(path=path)), length_of(path)


def serve(shard: bytes) -> tuple[str, Any]:
    """On a worker, read a pickled shard, if its files are the same as those that the client saw.

    Returns ("read", the pickled result), or ("unseen", (the process's index, the problem)).
    """
    files: list[tuple[Task, int]] = pickle.loads(shard)
    for task, length in files:
        if problem := _check_same_file(task, length):
            return "unseen", (task.process_index, problem)
    return "read", pickle.dumps(read_files([task for task, _ in files]))


def _check_same_file(task: Task, min_length: int) -> str | None:
    """Say how the file on this machine differs from the one in `task`, or return None."""
    path = task.process.path
    try:
        if identity_of(read_header(path)) != identity_of(task.process.header):
            return f"its {path} is from another run"
    except ReadError as error:
        return error.problem
    except TraceError as error:
        return str(error)
    return f"its {path} is shorter" if length_of(path) < min_length else None


def _result_of(shard: list[Task], outcome: str, value: Any, worker: str) -> PartialResult:
    """Return the result in a worker's answer. Raises `ClusterError` if the worker refused."""
    if outcome == "read":
        result: PartialResult = pickle.loads(value)
        return result
    if outcome == "unseen":
        index, problem = value
        if any(task.process_index == index and _check_same_file(task, 0) for task in shard):
            return read_files(shard)  # the client has lost the file too, so report it as damage
        raise ClusterError(
            f"the Dask worker {worker} does not see the trace ({problem}); put it on a file system "
            f"that every worker has at the same path, {_OR_READ_LOCALLY}"
        )
    installed = f"kprof {value}" if value else "no kprof"
    raise ClusterError(
        f"the Dask worker {worker} has {installed}, but this process has kprof {build()}; install "
        f"the same build on every worker and restart them, {_OR_READ_LOCALLY}"
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
