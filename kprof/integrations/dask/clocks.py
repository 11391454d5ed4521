"""Measuring the offset between two clocks by round trips."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

ROUND_TRIPS = 16


class Offset(NamedTuple):
    ns: int  # add it to a time here to get the time there
    error_ns: int  # the truth is no further from it than this

    def to(self, other: "Offset") -> "Offset":
        """Given the offsets of two clocks to a third, return that from this one to the other."""
        return Offset(self.ns - other.ns, self.error_ns + other.error_ns)


async def measure(here: Callable[[], int], there: Callable[[], Awaitable[int]]) -> Offset:
    """Each answer was given between its question and its arrival, which bounds the offset.

    The tightest bound on each side counts, so a slow trip does no harm.
    """
    least, most = [], []
    for _ in range(ROUND_TRIPS):
        asked = here()
        answer = await there()
        least.append(answer - here())
        most.append(answer - asked)
    low, high = max(least), min(most)
    return Offset((low + high) // 2, (abs(high - low) + 1) // 2)
