"""Which clusters each recording follows: that of its `client`, and of any made while it runs."""

import asyncio
import atexit
import functools
import os
import time
from typing import TYPE_CHECKING, Any

from distributed import Client

from kprof.core import sinks
from kprof.core.notices import notify
from kprof.integrations.dask import OUTBOX, tasks
from kprof.integrations.patches import Patches

if TYPE_CHECKING:
    from kprof.integrations.dask.collector import Collector

_POLL_SECONDS = 0.005

# By recording and scheduler; with the client's event loop, which the scheduler may share.
_collectors: dict[tuple[sinks.RecordingOptions, str], tuple["Collector", object]] = {}


def install(patches: Patches) -> None:
    """Make tasks regions in this process, and follow each client that starts."""
    tasks.attach()
    patches.on_undo(tasks.detach)
    patches.wrap(Client, "_start", _following)


def check(client: Any, awaited: bool) -> None:
    """Refuse a client that cannot be followed, before anything is written."""
    if client.status != "running":
        raise ValueError(f"the Dask client is {client.status}; pass one that is connected")
    if _is_running_on(_loop_of(client)) and not awaited:
        raise TypeError("the Dask client is asynchronous; write `async with kprof.record(...)`")


def follow(target: sinks.RecordingOptions, client: Any) -> None:
    """Return once the cluster's workers record."""
    collector = _collector(target, client)
    while not collector.has_started:
        time.sleep(_POLL_SECONDS)


async def follow_async(target: sinks.RecordingOptions, client: Any) -> None:
    collector = _collector(target, client)
    while not collector.has_started:
        await asyncio.sleep(_POLL_SECONDS)


def finish(target: sinks.RecordingOptions | None = None) -> None:
    """Return once the workers' records are home; by default, those of every recording."""
    for collector, loop in _finishing(target):
        if not _is_running_on(loop):  # there, waiting could stop the cluster itself
            collector.wait()


async def finish_async(target: sinks.RecordingOptions) -> None:
    for collector, _ in _finishing(target):
        while collector.is_alive:
            await asyncio.sleep(_POLL_SECONDS)


def _finishing(target: sinks.RecordingOptions | None) -> list[tuple["Collector", object]]:
    with sinks.lock:
        keys = [key for key in _collectors if target in (None, key[0])]
        found = [_collectors.pop(key) for key in keys]
    for collector, _ in found:
        collector.finish()
    return found


def _collector(target: sinks.RecordingOptions, client: Any) -> "Collector":
    from kprof.integrations.dask.collector import Collector  # needs NumPy

    address = client.scheduler.address
    with sinks.lock:
        known = _collectors.get((target, address))
        if not (known and known[0].is_alive):
            known = Collector(target, client), _loop_of(client)
            _collectors[target, address] = known
        known[0].clients.add(client.id)
    return known[0]


def _following(start: Any) -> Any:
    @functools.wraps(start)
    async def start_and_follow(client: Any, *args: Any, **kwargs: Any) -> Any:
        result = await start(client, *args, **kwargs)
        try:
            if not client.id.startswith("Client-worker-"):  # a task's own, from `get_client`
                for target in sinks.targets():
                    # On a worker, the task may be anyone's, and so may the cluster that it joins.
                    if target.auto and not os.path.basename(target.folder).startswith(OUTBOX):
                        await follow_async(target, client)
        except Exception as error:
            notify(f"cannot follow the Dask client, and goes on without: {error!r}")
        return result

    return start_and_follow


def _loop_of(client: Any) -> object:
    return getattr(client.loop, "asyncio_loop", None)


def _is_running_on(loop: object) -> bool:
    return loop is not None and asyncio._get_running_loop() is loop


atexit.register(finish)  # after Dask's own, so it runs while the clusters are still up
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_collectors.clear)
