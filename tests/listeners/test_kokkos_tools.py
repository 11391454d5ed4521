"""Kokkos Tools libraries as listeners. The tool is strict: a breach of its rules aborts."""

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
from support.helpers import assert_one_line_error, c_engine_only
from support.strict_tool import between, compiled, finished_logs, heard

strict = strict_tool.strict

PROGRAM = """
    import kprof
    with kprof.region("solve"):
        with kprof.kernel("dot", kind="reduce"):
            kprof.mark("half")
    kprof.push_region("left open")
    print("result")
"""
CALLS = ["region solve", "reduce dot @1", "mark half", "end reduce", "end region"]
CALLS += ["region left open", "end region"]


@pytest.fixture(autouse=True)
def no_arguments(monkeypatch):
    monkeypatch.delenv("KOKKOS_TOOLS_ARGS", raising=False)


def played(library, events, *types):
    player = Replay()
    player.add(KokkosTool(library), types)
    assert player.play(events)
    return heard()


def block(space="Host", name="x", ptr=0x10, size=8):
    return ev.AllocDescriptor(space, name, ptr, size)


def test_every_type_reaches_its_entry_point_with_the_tools_own_ids(strict):
    events = [
        ev.DeclareMetadataEvent("KOKKOS_VERSION", "5.1.0"),
        ev.CreateProfileSectionEvent("halo", 3),
        ev.StartProfileSectionEvent(3),
        ev.AllocateDataEvent(block("CudaUVM", size=1 << 40)),
        ev.BeginDeepCopyEvent(block("Cuda", "to", 0x20), block("Host", "from", 0x30)),
        *(ev.BeginFenceEvent("wait", 0x2000000, 1), ev.EndFenceEvent(1), ev.EndDeepCopyEvent()),
        *(ev.BeginParallelForEvent("a", 0x1000001, 2), ev.BeginCompileEvent("f")),
        *(ev.EndCompileEvent(), ev.EndParallelForEvent(2), ev.DeviceTimeEvent("a", 0, 2)),
        *(ev.BeginParallelScanEvent("é", 1, 3), ev.EndParallelScanEvent(3)),
        *(ev.DualViewModifyEvent("d", 0x40, True), ev.DualViewSyncEvent("d", 0x50, False)),
        ev.DeallocateDataEvent(block("CudaUVM", "named later", size=1 << 40)),
        *(ev.StopProfileSectionEvent(3), ev.DestroyProfileSectionEvent(3)),
    ]
    assert played(strict, events) == [
        *("fact KOKKOS_VERSION=5.1.0", "section halo", "start 900"),
        "allocate CudaUVM x 0x10 1099511627776",
        *("copy Cuda to 0x20 <- Host from 0x30 8", "fence wait @2000000", "end fence", "end copy"),
        *("for a @1000001", "region compiling f", "end region", "end for"),
        *("scan é @1", "end scan", "modify d 0x40 1", "sync d 0x50 0"),
        *("deallocate CudaUVM x 0x10 1099511627776", "stop 900", "destroy 900"),
    ]


def test_a_tool_gets_the_same_under_run_and_in_both_replays(strict, script, cli, capfd):
    twice = ["--tool", strict, "--tool", os.path.relpath(strict)]
    live = cli("run", "-o", "t", *twice, script(PROGRAM))
    assert (live.returncode, live.stdout, heard()) == (0, "result\nstrict tool is done\n", CALLS)
    assert "libstrict.so" not in live.stderr
    replayed = cli("events", "t", "--tool", strict)
    assert (replayed.returncode, replayed.stdout, heard()) == (0, "strict tool is done\n", CALLS)
    assert "any times that it gives are those of the replay" in replayed.stderr
    for _ in range(2):  # the tool aborts if it is started twice
        kprof.load("t").replay(KokkosTool(Path(strict)))
        assert heard() == CALLS


def test_arguments_follow_a_programs_name_unless_kokkos_would_give_none(strict, monkeypatch):
    monkeypatch.setenv("KOKKOS_TOOLS_ARGS", " first  second ")
    KokkosTool(strict).finalize()
    assert heard() == ["arg second"]
    KokkosTool(strict, ["two words", "10"]).finalize()
    assert heard() == ["arg two words", "arg 10"]
    with pytest.raises(TypeError, match="a list of words"):
        KokkosTool(strict, "-v 10")


