"""The lines of detail under a row in the text report."""

import re
from collections.abc import Callable, Sequence

from kprof.analysis.schema import KERNEL_KINDS, Row
from kprof.common import units
from kprof.common.text import location_text
from kprof.report import overview
from kprof.report.phrases import comma_separated, loop_split_text, rates_text

_MAX_LISTED_WORKERS = 4  # for a loop with more, only the range of their busy times is shown


def row_notes(row: Row, compilations: Sequence[Row]) -> list[str]:
    """Return the lines to show under a row: details of its kind, its device time and its rates.

    `compilations` are the summary's rows of the kind "compile".
    """
    describe = _DESCRIBERS.get(row["kind"])
    details = [describe(row) if describe else "", _compile_time_note(row, compilations)]
    notes = [
        comma_separated(details),
        loop_split_text(row),
        _device_note(row),
        rates_text(row),
    ]
    return [note for note in notes if note]


def loop_notes(loop: Row, kernel: Row) -> list[str]:
    """Return the lines that describe a parallel loop under `kernel`, or none if it is another's."""
    name = loop["name"].removeprefix(f"{kernel['name']}: ")
    if name == loop["name"]:
        return []
    elapsed = units.duration(loop["total_ns"])
    return [f"{name}: {elapsed}, {_describe_loop(loop)}", loop_split_text(loop)]


def _location(row: Row) -> str:
    """Return the row's source location, or "" if its name already ends with it."""
    location = location_text(row["file"], row["line"])
    return "" if row["name"].endswith(location) else location


def _describe_kernel(row: Row) -> str:
    details = [_location(row)]
    if row["kind"] != "for":
        details.append(row["kind"])
    if row["space"] != "Serial":
        details.append(row["space"])
    if row["grid"] and row["block"]:
        launch_shape = f"[{_shape_text(row['grid'])}, {_shape_text(row['block'])}]"
        details.append(f"mostly {launch_shape}" if row["shapes_vary"] else launch_shape)
    if row["calls"] > 1 and row["device_ns"] is None:
        details.append(f"median {units.duration(row['p50_ns'])}")
        details.append(f"max {units.duration(row['max_ns'])}")
    if row["bytes"] is not None:
        details.append(units.size(row["bytes"]))
    return comma_separated(details)


def _compile_time_note(row: Row, compilations: Sequence[Row]) -> str:
    """Say how long a kernel's calls spent compiling its function, or loading it."""
    if row["kind"] not in KERNEL_KINDS or not row["compile_ns"]:
        return ""
    place = row["file"], row["line"]
    own = [each for each in compilations if (each["file"], each["line"]) == place]
    parts = set(map(overview.part_name, own or compilations))
    activity = "loading from the cache" if parts == {overview.CACHE_LOADS} else "compiling"
    return f"+{units.duration(row['compile_ns'])} {activity}"


def _shape_text(shape: list[int]) -> str:
    """Return a grid or block as "32x8", without trailing dimensions of 1."""
    return re.sub(r"(x1)+$", "", "x".join(map(str, shape)))


def _describe_copy(row: Row) -> str:
    transfer = units.size(row["bytes"] or 0)
    if row["src_space"] and row["dst_space"]:
        transfer += f" from {row['src_space']} to {row['dst_space']}"
    return comma_separated([_location(row), "implicit" if row["implicit"] else "", transfer])


def _describe_fence(row: Row) -> str:
    return comma_separated([_location(row), row["space"]])


def _describe_loop(row: Row) -> str:
    busy_times = row["per_thread_ns"]
    if len(busy_times) <= _MAX_LISTED_WORKERS:
        times = ", ".join(map(units.duration, busy_times))
    else:
        times = f"{units.duration(min(busy_times))} to {units.duration(max(busy_times))}"
    return f"{units.plural(len(busy_times), 'worker')} busy for {times}"


def _describe_compilation(row: Row) -> str:
    details = []
    if cached := row["cached"]:
        count = "" if cached == row["calls"] else f"{cached:,} "
        details.append(f"{count}loaded from the cache")
    if callees_ns := row["total_ns"] - row["self_ns"]:
        details.append(f"includes {units.duration(callees_ns)} for functions that it calls")
    return comma_separated(details)


_DESCRIBERS: dict[str, Callable[[Row], str]] = {
    **dict.fromkeys(KERNEL_KINDS, _describe_kernel),
    "copy": _describe_copy,
    "fence": _describe_fence,
    "loop": _describe_loop,
    "compile": _describe_compilation,
}


def _device_note(row: Row) -> str:
    """For work on a GPU, say whether the time shown is the device's or the host's."""
    if row["launch_only"] and (row["file"] or row["space"] in ("", "Serial")):  # not Kokkos's
        return "launch time only: it ended before its work was done"
    if row["launch_only"] is not None:
        return "launch time only: Kokkos did not wait for it" if row["launch_only"] else ""
    if row["device_ns"] is None:
        is_gpu_kernel = row["kind"] in KERNEL_KINDS and row["space"] == "Cuda"
        return "the host's time only: there is no device time" if is_gpu_kernel else ""
    timed_calls = row["device_calls"] or 0
    coverage = f" of {timed_calls:,} of the calls" if timed_calls < row["calls"] else ""
    return f"the device's time{coverage}; the host spent {units.duration(row['total_ns'])}"
