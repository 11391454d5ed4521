"""Why a comparison may not mean what it seems to. An `error` means that it can pass nothing."""

import math
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping

from kprof.analysis.diff.inputs import DiffInput
from kprof.analysis.diff.metrics import EXACT, METRICS, Figures, is_partly_timed
from kprof.analysis.diff.significance import Machine
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import Finding, finding

_NOTABLE_DRIFT = math.log(1.1)

Pairs = Mapping[RowKey, tuple[Figures, Figures]]


def of_sides(old: DiffInput, new: DiffInput, metric: str, machine: Machine) -> Iterator[Finding]:
    for side in (old, new):
        if side.exit_status:
            status = side.exit_status
            how = f"exit status {status}" if status > 0 else f"signal {-status}"
            message = f"The program of {side.path} ended with {how}. Fix that, and record again."
            yield finding("failed", "error", "", message)
        elif not side.complete:
            why = side.losses[0] if side.losses else "Its figures may be too low."
            yield finding("incomplete", "error", "", f"{side.path} is incomplete. {why}")
        if side.edited:
            how = (
                "Each repeat was scaled to match" if len(side.runs) > 1 else "They count as one run"
            )
            message = f"The plain figures of {side.path} disagree with its repeats. {how}."
            yield finding("edited", "warning", "", message)
    differences = [("command", *map(_command, (old, new)))]
    differences.append(("processes", *(f"{side.processes:,}" for side in (old, new))))
    if metric not in EXACT:
        differences.append(("host", *(", ".join(side.hosts) for side in (old, new))))
        differences.append(("engine", *(", ".join(side.engines) for side in (old, new))))
        differences.append(("sampling", *("on" if side.sampled else "off" for side in (old, new))))
    for what, before, after in differences:
        if before != after and before and after:
            message = f"The runs differ in their {what}: {before} before, and {after} now."
            yield finding(f"different-{what}", "warning", "", message)
    shift = min(machine.load, key=abs) * (machine.load.least * machine.load.most > 0)
    if machine.measured and metric not in (*EXACT, "device") and abs(shift) > _NOTABLE_DRIFT:
        slower = new if shift > 0 else old
        message = (
            f"A fixed loop took {math.expm1(abs(shift)):.0%} longer beside {slower.path}, so the "
            "machine was slower or busier then. That is counted as noise."
        )
        yield finding("drift", "info", "", message)


def of_rows(pairs: Pairs, metric: str) -> Iterator[Finding]:
    """Take the rows that both sides have."""
    if not any(before.values and after.values for before, after in pairs.values()):
        message = f"No row has its {METRICS[metric]} on both sides, so nothing was compared."
        yield finding("nothing-compared", "error", "", message)
    if lacking := [key for key, (a, b) in pairs.items() if bool(a.values) != bool(b.values)]:
        message = f"Only one side has the {METRICS[metric]} of {_names(lacking)}. Record it again."
        yield finding("one-sided", "error", "", message)
    threads = {
        key: [max((row["threads"] for row in side.rows), default=0) for side in pair]
        for key, pair in pairs.items()
    }
    if uneven := [key for key, (before, after) in threads.items() if before != after]:
        before, after = threads[uneven[0]]
        message = (
            f"The number of threads differs ({before:,} before, and {after:,} now) for "
            f"{_names(uneven)}. A row's times are added up over its threads."
        )
        yield finding("different-threads", "warning", "", message)
    rows = {key: before.rows + after.rows for key, (before, after) in pairs.items()}
    if metric == "device":
        if partial := [key for key in rows if any(map(is_partly_timed, rows[key]))]:
            message = (
                f"Only some calls of {_names(partial)} have a device time, which is scaled up to "
                "all of them. Call kprof.fence() before the program ends."
            )
            yield finding("partial-device-time", "warning", "", message)
    elif metric not in EXACT and (
        launches := [k for k in rows if any(row["device_ns"] is not None for row in rows[k])]
    ):
        message = (
            f"For {_names(launches)}, this is the host's time to launch the work. "
            "Compare the work itself with --metric device."
        )
        yield finding("host-time", "warning", "", message)


def _command(side: DiffInput) -> str:
    """The interpreter's path differs from one checkout to the next, to no effect."""
    programs = [os.path.basename(word) for word in side.command[:1]]
    return shlex.join((["python"] if programs == ["python3"] else programs) + side.command[1:])


def _names(keys: Iterable[RowKey]) -> str:
    first, *rest = keys
    return f'"{first.name}"' + f" and {len(rest):,} more" * bool(rest)
