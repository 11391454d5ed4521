"""Findings about a comparison: reasons why its result could mislead.

A finding whose severity is "error" makes the comparison's verdict "invalid".
"""

import math
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping

from kprof.analysis.diff.inputs import DiffInput
from kprof.analysis.diff.metrics import Metric
from kprof.analysis.diff.significance import MachineDrift
from kprof.analysis.diff.values import RowValues, is_partly_timed
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import Finding, finding

_MIN_REPORTED_DRIFT = math.log(1.1)

#: The old and the new values of each row that both inputs have.
RowPairs = Mapping[RowKey, tuple[RowValues, RowValues]]


def about_inputs(
    old: DiffInput, new: DiffInput, metric: Metric, machine: MachineDrift
) -> Iterator[Finding]:
    """Yield the findings about the two inputs as a whole."""
    yield from _problems(old)
    yield from _problems(new)
    old_conditions, new_conditions = _conditions(old, metric), _conditions(new, metric)
    for condition, before in old_conditions.items():
        after = new_conditions[condition]
        if before != after and before and after:
            message = f"The runs differ in their {condition}: {before} before, and {after} now."
            yield finding(f"different-{condition}", "warning", "", message)
    if old.selection != new.selection:
        before, after = (side.selection.as_flags() or "every name" for side in (old, new))
        message = (
            f"The runs recorded different names: {before} before, and {after} now. A row may be "
            "missing only for that reason, and its time is then in its parent's self time. Record "
            "both with the same --only and --exclude."
        )
        yield finding("different-selection", "warning", "", message)
    starved = [side.path for side in (old, new) if side.short_of_cores]
    if starved and metric.depends_on_machine_load:
        message = (
            f"Threads waited long for a core in {' and in '.join(starved)}, which inflates the "
            "times. Record again with free cores, or use --metric cpu."
        )
        yield finding("short-of-cores", "warning", "", message)
    if machine.measured and metric.depends_on_machine_load:
        # Report only drift that is certain: both of its bounds are beyond the threshold.
        load = machine.load
        slowdown = min(load, key=abs)
        if load.low * load.high > 0 and abs(slowdown) > _MIN_REPORTED_DRIFT:
            slower = new if slowdown > 0 else old
            message = (
                f"A fixed reference loop took {math.expm1(abs(slowdown)):.0%} longer when "
                f"{slower.path} was recorded, so the machine was slower or busier then. That is "
                "counted as noise."
            )
            yield finding("drift", "info", "", message)


def about_rows(pairs: RowPairs, metric: Metric) -> Iterator[Finding]:
    """Yield the findings about the rows that both inputs have."""
    if not any(old.values and new.values for old, new in pairs.values()):
        message = f"No row has its {metric.phrase} on both sides, so nothing was compared."
        yield finding("nothing-compared", "error", "", message)
    one_sided = [key for key, (old, new) in pairs.items() if bool(old.values) != bool(new.values)]
    if one_sided:
        message = f"Only one side has the {metric.phrase} of {_names(one_sided)}. Record it again."
        yield finding("one-sided", "error", "", message)

    threads = {key: (_max_threads(old), _max_threads(new)) for key, (old, new) in pairs.items()}
    if differing := [key for key, (before, after) in threads.items() if before != after]:
        before, after = threads[differing[0]]
        message = (
            f"The number of threads differs ({before:,} before, and {after:,} now) for "
            f"{_names(differing)}. A row's times are added up over its threads."
        )
        yield finding("different-threads", "warning", "", message)

    rows = {key: old.rows + new.rows for key, (old, new) in pairs.items()}
    if metric.name == "device":
        if partly_timed := [key for key in rows if any(map(is_partly_timed, rows[key]))]:
            message = (
                f"Only some calls of {_names(partly_timed)} have a device time, which is scaled "
                "up to all of them. Call kprof.fence() before the program ends."
            )
            yield finding("partial-device-time", "warning", "", message)
    elif metric.is_host_duration:
        on_device = [key for key in rows if any(row["device_ns"] is not None for row in rows[key])]
        if on_device:
            message = (
                f"For {_names(on_device)}, this is the host's time to launch the work. "
                "Compare the work itself with --metric device."
            )
            yield finding("host-time", "warning", "", message)


def _problems(diff_input: DiffInput) -> Iterator[Finding]:
    """Yield findings if one input's program failed, or its data is incomplete or was edited."""
    path = diff_input.path
    if status := diff_input.exit_status:
        ending = f"exit status {status}" if status > 0 else f"signal {-status}"
        message = f"The program of {path} ended with {ending}. Fix that, and record again."
        yield finding("failed", "error", "", message)
    elif not diff_input.complete:
        reason = diff_input.errors[0] if diff_input.errors else "Its values may be too low."
        yield finding("incomplete", "error", "", f"{path} is incomplete. {reason}")
    if diff_input.edited:
        if len(diff_input.runs) > 1:
            effect = "Each repeat was scaled to match them"
        else:
            effect = "They are compared as a single run"
        message = f"The top-level values in {path} disagree with its repeats. {effect}."
        yield finding("edited", "warning", "", message)


def _conditions(diff_input: DiffInput, metric: Metric) -> dict[str, str]:
    """Return the conditions of a run that can affect `metric`, as text. "" means unknown."""
    conditions = {"command": _command(diff_input), "processes": f"{diff_input.processes:,}"}
    if not metric.exact:
        conditions["host"] = ", ".join(diff_input.hosts)
        conditions["engine"] = ", ".join(diff_input.engines)
        conditions["sampling"] = "on" if diff_input.sampled else "off"
    return conditions


def _command(diff_input: DiffInput) -> str:
    """Return the command without the interpreter's folder, which differs between checkouts."""
    if not diff_input.command:
        return ""
    program, *arguments = diff_input.command
    program = os.path.basename(program)
    return shlex.join(["python" if program == "python3" else program, *arguments])


def _max_threads(row_values: RowValues) -> int:
    return max((row["threads"] for row in row_values.rows), default=0)


def _names(keys: Iterable[RowKey]) -> str:
    """Return the first row's name in quotes, and how many others there are."""
    first, *others = keys
    return f'"{first.name}" and {len(others):,} more' if others else f'"{first.name}"'
