"""`KokkosTool`, tested with a library that logs each call and aborts on an invalid one."""

import asyncio
import os
import random
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

import kprof
from kprof import events as ev
from kprof.core import annotations
from kprof.core.replay import Replay
from kprof.listeners import filtered
from kprof.listeners.kokkos import KokkosTool, _stack
from support import strict_tool
from support.helpers import c_engine_only
from support.strict_tool import compile_library, finished_logs, logged_calls

strict_library = strict_tool.strict_library


@pytest.fixture(autouse=True)
def no_tool_arguments(monkeypatch):
    monkeypatch.delenv("KOKKOS_TOOLS_ARGS", raising=False)


def replay_to_tool(library, events, *types):
    """Replay events into a new tool, and return the calls that it logged."""
    player = Replay()
    player.add(KokkosTool(library), types)
    assert player.play(events)
    return logged_calls()


def alloc(space="Host", name="x", ptr=0x10, size=8):
    return ev.AllocDescriptor(space, name, ptr, size)


def test_every_type_reaches_its_entry_point_with_the_tools_own_ids(strict_library):
    events = [
        ev.DeclareMetadataEvent("KOKKOS_VERSION", "5.1.0"),
        ev.CreateProfileSectionEvent("halo", 3),
        ev.StartProfileSectionEvent(3),
        ev.AllocateDataEvent(alloc("CudaUVM", size=1 << 40)),
        ev.BeginDeepCopyEvent(alloc("Cuda", "to", 0x20), alloc("Host", "from", 0x30)),
        *(ev.BeginFenceEvent("wait", 0x2000000, 1), ev.EndFenceEvent(1), ev.EndDeepCopyEvent()),
        *(ev.BeginParallelForEvent("a", 0x1000001, 2), ev.BeginCompileEvent("f")),
        *(ev.EndCompileEvent(), ev.EndParallelForEvent(2), ev.DeviceTimeEvent("a", 0, 2)),
        *(ev.BeginParallelScanEvent("é", 1, 3), ev.EndParallelScanEvent(3)),
        *(ev.DualViewModifyEvent("d", 0x40, True), ev.DualViewSyncEvent("d", 0x50, False)),
        ev.DeallocateDataEvent(alloc("CudaUVM", "named later", size=1 << 40)),
        *(ev.StopProfileSectionEvent(3), ev.DestroyProfileSectionEvent(3)),
    ]
    assert replay_to_tool(strict_library, events) == [
        *("fact KOKKOS_VERSION=5.1.0", "section halo", "start 900"),
        "allocate CudaUVM x 0x10 1099511627776",
        *("copy Cuda to 0x20 <- Host from 0x30 8", "fence wait @2000000", "end fence", "end copy"),
        *("region compiling f", "end region", "for a @1000001", "end for"),
        *("scan é @1", "end scan", "modify d 0x40 1", "sync d 0x50 0"),
        *("deallocate CudaUVM x 0x10 1099511627776", "stop 900", "destroy 900"),
    ]


def test_explicit_arguments_get_a_program_name_but_those_from_the_environment_do_not(
    strict_library, monkeypatch
):
    monkeypatch.setenv("KOKKOS_TOOLS_ARGS", " first  second ")
    KokkosTool(strict_library).finalize()
    assert logged_calls() == ["arg second"]
    KokkosTool(strict_library, ["two words", "10"]).finalize()
    assert logged_calls() == ["arg two words", "arg 10"]
    with pytest.raises(TypeError, match="a list of words"):
        KokkosTool(strict_library, "-v 10")


def test_events_that_would_abort_a_tool_are_corrected_or_dropped(strict_library):
    events = [
        *(ev.PopRegionEvent(), ev.EndParallelForEvent(9), ev.StartProfileSectionEvent(9)),
        *(ev.DeallocateDataEvent(alloc()), ev.AllocateDataEvent(alloc("HBW", ""))),
        *(ev.AllocateDataEvent(alloc("HBW", size=16)), ev.AllocateDataEvent(alloc(), pid=2)),
        *(ev.CreateProfileSectionEvent("", 1), *[ev.StartProfileSectionEvent(1)] * 2),
        *(ev.BeginParallelForEvent("", 1, 1), ev.BeginParallelForEvent("\0\ud800", 1, 2)),
        *(ev.EndParallelForEvent(1), ev.EndParallelForEvent(2), ev.PushRegionEvent("open")),
    ]
    assert replay_to_tool(strict_library, events) == [
        *("allocate Host (no name) 0x10 8", "deallocate Host (no name) 0x10 8"),
        *("allocate Host x 0x10 16", "allocate Host x 0x11 8", "section (no name)", "start 900"),
        *("for (no name) @1", r"region \x00\ud800", "end region", "end for"),
        *("region open", "end region", "stop 900", "destroy 900"),
    ]


