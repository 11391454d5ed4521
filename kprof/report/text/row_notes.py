"""The lines of detail under a row in the text report."""

import re
from collections.abc import Callable, Sequence

from kprof.analysis.schema import KERNEL_KINDS, Row, loop_work_ns
from kprof.common import units
from kprof.common.text import location_text
from kprof.report import compilations, overview
from kprof.report.phrases import comma_separated, loop_split_text, rates_text

_MAX_LISTED_WORKERS = 4  # for a loop with more, only the range of their busy times is shown
_OUTLIER_FACTOR = 10  # times the median call
_MIN_NOTABLE_SHARE = 0.2  # of a row's time, for its slowest call or its idle workers


def row_notes(row: Row, compile_rows: Sequence[Row]) -> list[str]:
    """Return the lines to show under a row: details of its kind, its device time and its rates.

    `compile_rows` are the summary's rows of the kind "compile".
    """
    describe = _DESCRIBERS.get(row["kind"])
    notes = [
        describe(row) if describe else "",
        _compile_time_note(row, compile_rows),
        loop_split_text(row),
        device_note(row),
        rates_text(row),
    ]
    return [note for note in notes if note]


def aside(row: Row) -> str:
    """Return what goes beside a row's name: its kind and space if unusual, and its location."""
    kind = row["kind"] if row["kind"] in ("copy", "fence", "section") else ""
    if row["kind"] == "region":
        return ""
    is_usual_space = row["space"] in ("Serial", "Threads") or row["kind"] not in KERNEL_KINDS
    return comma_separated([kind, _location(row), "" if is_usual_space else row["space"]])


def main_notes(row: Row, loops: Sequence[Row], min_ns: float, shown_calls: int) -> list[str]:
    """Return only the lines about a row that may call for a change. `loops` are its parallel loops.

    Those are its rates, a call that was far slower than the rest, its signatures if it has several,
    and the loop whose workers were idle for longest. A delay of under `min_ns` is not mentioned.
    They go under a line of `shown_calls` calls, which in a tree may be only some of the row's.
    """
    is_copy = row["kind"] == "copy"
    notes = [comma_separated([_transfer_text(row) if is_copy else "", rates_text(row)])]
    median_ns, max_ns = row["p50_ns"] or 0, row["max_ns"] or 0
    if max_ns > max(median_ns * _OUTLIER_FACTOR, row["total_ns"] * _MIN_NOTABLE_SHARE, min_ns):
        notes.append(_calls_text(row))
    notes += compilations.signature_notes(row)
    # Unlike a rate or a share, a count, a size or a time would seem to contradict the line above.
    if shown_calls < row["calls"] and (is_copy or notes[1:]):
        notes.insert(0, f"over all {row['calls']:,} of its calls in the tree:")
    if loops:
        loop = max(loops, key=lambda loop: loop["total_ns"] - loop_work_ns(loop))
        idle_ns = loop["total_ns"] - loop_work_ns(loop)
        if idle_ns > max(row["total_ns"] * _MIN_NOTABLE_SHARE, min_ns):
            notes.append(loop_split_text(loop, _loop_name(loop)))
    return list(filter(None, notes))


def _loop_name(loop: Row) -> str:
    """Return what to call a parallel loop under its kernel.

    A cached function's loops have numbers in place of lines, which would mean nothing there.
    """
    name = loop["name"].rpartition(": ")[2]
    return "parallel loop" if re.fullmatch(r"loop [0-9]+", name) else name


def device_notes(row: Row) -> list[str]:
    """Return the line, if any, to show under a row in the table of the device's times."""
    timed_calls = row["device_calls"] or 0
    details = [
        f"only {timed_calls:,} of the calls were timed" if timed_calls < row["calls"] else "",
        _transfer_text(row) if row["kind"] == "copy" else _launch_shape_text(row),
        rates_text(row).removesuffix(" on the device"),
    ]
    return list(filter(None, [comma_separated(details)]))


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
    details.append(_launch_shape_text(row))
    if row["calls"] > 1 and row["device_ns"] is None:
        details.append(_calls_text(row))
    if row["bytes"] is not None:
        details.append(f"{units.size(row['bytes'])} in all")
    return comma_separated(details)


def _calls_text(row: Row) -> str:
    return f"median call {units.duration(row['p50_ns'])}, slowest {units.duration(row['max_ns'])}"


def _launch_shape_text(row: Row) -> str:
    if not (row["grid"] and row["block"]):
        return ""
    text = f"grid {_shape_text(row['grid'])} and block {_shape_text(row['block'])}"
    return f"mostly {text}" if row["shapes_vary"] else text


def _compile_time_note(row: Row, compile_rows: Sequence[Row]) -> str:
    """Say how long a kernel's calls spent compiling its function, or loading it."""
    if row["kind"] not in KERNEL_KINDS or not row["compile_ns"]:
        return ""
    place = row["file"], row["line"]
    own = [each for each in compile_rows if (each["file"], each["line"]) == place]
    parts = set(map(overview.part_name, own or compile_rows))
    activity = "loading from the cache" if parts == {overview.CACHE_LOADS} else "compiling"
    return f"its times leave out {units.duration(row['compile_ns'])} of {activity}"


def _shape_text(shape: list[int]) -> str:
    """Return a grid or block as "32x8", without trailing dimensions of 1."""
    return re.sub(r"(x1)+$", "", "x".join(map(str, shape)))


def _describe_copy(row: Row) -> str:
    return comma_separated([_location(row), _transfer_text(row)])


def _transfer_text(row: Row) -> str:
    transfer = units.size(row["bytes"] or 0)
    if row["src_space"] and row["dst_space"]:
        transfer += f" from {row['src_space']} to {row['dst_space']}"
    return comma_separated(["implicit" if row["implicit"] else "", transfer])


def _describe_fence(row: Row) -> str:
    return comma_separated([_location(row), row["space"]])


def _describe_loop(row: Row) -> str:
    busy_times = row["per_thread_ns"]
    if len(busy_times) <= _MAX_LISTED_WORKERS:
        times = ", ".join(map(units.duration, busy_times))
    else:
        times = f"{units.duration(min(busy_times))} to {units.duration(max(busy_times))}"
    return (
        f"busy time of each of the {len(busy_times):,} workers: {times}"
        if len(busy_times) > 1
        else f"busy time of the only worker: {times}"
    )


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


def device_note(row: Row) -> str:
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
