"""Dask: each task is a region, and the workers' files are copied home while they grow.

worker                                   scheduler        the recording's process
tasks -> file -> outbox -> courier  -->  remote.Relay --> collector -> roster -> inbox -> copy

Only the scheduler needs to be reachable, and it needs no kprof.
"""

import sys
from typing import Any

OUTBOX = "kprof-outbox-"  # begins the name of the folder that a worker records to, and sends home


def loaded() -> Any:
    """Return the module `clients`, or None if no recording has met Dask."""
    return sys.modules.get("kprof.integrations.dask.clients")


def local_workers(client: Any) -> int:
    """Count this process's children that are workers of the client's cluster."""
    if client is None or not (nannies := sys.modules.get("distributed.nanny")):
        return 0
    address = client.scheduler.address
    return sum(
        bool(nanny.is_alive()) and nanny.scheduler_addr == address
        for nanny in list(nannies.Nanny._instances)
    )


def checked(client: Any, awaited: bool) -> Any:
    """Return the module `clients`, or refuse a client that cannot be followed."""
    distributed = sys.modules.get("distributed")
    if not (distributed and isinstance(client, distributed.Client)):
        raise TypeError(
            f"client must be a distributed.Client, not a {type(client).__name__}; "
            "for a cluster or an address, pass Client(it)"
        )
    from kprof.integrations.dask import clients

    clients.check(client, awaited)
    return clients
