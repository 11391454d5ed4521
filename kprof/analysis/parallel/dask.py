"""Reading files on the workers of a Dask cluster, which must see them and have this kprof."""

import contextlib
import os
import pickle
import queue
import time
from collections.abc import Iterator, Sequence
from typing import Any

from kprof.analysis.parallel.map_reduce import ClusterError, PartialResult, Read, Task, read_files
from kprof.analysis.parallel.shards import build, lots_of
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import read_header
from kprof.tracefile.read.discover import identity_of, length_of
from kprof.tracefile.read.reader import Advance

CONNECT_SECONDS = 10
PATIENCE_SECONDS = 60  # with no worker at all; an adaptive cluster starts some when it gets tasks
_LOTS_EACH, _FEWEST_LOTS = 8, 64
_INSTEAD = "or read here, with no scheduler"

# A task is this text, given to `eval`. A function would have to be unpickled by the scheduler,
# which need not have kprof, and by a worker that has none or another, which must be able to say so.
# Later versions keep `build`, so that this one can name them.
_TASK = """(lambda find, load: (
    ("no kprof", "") if not find("kprof")
    else ("version", load("kprof").__version__) if not find("kprof.analysis.parallel.shards")
    else ("version", other) if (other := load("kprof.analysis.parallel.shards").build()) != wanted
    else load("kprof.analysis.parallel.dask").serve(lot)
) + (load("distributed").get_worker().address,))(
    __import__("importlib.util").util.find_spec, __import__("importlib").import_module
)"""


@contextlib.contextmanager
def connected(scheduler: Any) -> Iterator[Read]:
    """Take an address, the path of a scheduler file, or a client, which is left open."""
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
        yield lambda tasks, advance: _read(client, tasks, advance)


def _connect(distributed: Any, address: str) -> Any:
    is_file = address.endswith(".json") or os.path.isfile(address)
    if is_file and not os.path.isfile(address):  # Dask would wait for it for ever
        raise ClusterError(f"there is no scheduler file {address}; check its path")
    if not (is_file or address.rpartition(":")[0]):  # with none, Dask would start a cluster
        raise ClusterError(f"{address!r} is no scheduler's address; give one like tcp://HOST:8786")
    try:
        where = {"scheduler_file" if is_file else "address": address}
        return distributed.Client(**where, timeout=CONNECT_SECONDS, set_as_default=False)
    except Exception as error:
        raise ClusterError(
            f"cannot reach a Dask scheduler at {address} ({_first_line(error)}); check it, "
            + _INSTEAD
        ) from None


def _read(client: Any, tasks: Sequence[Task], advance: Advance | None) -> PartialResult:
    result = PartialResult()
    pending: dict[Any, list[Task]] = {}
    try:
        threads = sum(client.nthreads().values())
        for lot in lots_of(tasks, max(threads * _LOTS_EACH, _FEWEST_LOTS)):
            values = {"wanted": build(), "lot": pickle.dumps(list(map(_for_a_worker, lot)))}
            key = f"kprof-read-{os.urandom(8).hex()}"
            pending[client.submit(eval, _TASK, values, key=key)] = lot
        for future in _as_they_finish(client, list(pending)):
            lot = pending.pop(future)
            result.merge(_partial_of(lot, *future.result()))
            future.release()
            if advance:
                advance(sum(task.process.header.size for task in lot))
    except ClusterError:
        raise
    except Exception as error:
        message = f"the Dask cluster failed ({_first_line(error)}); see its logs, {_INSTEAD}"
        raise ClusterError(message) from error
    finally:
        for future in pending:
            future.release()
    return result


def _as_they_finish(client: Any, futures: list[Any]) -> Iterator[Any]:
    """Dask's own ways of waiting need a default client, or never give up on a cluster."""
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(finished.put)
    left, staffed = len(futures), time.monotonic()
    while left:
        try:
            yield finished.get(timeout=1)
            left, staffed = left - 1, time.monotonic()
        except queue.Empty:
            if client.nthreads():
                staffed = time.monotonic()
            elif time.monotonic() - staffed > PATIENCE_SECONDS:
                raise ClusterError(
                    f"the Dask cluster has had no workers for {PATIENCE_SECONDS} s; start some, "
                    + _INSTEAD
                ) from None


def _for_a_worker(task: Task) -> tuple[Task, int]:
    path = os.path.abspath(task.process.path)
    return task._replace(process=task.process._replace(path=path)), length_of(path)


def serve(lot: bytes) -> tuple[str, Any]:
    """On a worker: read a lot, if its files are those that the client saw."""
    files: list[tuple[Task, int]] = pickle.loads(lot)
    for task, length in files:
        if why := _unseen(task, length):
            return "unseen", (task.place, why)
    return "read", pickle.dumps(read_files([task for task, _ in files]))


def _unseen(task: Task, length: int) -> str | None:
    path = task.process.path
    try:
        if identity_of(read_header(path)) != identity_of(task.process.header):
            return f"{path} is another run's there"
    except TraceError as error:
        return str(error).partition("; ")[0]
    return f"{path} is shorter there" if length_of(path) < length else None


def _partial_of(lot: list[Task], outcome: str, value: Any, worker: str) -> PartialResult:
    if outcome == "read":
        partial: PartialResult = pickle.loads(value)
        return partial
    if outcome == "unseen":
        place, why = value
        if any(task.place == place and _unseen(task, 0) for task in lot):
            return read_files(lot)  # it has gone here too, so it is a loss like any other
        raise ClusterError(
            f"the Dask worker {worker} does not see the trace ({why}); put it on a file system "
            f"that every worker has at the same path, {_INSTEAD}"
        )
    theirs = f"kprof {value}" if value else "no kprof"
    raise ClusterError(
        f"the Dask worker {worker} has {theirs}, and this is {build()}; install this one on every "
        f"worker and restart them, {_INSTEAD}"
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
