"""Measuring what one span costs here and now, so that a report can say how much kprof added."""

import contextlib
import functools
import os
import time
from collections.abc import Callable

from kprof.common.devices import SERIAL
from kprof.core.annotations import Annotation, region
from kprof.core.backend import engine
from kprof.tracefile import layout as fmt

_ROUNDS = 5
_SPANS = 400 if engine.NAME == "c" else 20  # a few milliseconds in all


def measure(folder: str) -> dict[str, int]:
    """Return the nanoseconds that a span of each origin adds, or nothing if it cannot be timed.

    Call it only while no recording is open. It writes a hidden file in `folder`, and removes it.
    """
    return _in_hidden_file(folder, lambda sink: _costs())


def measure_arrays(folder: str) -> dict[str, int]:
    """The same for an array's allocation and release, while no recording with `memory` is open."""
    return _in_hidden_file(folder, _array_cost) if engine.NAME == "c" else {}


def _in_hidden_file(folder: str, costs: Callable[[int], dict[str, int]]) -> dict[str, int]:
    stem = f".calibration-{os.urandom(8).hex()}"  # not the pid: hosts may share the folder
    try:
        sink = engine.open_sink(os.fsencode(os.path.join(folder, stem)), b"{}", 1 << 30, False)
    except OSError:
        return {}
    was_muted = engine.set_muted(True)
    try:
        return costs(sink) if engine.live_epoch() else {}
    finally:
        engine.set_muted(was_muted)
        engine.close_sink(sink)
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                if name.startswith(f"{stem}-"):
                    os.unlink(os.path.join(folder, name))


def _array_cost(sink: int) -> dict[str, int]:
    engine.set_place_rules(())  # finding the line is part of the cost
    engine.watch_blocks(sink, True)
    engine.emit_native_blocks(3000)  # past the first chunks
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter_ns()
        engine.emit_native_blocks(_SPANS)
        times.append(time.perf_counter_ns() - start)
    return {"array": sorted(times)[_ROUNDS // 2] // _SPANS}


def _costs() -> dict[str, int]:
    def nothing() -> None:
        pass

    def block() -> None:
        with region(""):
            pass

    def wrapper() -> None:
        with span:
            return nothing()

    class Hooked(functools.partial[None]):  # like numba's dispatchers, it is called in C
        pass

    span = Annotation(fmt.FOR, "", SERIAL, "", 0)
    plain, hooked = functools.partial(nothing), Hooked(nothing)
    Hooked.__call__ = engine.hook(functools.partial.__call__, {id(hooked): span}, lambda _: None)  # type: ignore[method-assign]
    loops: dict[str, Callable[[], None]] = {
        "bare": _repeated(nothing),
        "plain": _repeated(plain),
        "block": _repeated(block),
        "call": _repeated(engine.traced(nothing, span, wrapper)),
        "hook": _repeated(hooked),
        "native": lambda: engine.emit_native_spans(_SPANS),
    }
    rounds: dict[str, list[int]] = {name: [] for name in loops}
    engine.emit_native_spans(10_000)  # past the first chunks, which are small and so cost more
    for _ in range(_ROUNDS):
        for name, loop in loops.items():
            start = time.perf_counter_ns()
            loop()
            rounds[name].append(time.perf_counter_ns() - start)
    ns = {name: sorted(times)[_ROUNDS // 2] // _SPANS for name, times in rounds.items()}
    bases = {"block": ns["bare"], "call": ns["bare"], "hook": ns["plain"], "native": 0}
    return {name: max(ns[name] - base, 0) for name, base in bases.items()}


def _repeated(function: Callable[[], object]) -> Callable[[], None]:
    def loop() -> None:
        for _ in range(_SPANS):
            function()

    return loop
