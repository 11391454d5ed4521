"""A dictionary with a limit on its size, for the state that listeners keep."""

from itertools import islice
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")

MAX_ENTRIES = 100_000


class BoundedDict(dict[K, T]):
    """A dict whose `put` evicts the oldest entries once there are more than `MAX_ENTRIES`.

    No event says that a thread or task has died inside a span, or that a device time will never
    arrive. Without a limit, the state kept for those would grow for as long as the program runs.
    """

    def put(self, key: K, value: T) -> T:
        """Store `value` under `key`, and return it."""
        self[key] = value
        if len(self) > MAX_ENTRIES:
            # Evict a batch. Finding a dict's first key scans past the deleted entries, so evicting
            # one at a time would take quadratic time.
            for oldest in list(islice(self, MAX_ENTRIES // 16 + 1)):
                del self[oldest]
        return value
