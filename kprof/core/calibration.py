"""Measuring kprof's overhead for each span, so that a report can estimate the time added."""

import contextlib
import functools
import os
from collections.abc import Callable

from kprof.common.devices import SERIAL
from kprof.core.annotations import Annotation, region
from kprof.core.backend import engine
from kprof.tracefile import layout as fmt

_ROUNDS = 5  # the median round counts
_CALLS_PER_ROUND = 400 if engine.NAME == "c" else 20  # all rounds take a few milliseconds
_MAX_FILE_SIZE = 1 << 30
# A file's first chunks are small, and so cost more for each record. These counts fill them.
_WARM_UP_SPANS = 10_000
_WARM_UP_ARRAYS = 3000


def measure_spans(folder: str) -> dict[str, int]:
    """Return the nanoseconds that one span adds, by origin, or {} if that cannot be measured.

    Call it only while no recording is open. It writes a hidden file in `folder`, and removes it.
    """
    return _with_temporary_sink(folder, lambda sink: _span_overheads())


def measure_arrays(folder: str) -> dict[str, int]:
    """Like `measure_spans`, for one array's allocation and release, under the key "array".

    Call it only while no recording with `memory` is open.
    """
    return _with_temporary_sink(folder, _array_overhead) if engine.NAME == "c" else {}


def _with_temporary_sink(folder: str, measure: Callable[[int], dict[str, int]]) -> dict[str, int]:
    """Call `measure` with the index of a sink in `folder`, while listeners are muted."""
    stem = f".calibration-{os.urandom(8).hex()}"  # not the pid, since hosts may share the folder
    prefix = os.fsencode(os.path.join(folder, stem))
    try:
        sink = engine.open_sink(prefix, b"{}", _MAX_FILE_SIZE, False)
    except OSError:
        return {}
    was_muted = engine.set_muted(True)
    try:
        return measure(sink) if engine.live_epoch() else {}  # there is no epoch during a pause
    finally:
        engine.set_muted(was_muted)
        engine.close_sink(sink)
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                if name.startswith(f"{stem}-"):
                    os.unlink(os.path.join(folder, name))


def _array_overhead(sink: int) -> dict[str, int]:
    # Once there are rules, even none, each allocation looks up its line, as real ones do.
    engine.set_allocation_site_rules(())
    engine.watch_blocks(sink, True)
    engine.emit_native_blocks(_WARM_UP_ARRAYS)
    return _median_ns_per_call({"array": lambda: engine.emit_native_blocks(_CALLS_PER_ROUND)})


def _span_overheads() -> dict[str, int]:
    """Time an empty span of each origin, and subtract the time of the same call without it."""

    def nothing() -> None:
        pass

    def with_block() -> None:
        with region(""):
            pass

    def wrapper() -> None:
        with span:
            return nothing()

    class Hooked(functools.partial[None]):  # its `__call__` is in C, as a numba dispatcher's is
        pass

    span = Annotation(fmt.FOR, "", SERIAL, "", 0)
    unhooked = functools.partial(nothing)
    hooked = Hooked(nothing)
    Hooked.__call__ = engine.hook(functools.partial.__call__, {id(hooked): span}, lambda _: None)  # type: ignore[method-assign]
    rounds: dict[str, Callable[[], None]] = {
        "undecorated": _round_of(nothing),
        "unhooked": _round_of(unhooked),
        "block": _round_of(with_block),
        "call": _round_of(engine.traced(nothing, span, wrapper)),
        "hook": _round_of(hooked),
        "native": lambda: engine.emit_native_spans(_CALLS_PER_ROUND),
    }
    engine.emit_native_spans(_WARM_UP_SPANS)
    ns = _median_ns_per_call(rounds)
    baselines = {
        "block": ns["undecorated"],
        "call": ns["undecorated"],
        "hook": ns["unhooked"],
        "native": 0,
    }
    return {origin: max(ns[origin] - baseline, 0) for origin, baseline in baselines.items()}


def _round_of(function: Callable[[], object]) -> Callable[[], None]:
    """Return a function that calls `function` `_CALLS_PER_ROUND` times."""

    def run_round() -> None:
        for _ in range(_CALLS_PER_ROUND):
            function()

    return run_round


def _median_ns_per_call(rounds: dict[str, Callable[[], None]]) -> dict[str, int]:
    """Time each of `rounds`, interleaved so that a slow moment affects them all alike."""
    durations: dict[str, list[int]] = {name: [] for name in rounds}
    for _ in range(_ROUNDS):
        for name, run_round in rounds.items():
            start_ns = engine.now()  # the program may have replaced the clocks of `time`
            run_round()
            durations[name].append(engine.now() - start_ns)
    return {name: sorted(ns)[_ROUNDS // 2] // _CALLS_PER_ROUND for name, ns in durations.items()}
