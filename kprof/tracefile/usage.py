"""A process's resource usage, which is kept up to date in the last bytes of its file's header."""

import zlib
from typing import NamedTuple

from kprof.tracefile import layout as fmt

UNKNOWN = -1


class Usage(NamedTuple):
    """What a process has used since its recording began, and the cores that it may use."""

    time_ns: int  # when this was measured, on the process's clock
    cpu_ns: int
    wait_ns: int  # in which a thread could run but had no core, summed over threads; or UNKNOWN
    # The longest wait of any one thread in each interval between measurements, summed. It estimates
    # the wall time that the process lost.
    delay_ns: int
    busy_threads: int  # the mean number of threads that wanted a core, while any waited for one
    # The peak resident memory is between these two. They are 0 if it is unknown.
    max_rss_bytes: int
    max_rss_bound_bytes: int
    machine_cores: int
    quota_millicores: int  # its control group's CPU quota, or 0 if it has none
    throttled_ns: int  # for which that quota stopped the group, summed over cores
    affinity: int  # a bit for each core that any of its threads may run on; 0 if unknown


def pack_usage(usage: Usage) -> bytes:
    """Return the bytes that end a header, with their checksum."""
    mask = usage.affinity & (1 << 8 * fmt.AFFINITY_BYTES) - 1
    body = fmt.USAGE.pack(*usage[:-1], mask.to_bytes(fmt.AFFINITY_BYTES, "little"))
    return body + zlib.crc32(body).to_bytes(fmt.USAGE_SIZE - len(body), "little")


def unpack_usage(data: bytes) -> Usage | None:
    """Return the usage in a header's last bytes, or None if they hold none or are damaged."""
    body, checksum = data[: fmt.USAGE.size], data[fmt.USAGE.size :]
    if len(data) != fmt.USAGE_SIZE or zlib.crc32(body) != int.from_bytes(checksum, "little"):
        return None
    *numbers, mask = fmt.USAGE.unpack(body)
    usage = Usage._make([*numbers, int.from_bytes(mask, "little")])
    return usage if usage.wait_ns >= UNKNOWN and min(usage._replace(wait_ns=0)) >= 0 else None
