"""A row's bytes and flops a second, in words."""

from kprof.analysis.schema import Row
from kprof.common import units


def rate_notes(row: Row) -> str:
    rates = ((row["gb_per_s"], "GB/s"), (row["gflop_per_s"], "GFLOP/s"))
    text = ", ".join(units.rate(value, unit) for value, unit in rates if value)
    if text and row["device_ns"] is not None:
        return f"{text} on the device"
    return text + " for each thread" * bool(text and row["threads"] > 1)