def test_spans_too_deep_for_a_tool_are_left_out_and_counted(strict_library, capsys):
    events = [ev.PushRegionEvent("r")] * 600 + [ev.PopRegionEvent()] * 101 + [ev.ProfileEvent("m")]
    assert replay_to_tool(strict_library, events)[499:502] == ["region r", "end region", "mark m"]
    assert "was not told of 100 spans over 500 deep" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(12))
def test_overlapping_tracks_give_each_span_once_under_its_own_parent(
    strict_library, seed, monkeypatch
):
    monkeypatch.setattr(_stack, "MAX_STEPS_IN_MEMORY", 7)
    rng, events, parents = random.Random(seed), [], {}
    stacks = {(pid, track): [] for pid in (1, 2) for track in range(1 + seed % 3)}
    for number in range(1, 300):
        (pid, track), stack = rng.choice(list(stacks.items()))
        ids = {"pid": pid, "track_id": track}
        if stack and rng.random() < 0.6:
            events.append(stack.pop()[1])
            continue
        parents[str(number)] = stack[-1][0] if stack else None
        if rng.random() < 0.5:
            events.append(ev.PushRegionEvent(str(number), **ids))
            stack.append((str(number), ev.PopRegionEvent(**ids)))
        else:
            events.append(ev.BeginParallelForEvent(str(number), 1, number, **ids))
            stack.append((str(number), ev.EndParallelForEvent(number, **ids)))
    tool_stack = [(None, None)]
    for kind, name, *_ in map(str.split, replay_to_tool(strict_library, events)):
        if kind == "end":
            tool_stack.pop()
            continue
        parent = parents.pop(name)
        is_from_another_track = kind == "for" and parent is None and tool_stack[-1][0] == "region"
        assert is_from_another_track or tool_stack[-1][1] == parent
        tool_stack.append((kind, name))
    assert not parents


def test_a_threads_kernel_is_not_delayed_while_the_main_thread_waits_in_a_region(
    strict_library, capsys
):
    with kprof.register(KokkosTool(strict_library)), kprof.region("main"):
        thread = threading.Thread(target=kprof.kernel("k")(lambda: kprof.mark("inside")))
        thread.start()
        thread.join()
    assert logged_calls() == ["region main", "for k @1", "mark inside", "end for", "end region"]
    assert capsys.readouterr().err == ""


def test_queued_spans_are_reported_as_late(strict_library, capsys):
    async def task(name):
        with kprof.region(name):
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(task("a"), task("b"))

    with kprof.register(KokkosTool(strict_library)):
        asyncio.run(main())
    assert logged_calls() == ["region a", "end region", "region b", "end region"]
    assert "libstrict.so got 1 span late" in capsys.readouterr().err


@c_engine_only
def test_spans_from_compiled_code_are_counted_and_reported_as_late(strict_library, capsys):
    import numba

    @numba.njit
    def steps():
        for _ in range(3):
            with kprof.kernel("step"):
                pass

    with kprof.register(KokkosTool(strict_library), ev.BeginParallelForEvent):
        steps()
    assert Counter(line.split(" @")[0] for line in logged_calls()) == {"for step": 3, "end for": 3}
    assert "got 3 spans late" in capsys.readouterr().err


def test_selecting_by_type_or_filter_keeps_begins_and_ends_together(strict_library):
    def program():
        with kprof.region("a"), kprof.region("b"), kprof.kernel("k"):
            pass

    with kprof.register(tool := KokkosTool(strict_library), ev.PopRegionEvent):
        program()
    assert logged_calls() == ["region a", "region b", "end region", "end region"]
    with pytest.raises(TypeError, match="make a new KokkosTool"):
        kprof.register(tool)
    with kprof.register(filtered(KokkosTool(strict_library), "k")):
        program()
    assert logged_calls() == ["for k @1", "end for"]


