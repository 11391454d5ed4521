"""The source for Dask: each task is a region, and workers' trace files are copied to the client.

The files are copied while they grow, and pass through the scheduler. So only the scheduler needs
to be reachable, and it does not need kprof.

    on a worker       tasks.py       wraps each task in a region
                      uploader.py    reads what is new in the files, and sends it
    on the scheduler  remote.py      queues the messages (`Relay`)
    on the client     clients.py     starts a collector for each recording and cluster
                      collector.py   fetches the messages
                      workers.py     keeps each worker's state, and reports missing records
                      receiver.py    writes the copy of a file

This module imports none of those, nor Dask, until the program has imported `distributed`.
"""

import sys
from types import ModuleType
from typing import Any

from kprof.core import sinks
from kprof.core.options import RecordingOptions
from kprof.integrations.base import ImportHooks, LibraryHooks

#: Starts the name of an outbox: the folder that a worker records to, and uploads from.
OUTBOX_PREFIX = "kprof-outbox-"


class DaskSource(LibraryHooks):
    """While a recording with `auto` runs, records the cluster of each client that starts."""

    def wanted(self, options: RecordingOptions) -> bool:
        return options.auto

    def import_hooks(self) -> ImportHooks:
        return {"distributed": self._hook}

    def after_fork(self) -> None:
        if clients := _clients_if_imported():
            clients.forget_collectors()

    def _hook(self, distributed: ModuleType) -> None:
        from kprof.integrations.dask import clients

        with sinks.lock:
            if self.users and not self.patches:
                clients.install(self.patches)


SOURCE = DaskSource()


def check_client(client: Any, can_await: bool) -> None:
    """Raise TypeError or ValueError unless `client`'s cluster can be recorded.

    `can_await` says that the recording is entered by `async with`.
    """
    distributed = sys.modules.get("distributed")
    if not (distributed and isinstance(client, distributed.Client)):
        raise TypeError(
            f"client must be a distributed.Client, not a {type(client).__name__}; "
            "for a cluster or an address, pass Client(it)"
        )
    from kprof.integrations.dask import clients

    clients.check(client, can_await)


def record_cluster(options: RecordingOptions, client: Any) -> None:
    """Add `client`'s cluster to a recording, and wait until its workers are recording."""
    from kprof.integrations.dask import clients

    clients.record_cluster(options, client)


async def record_cluster_async(options: RecordingOptions, client: Any) -> None:
    """Like `record_cluster`, without blocking the event loop."""
    from kprof.integrations.dask import clients

    await clients.record_cluster_async(options, client)


def finish_clusters(options: RecordingOptions) -> None:
    """Stop a recording on all of its clusters, if any, and wait for the workers' last records."""
    if clients := _clients_if_imported():
        clients.finish(options)


async def finish_clusters_async(options: RecordingOptions) -> None:
    """Like `finish_clusters`, without blocking the event loop."""
    if clients := _clients_if_imported():
        await clients.finish_async(options)


def count_local_workers(client: Any) -> int:
    """Count this process's children that are workers of `client`'s cluster, if it is not None."""
    nanny_module = sys.modules.get("distributed.nanny")
    if client is None or nanny_module is None:
        return 0
    address = client.scheduler.address
    return sum(
        bool(nanny.is_alive()) and nanny.scheduler_addr == address
        for nanny in list(nanny_module.Nanny._instances)
    )


def _clients_if_imported() -> Any:
    """Return the module `clients`, or None if no recording has needed it."""
    return sys.modules.get("kprof.integrations.dask.clients")
