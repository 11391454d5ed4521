"""Measuring the offset between two hosts' clocks by round trips."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

ROUND_TRIPS = 16


class Offset(NamedTuple):
    """The offset from one clock to another."""

    ns: int  # add it to a time on the first clock to get the time on the second
    error_ns: int  # the true offset differs from `ns` by at most this

    def relative_to(self, other: "Offset") -> "Offset":
        """Given the offsets A to C (this) and B to C (`other`), return the offset A to B."""
        return Offset(self.ns - other.ns, self.error_ns + other.error_ns)


async def measure(local_ns: Callable[[], int], remote_ns: Callable[[], Awaitable[int]]) -> Offset:
    """Return the offset from the local clock to a remote one, given a function that reads each.

    The remote clock is read after the request is sent and before the reply arrives, so each round
    trip gives an upper and a lower bound. The tightest of each is used, so slow trips do no harm.
    """
    lower_bounds, upper_bounds = [], []
    for _ in range(ROUND_TRIPS):
        sent_ns = local_ns()
        reply_ns = await remote_ns()
        lower_bounds.append(reply_ns - local_ns())
        upper_bounds.append(reply_ns - sent_ns)
    low, high = max(lower_bounds), min(upper_bounds)
    return Offset((low + high) // 2, (abs(high - low) + 1) // 2)
