"""Reading the counters that `layout.COUNTERS` lists.

A span reads each at its begin and its end, and its end record carries the difference.
"""

from collections.abc import Callable

from kprof.tracefile.layout import counter_tag

#: By name, the function that returns the calling thread's value, or -1 if it is not in use.
READERS: dict[str, Callable[[], int]] = {}


def read() -> dict[str, int]:
    """Return the value of each counter that is in use."""
    values = {name: reader() for name, reader in READERS.items()}
    return {name: value for name, value in values.items() if value >= 0}


def fields_since(begin: dict[str, int]) -> tuple[tuple[int, int], ...]:
    """Return an end record's fields: the amounts counted since `read` returned `begin`."""
    amounts = {name: READERS[name]() - value for name, value in begin.items()}
    return tuple((counter_tag(name), amount) for name, amount in amounts.items() if amount >= 0)