def test_what_tools_abort_on_is_made_bearable(strict):
    events = [
        *(ev.PopRegionEvent(), ev.EndParallelForEvent(9), ev.StartProfileSectionEvent(9)),
        *(ev.DeallocateDataEvent(block()), ev.AllocateDataEvent(block("HBW", ""))),
        *(ev.AllocateDataEvent(block("HBW", size=16)), ev.AllocateDataEvent(block(), pid=2)),
        *(ev.CreateProfileSectionEvent("", 1), *[ev.StartProfileSectionEvent(1)] * 2),
        *(ev.BeginParallelForEvent("", 1, 1), ev.BeginParallelForEvent("\0\ud800", 1, 2)),
        *(ev.EndParallelForEvent(1), ev.EndParallelForEvent(2), ev.PushRegionEvent("open")),
    ]
    assert played(strict, events) == [
        *("allocate Host (no name) 0x10 8", "deallocate Host (no name) 0x10 8"),
        *("allocate Host x 0x10 16", "allocate Host x 0x11 8", "section (no name)", "start 900"),
        *("for (no name) @1", r"region \x00\ud800", "end region", "end for"),
        *("region open", "end region", "stop 900", "destroy 900"),
    ]


def test_spans_too_deep_for_a_tool_are_left_out_and_counted(strict, capsys):
    events = [ev.PushRegionEvent("r")] * 600 + [ev.PopRegionEvent()] * 101 + [ev.ProfileEvent("m")]
    assert played(strict, events)[499:502] == ["region r", "end region", "mark m"]
    assert "was not told of 100 spans over 500 deep" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(12))
def test_overlapping_tracks_give_each_span_once_under_its_own_parent(strict, seed, monkeypatch):
    monkeypatch.setattr(_stack, "MAX_STEPS_IN_MEMORY", 7)
    rng, events, parents = random.Random(seed), [], {}
    stacks = {(pid, track): [] for pid in (1, 2) for track in range(1 + seed % 3)}
    for number in range(1, 300):
        (pid, track), stack = rng.choice(list(stacks.items()))
        where = {"pid": pid, "track_id": track}
        if stack and rng.random() < 0.6:
            events.append(stack.pop()[1])
            continue
        parents[str(number)] = stack[-1][0] if stack else None
        if rng.random() < 0.5:
            events.append(ev.PushRegionEvent(str(number), **where))
            stack.append((str(number), ev.PopRegionEvent(**where)))
        else:
            events.append(ev.BeginParallelForEvent(str(number), 1, number, **where))
            stack.append((str(number), ev.EndParallelForEvent(number, **where)))
    opened = [(None, None)]
    for kind, name, *_ in map(str.split, played(strict, events)):
        if kind == "end":
            opened.pop()
            continue
        parent = parents.pop(name)
        is_guest = kind == "for" and parent is None and opened[-1][0] == "region"
        assert is_guest or opened[-1][1] == parent
        opened.append((kind, name))
    assert not parents


def test_a_workers_kernel_passes_at_once_while_its_launcher_waits_in_a_region(strict, capsys):
    with kprof.register(KokkosTool(strict)), kprof.region("main"):
        thread = threading.Thread(target=kprof.kernel("k")(lambda: kprof.mark("inside")))
        thread.start()
        thread.join()
    assert heard() == ["region main", "for k @1", "mark inside", "end for", "end region"]
    assert capsys.readouterr().err == ""


def test_spans_that_had_to_wait_are_said_to_be_mistimed(strict, capsys):
    async def task(name):
        with kprof.region(name):
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(task("a"), task("b"))

    with kprof.register(KokkosTool(strict)):
        asyncio.run(main())
    assert heard() == ["region a", "end region", "region b", "end region"]
    assert "libstrict.so got 1 span late" in capsys.readouterr().err


@c_engine_only
def test_compiled_code_is_counted_and_said_to_be_mistimed(strict, capsys):
    import numba

    @numba.njit
    def steps():
        for _ in range(3):
            with kprof.kernel("step"):
                pass

    with kprof.register(KokkosTool(strict), ev.BeginParallelForEvent):
        steps()
    assert Counter(line.split(" @")[0] for line in heard()) == {"for step": 3, "end for": 3}
    assert "got 3 spans late" in capsys.readouterr().err


def test_types_and_filters_leave_pairs_whole(strict):
    def program():
        with kprof.region("a"), kprof.region("b"), kprof.kernel("k"):
            pass

    with kprof.register(tool := KokkosTool(strict), ev.PopRegionEvent):
        program()
    assert heard() == ["region a", "region b", "end region", "end region"]
    with pytest.raises(TypeError, match="make a new KokkosTool"):
        kprof.register(tool)
    with kprof.register(filtered(KokkosTool(strict), "k")):
        program()
    assert heard() == ["for k @1", "end for"]


