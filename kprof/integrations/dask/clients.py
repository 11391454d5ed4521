"""Starting and finishing a collector for each cluster that a recording includes.

A recording includes the cluster of the `client` that `record()` was given and, with `auto`, that of
every client that starts while it runs.
"""

import asyncio
import atexit
import functools
import os
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from distributed import Client

from kprof.common.console import notify
from kprof.core import sinks
from kprof.core.options import RecordingOptions
from kprof.integrations.dask import OUTBOX_PREFIX, tasks
from kprof.integrations.patches import Patches

if TYPE_CHECKING:
    from kprof.integrations.dask.collector import Collector

_POLL_SECONDS = 0.005


class _Cluster(NamedTuple):
    collector: "Collector"
    client_loop: object  # the client's event loop, on which the scheduler may be running too


_clusters: dict[tuple[RecordingOptions, str], _Cluster] = {}  # by recording and scheduler's address


def install(patches: Patches) -> None:
    """Make each task in this process a region, and record the cluster of each new client."""
    tasks.attach()
    patches.on_undo(tasks.detach)
    patches.wrap(Client, "_start", _wrap_client_start)


def check(client: Any, can_await: bool) -> None:
    """Raise an error if `client` is not connected, or if waiting for it would block its loop."""
    if client.status != "running":
        raise ValueError(f"the Dask client is {client.status}; pass one that is connected")
    if _is_running_on(_loop_of(client)) and not can_await:
        raise TypeError("the Dask client is asynchronous; write `async with kprof.record(...)`")


def record_cluster(options: RecordingOptions, client: Any) -> None:
    """Add `client`'s cluster to a recording, and wait until its workers are recording."""
    collector = _collector_for(options, client)
    while not collector.has_started:
        time.sleep(_POLL_SECONDS)


async def record_cluster_async(options: RecordingOptions, client: Any) -> None:
    """Like `record_cluster`, without blocking the event loop."""
    collector = _collector_for(options, client)
    while not collector.has_started:
        await asyncio.sleep(_POLL_SECONDS)


def finish(options: RecordingOptions | None = None) -> None:
    """Stop a recording (by default, all) on its clusters, and wait for the last records."""
    for cluster in _request_finish(options):
        if not _is_running_on(cluster.client_loop):  # blocking that loop could block the cluster
            cluster.collector.wait()


async def finish_async(options: RecordingOptions) -> None:
    """Like `finish`, without blocking the event loop."""
    for cluster in _request_finish(options):
        while cluster.collector.is_alive:
            await asyncio.sleep(_POLL_SECONDS)


def forget_collectors() -> None:
    """Call this in a forked child, which does not have the collectors' threads."""
    _clusters.clear()


def _request_finish(options: RecordingOptions | None) -> list[_Cluster]:
    """Tell the collectors of a recording, or of all, to finish. Return their clusters."""
    with sinks.lock:
        keys = [key for key in _clusters if options is None or key[0] == options]
        clusters = [_clusters.pop(key) for key in keys]
    for cluster in clusters:
        cluster.collector.finish()
    return clusters


def _collector_for(options: RecordingOptions, client: Any) -> "Collector":
    """Return the collector for a recording and `client`'s cluster, starting one if necessary."""
    from kprof.integrations.dask.collector import Collector  # imports NumPy

    key = options, client.scheduler.address
    with sinks.lock:
        cluster = _clusters.get(key)
        if cluster is None or not cluster.collector.is_alive:
            cluster = _clusters[key] = _Cluster(Collector(options, client), _loop_of(client))
        cluster.collector.client_ids.add(client.id)
    return cluster.collector


def _wrap_client_start(start: Any) -> Any:
    @functools.wraps(start)
    async def start_and_record(client: Any, *args: Any, **kwargs: Any) -> Any:
        result = await start(client, *args, **kwargs)
        try:
            if not client.id.startswith("Client-worker-"):  # as a task's `get_client()` makes
                for options in sinks.inherited_recordings():
                    if options.auto and not _is_outbox(options.folder):
                        await record_cluster_async(options, client)
        except Exception as error:
            notify(f"the cluster of this Dask client is not recorded: {error!r}")
        return result

    return start_and_record


def _is_outbox(folder: str) -> bool:
    """Return whether `folder` is a worker's outbox.

    Such a worker may run other users' tasks, so a cluster that a task connects to is not recorded.
    """
    return os.path.basename(folder).startswith(OUTBOX_PREFIX)


def _loop_of(client: Any) -> object:
    return getattr(client.loop, "asyncio_loop", None)


def _is_running_on(loop: object) -> bool:
    return loop is not None and asyncio._get_running_loop() is loop


# Registered after Dask's own exit handlers, so it runs before they shut the clusters down.
atexit.register(finish)