def test_the_tools_fence_waits_for_the_devices(strict_library, monkeypatch):
    waits = []
    monkeypatch.setattr(annotations, "device_fences", [lambda name, *_: waits.append(name)])
    with kprof.register(KokkosTool(strict_library)):
        kprof.mark("wait")
    assert (logged_calls(), waits) == (["mark wait"], ["a Kokkos tool's fence"])


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize(("forced", "wanted"), [(True, True), (False, True), (False, False)])
def test_a_tool_that_asks_for_fences_gets_them_only_with_fence(
    strict_library, stub, forced, wanted, monkeypatch, capsys
):
    from kprof.integrations.cuda import waits
    from support.cuda_helpers import SPIN, prepared_gpu, profiled

    gpu, kernel_had_ended = prepared_gpu(stub), []
    monkeypatch.setattr(waits, "FENCE_AFTER_EACH_LAUNCH", forced)
    monkeypatch.setenv("KPROF_FENCE", str(int(forced)))
    if not wanted:
        monkeypatch.setenv("STRICT_NO_FENCES", "1")

    def check_log(event):
        kernel_had_ended.append("end for" in next(Path().glob("tool-*.log")).read_text())

    observer = kprof.EventSet(end_parallel_for=check_log, end_fence=check_log)
    with kprof.register(KokkosTool(strict_library)), kprof.register(observer), profiled():
        gpu.spin[1, 1](10**6, gpu.x)
    assert logged_calls() == [f"for {SPIN} @2000001", "end for"]
    assert kernel_had_ended == ([False, True] if forced else [True])
    assert ("add --fence" in capsys.readouterr().err) == (wanted and not forced)


def test_a_filter_finds_the_next_tool_of_its_chain_each_time(strict_library, script):
    source = """
        #include <dlfcn.h>
        #include <stdint.h>
        #include <stdlib.h>
        #include <string.h>
        static void *next;
        #define NEXT(name, ...) ((void (*)(__VA_ARGS__))dlsym(next, "kokkosp_" name))
        void kokkosp_init_library(int sequence, uint64_t version, uint32_t count, void *info) {
            next = dlopen(strchr(getenv("KOKKOS_TOOLS_LIBS"), ';') + 1, RTLD_NOW);
            NEXT("init_library", int, uint64_t, uint32_t, void *)(sequence + 1, version, 0, 0);
        }
        void kokkosp_profile_event(char *name) { NEXT("profile_event", char *)(name); }
        void kokkosp_finalize_library(void) { NEXT("finalize_library", void)(); }
    """
    chain = f"{compile_library(script(source, 'filter.c'), 'libfilter.so')};{strict_library}"
    for _ in range(2):
        with kprof.register(KokkosTool(chain)), kprof.region("unseen"):
            kprof.mark("seen")
        assert finished_logs() == [["init 1 20240906", "mark seen", "finalize"]]


def test_ctrl_c_at_any_point_leaves_the_tool_balanced(strict_library):
    package = os.path.dirname(_stack.__file__) + os.sep

    def interrupt(frame, what, _):
        """Raise KeyboardInterrupt at the `calls_left`th call or return inside the package."""
        nonlocal calls_left
        if what in ("call", "c_return") and frame.f_code.co_filename.startswith(package):
            calls_left -= 1
            if not calls_left:
                raise KeyboardInterrupt

    events = [ev.PushRegionEvent("r"), ev.BeginParallelForEvent("k", 1, 1)]
    events += [ev.EndParallelForEvent(1), ev.PopRegionEvent()]
    tool, interrupts = KokkosTool(strict_library), 0
    for calls_left in range(1, 60):  # noqa: B007
        for event in events:
            try:
                sys.setprofile(interrupt)
                tool(event)
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.setprofile(None)
    tool.finalize()
    kinds = Counter(line.split()[0] for line in logged_calls())
    assert interrupts > 30 and kinds["end"] == kinds["region"] + kinds["for"] > 60
