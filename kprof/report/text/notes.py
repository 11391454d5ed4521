"""The notes under a row of a table."""

import re

from kprof.analysis.schema import KERNEL_KINDS, Row
from kprof.common import units
from kprof.report.words import place_text


def _place(row: Row) -> str:
    place = place_text(row["file"], row["line"])
    return "" if row["name"].endswith(place) else place


def fence_notes(row: Row) -> str:
    return ", ".join(filter(None, [_place(row), row["space"]]))


def kernel_notes(row: Row) -> str:
    notes = [_place(row), row["kind"] * (row["kind"] != "for")]
    notes.append(row["space"] * (row["space"] != "Serial"))
    if row["grid"] and row["block"]:
        shapes = ", ".join(_shape(shape) for shape in (row["grid"], row["block"]))
        notes.append(f"{'mostly ' * bool(row['shapes_vary'])}[{shapes}]")
    if row["calls"] > 1 and row["device_ns"] is None:
        notes.append(f"median {units.duration(row['p50_ns'])}, max {units.duration(row['max_ns'])}")
    if row["bytes"] is not None:
        notes.append(units.size(row["bytes"]))
    if row["compile_ns"]:
        notes.append(f"+{units.duration(row['compile_ns'])} compiling")
    return ", ".join(filter(None, notes))


def _shape(shape: list[int]) -> str:
    return re.sub(r"(x1)+$", "", "x".join(map(str, shape)))


def copy_notes(row: Row) -> str:
    notes = [_place(row), "implicit" * bool(row["implicit"]), units.size(row["bytes"] or 0)]
    if row["src_space"] and row["dst_space"]:
        notes[-1] += f" from {row['src_space']} to {row['dst_space']}"
    return ", ".join(filter(None, notes))


def device_notes(row: Row) -> str:
    if row["launch_only"] is not None:
        return "launch time only: Kokkos did not wait for it" * row["launch_only"]
    if row["device_ns"] is None:
        is_launch = row["kind"] in KERNEL_KINDS and row["space"] == "Cuda"
        return "the host's time only: there is no device time" * is_launch
    timed, calls = row["device_calls"] or 0, row["calls"]
    part = f" of {timed:,} of the calls" if timed < calls else ""
    return f"the device's time{part}; the host spent {units.duration(row['total_ns'])}"


def loop_notes(row: Row) -> str:
    busy, idle_ns = row["per_thread_ns"], row["idle_ns"] or 0
    if len(busy) <= 4:
        times = ", ".join(map(units.duration, busy))
    else:
        times = f"{units.duration(min(busy))} to {units.duration(max(busy))}"
    idle = f"; {units.percent(idle_ns / (idle_ns + sum(busy)))} idle" if idle_ns else ""
    return f"{units.plural(len(busy), 'worker')} busy for {times}{idle}"


def compile_notes(row: Row) -> str:
    notes = []
    if cached := row["cached"]:
        notes.append(f"{'' if cached == row['calls'] else f'{cached:,} '}loaded from the cache")
    if callees_ns := row["total_ns"] - row["self_ns"]:
        notes.append(f"includes {units.duration(callees_ns)} for functions that it calls")
    return ", ".join(notes)


def rate_notes(row: Row) -> str:
    rates = ((row["gb_per_s"], "GB/s"), (row["gflop_per_s"], "GFLOP/s"))
    text = ", ".join(units.rate(value, unit) for value, unit in rates if value)
    if text and row["device_ns"] is not None:
        return f"{text} on the device"
    return text + " for each thread" * bool(text and row["threads"] > 1)
