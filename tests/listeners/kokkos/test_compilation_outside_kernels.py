"""A Kokkos tool never gets a compilation inside a kernel, whose time it would add to."""

import random
import re
from collections import Counter

import numba
import numpy as np
import pytest

import kprof
from kprof import events as ev
from kprof.core.replay import Replay
from kprof.listeners.kokkos import KokkosTool
from support import strict_tool
from support.helpers import recorded
from support.span_programs import compiling
from support.strict_tool import logged_calls

strict_library = strict_tool.strict_library


@pytest.fixture(autouse=True)
def no_tool_arguments(monkeypatch):
    monkeypatch.delenv("KOKKOS_TOOLS_ARGS", raising=False)


def outline(calls):
    """Return logged calls in short, with each run of outermost compilations as one "compile"."""
    short, depth = [], 0
    for call in calls:
        if depth or call.startswith(("region compiling", "region numba start-up")):
            depth += -1 if call.startswith("end") else 1
            if short[-1:] != ["compile"]:
                short.append("compile")
        else:
            short.append(re.sub(r"(?<=^end) .*| @.*|\S+\.", "", call))
    return short


# numba keys omitted arguments by their type alone. Once another function in the process has had a
# different number as its default, each call that omits this one would enter the compiler.
def scale(x, factor=None):
    return x if factor is None else x * factor


def test_a_numba_function_compiles_before_its_kernel_begins(strict_library, capfd):
    plain, annotated = numba.njit(scale), kprof.kernel("annotated")(numba.njit(scale))
    with recorded(auto=True) as result, kprof.register(KokkosTool(strict_library)):
        plain(1)
        plain(2)
        plain(1, factor=0.5)  # a new signature
        plain(1, 0.5)  # the same one
        annotated(1)
        annotated(2)
    first, later = ["compile", "for scale", "end"], ["for scale", "end"]
    expected = [*first, *later, *first, *later, "compile", *["for annotated", "end"] * 2]
    assert outline(logged_calls()) == expected
    assert "libstrict" not in capfd.readouterr().err
    result.trace.replay(KokkosTool(strict_library))
    assert outline(logged_calls()) == expected


@pytest.mark.slow
def test_ufuncs_stencils_patterns_and_a_failed_compilation(strict_library):
    @numba.vectorize
    def twice(x):
        return 2 * x

    @numba.guvectorize("()->()")
    def copy(x, out):
        out[0] = x

    @numba.njit
    def broken():
        return object()

    @numba.stencil
    def shift(x):
        return x[1]

    def body(i, x):
        x[i] = i

    x = np.zeros(2)
    with recorded(auto=True), kprof.register(KokkosTool(strict_library)):
        twice(x)
        copy(x, x)
        shift(x)
        kprof.parallel_for("fill", 2, body, x, space=kprof.Serial())
        with pytest.raises(numba.TypingError):
            broken()
    calls = [call.removeprefix("for ") for call in outline(logged_calls())]
    names = ("twice", "copy", "shift", "fill", "broken")
    assert calls == [call for name in names for call in ("compile", name, "end")]


def test_a_call_that_will_not_compile_is_not_held_back(strict_library, capfd):
    variadic = numba.njit(lambda *values: len(values))
    declared = numba.njit("int64(int64)")(lambda x: x)
    unrecorded = kprof.kernel(numba.njit(lambda: 0))
    variadic(1, 2)
    with kprof.register(KokkosTool(strict_library)):
        unrecorded()  # with no recording, its compilation is no event
        with recorded(auto=True):
            variadic(1, 2)
            declared(np.int32(1))
    assert [call.split()[0] for call in logged_calls()] == ["for", "end"] * 3
    assert "libstrict" not in capfd.readouterr().err


def compile_midway():
    with kprof.kernel("outer"), kprof.region("inner"):
        kprof.mark("before")
        with compiling("f"), compiling("g"):
            pass
        kprof.mark("after")


def test_a_kernel_that_compiles_midway_is_split_live_and_whole_in_a_replay(strict_library, capfd):
    with recorded() as result, kprof.register(KokkosTool(strict_library)):
        compile_midway()
    assert outline(logged_calls()) == [
        *("for outer", "region inner", "mark before", "end", "end", "compile"),
        *("for outer", "region inner", "mark after", "end", "end"),
    ]
    assert "libstrict.so counted 1 call too many" in capfd.readouterr().err
    result.trace.replay(KokkosTool(strict_library))
    assert outline(logged_calls()) == [
        *("for outer", "region inner", "mark before", "mark after", "end", "end", "compile")
    ]
    assert "too many" not in capfd.readouterr().err


def test_a_tool_that_is_given_only_kernels_gets_no_region_for_a_compilation(strict_library):
    with kprof.register(KokkosTool(strict_library), ev.BeginEvent):
        compile_midway()
    assert outline(logged_calls()) == ["for outer", "end"] * 2


@pytest.mark.parametrize("seed", range(12))
def test_a_replay_of_overlapping_tracks_gives_each_span_once(strict_library, seed):
    rng, events, expected = random.Random(seed), [], Counter()
    stacks = {track: [] for track in range(1 + seed % 3)}
    for number in range(1, 200):
        track, stack = rng.choice(list(stacks.items()))
        if stack and rng.random() < 0.55:
            events.append(stack.pop())
            continue
        begin = rng.choice([ev.PushRegionEvent, ev.BeginCompileEvent, ev.BeginParallelForEvent])
        ids = {"track_id": track}
        if begin is ev.BeginParallelForEvent:
            ids["event_id"] = number
        events += [begin(str(number), **ids), *[ev.ProfileEvent("m")] * (rng.random() < 0.2)]
        stack.append(ev.paired_event(begin)(**ids))
        expected[str(number)] += 1
    player = Replay()
    player.add(KokkosTool(strict_library))
    assert player.play(events)

    tool_stack, got = [], Counter()
    for kind, *words in map(str.split, logged_calls()):
        if kind == "end":
            tool_stack.pop()
        elif kind != "mark":
            assert not (words[0] == "compiling" and "for" in tool_stack)
            tool_stack.append(kind)
            got[words[words[0] == "compiling"]] += 1
    assert got == expected