def test_the_tools_fence_waits_for_the_devices(strict, monkeypatch):
    waits = []
    monkeypatch.setattr(annotations, "device_fences", [lambda name, *_: waits.append(name)])
    with kprof.register(KokkosTool(strict)):
        kprof.mark("wait")
    assert (heard(), waits) == (["mark wait"], ["a Kokkos tool's fence"])


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize(("forced", "wanted"), [(True, True), (False, True), (False, False)])
def test_a_tool_that_asks_for_fences_gets_them_only_with_fence(
    strict, stub, forced, wanted, monkeypatch, capsys
):
    from kprof.integrations.cuda import waits
    from support.cuda_helpers import bench, profiled

    gpu, done = bench(stub), []
    monkeypatch.setattr(waits, "FORCED", forced)
    monkeypatch.setenv("KPROF_FENCE", str(int(forced)))
    if not wanted:
        monkeypatch.setenv("STRICT_NO_FENCES", "1")

    def note(event):
        done.append("end for" in next(Path().glob("tool-*.log")).read_text())

    watch = kprof.EventSet(end_parallel_for=note, end_fence=note)
    with kprof.register(KokkosTool(strict)), kprof.register(watch), profiled():
        gpu.spin[1, 1](10**6, gpu.x)
    assert heard() == ["for cuda_kernels.spin @2000001", "end for"]
    assert done == ([False, True] if forced else [True])
    assert ("add --fence" in capsys.readouterr().err) == (wanted and not forced)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_worker_has_a_tool_of_its_own(strict, script, cli, method):
    source = f"""
        import multiprocessing, kprof
        def work():
            with kprof.kernel("work"):
                pass
        if __name__ == "__main__":
            with kprof.region("main"):
                with multiprocessing.get_context("{method}").Pool(1) as pool:
                    pool.apply(work)
    """
    done = cli("run", "--tool", strict, "--tool-args=-v 10", script(source))
    assert (done.returncode, done.stdout) == (0, "strict tool is done\n" * 2), done.stderr
    assert sorted(map(between, finished_logs())) == [
        ["arg -v", "arg 10", "for work @1", "end for"],
        ["arg -v", "arg 10", "region main", "end region"],
    ]


def test_a_forked_child_leaves_a_registered_tool_to_its_parent(strict, script, python):
    source = f"""
        import os, kprof
        from kprof.listeners.kokkos import KokkosTool
        with kprof.register(KokkosTool({strict!r})), kprof.region("main"):
            child = os.fork()
            kprof.mark("parent" if child else "child")
        assert not child or os.wait()[1] == 0
    """
    done = python(script(source))
    assert (done.returncode, done.stderr) == (0, "")
    assert heard() == ["region main", "mark parent", "end region"]


def test_a_filter_finds_the_next_tool_of_its_chain_each_time(strict, script):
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
    chain = f"{compiled(script(source, 'filter.c'), 'libfilter.so')};{strict}"
    for _ in range(2):
        with kprof.register(KokkosTool(chain)), kprof.region("unseen"):
            kprof.mark("seen")
        assert finished_logs() == [["init 1 20240906", "mark seen", "finalize"]]


def test_a_bad_library_is_one_line_before_the_program_starts(strict, script, cli):
    compiled(script("int other;", "other.c"), "libother.so")
    script("not a library" * 9, "libtext.so")
    for flags, words in [
        (["--tool", "libother.so"], "exports no kokkosp_ function"),
        (["--tool", "libtext.so"], "libtext.so cannot be loaded"),
        (["--tool", f"{strict}:libother.so"], "separate libraries with ';'"),
        (["--tool", strict, "--tool-args=--bad"], "ended its process as it loaded (status 3)"),
        (["--tool-args=1"], "add --tool path/to/libtool.so"),
    ]:
        done = cli("run", *flags, script(PROGRAM))
        assert_one_line_error(done, words)
        assert done.stdout == ""


def test_ctrl_c_at_any_point_leaves_the_tool_balanced(strict):
    def interrupt(frame, what, _):
        nonlocal left
        if what in ("call", "c_return") and "kokkos" + os.sep in frame.f_code.co_filename:
            left -= 1
            if not left:
                raise KeyboardInterrupt

    events = [ev.PushRegionEvent("r"), ev.BeginParallelForEvent("k", 1, 1)]
    events += [ev.EndParallelForEvent(1), ev.PopRegionEvent()]
    tool, interrupts = KokkosTool(strict), 0
    for left in range(1, 60):  # noqa: B007
        for event in events:
            try:
                sys.setprofile(interrupt)
                tool(event)
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.setprofile(None)
    tool.finalize()
    kinds = Counter(line.split()[0] for line in heard())
    assert interrupts > 30 and kinds["end"] == kinds["region"] + kinds["for"] > 60
