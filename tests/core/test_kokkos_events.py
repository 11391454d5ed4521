"""Kokkos's events in a Python process."""

import asyncio
import ctypes
import os
import threading

import pytest

import kprof
from kprof import events as ev
from kprof.core.kokkos import OLD_TOOLS_VARIABLE, TOOLS_VARIABLE, library, variables
from kprof.tracefile import layout
from support.fake_kokkos import CUDA, OPENMP, Kokkos
from support.helpers import MS, c_engine_only, kinds, recorded

pytestmark = c_engine_only


@pytest.fixture
def kokkos():
    """Calls kprof's Kokkos entry points as Kokkos would.

    The tool is never initialized, since that cannot be undone within the process.
    """
    return Kokkos(library())


def test_kernels_nest_under_python_regions_with_their_times(kokkos, clock):
    with recorded() as result, kprof.region("solve"):
        kokkos.call("push_profile_region", "step")
        for pattern in ("parallel_for", "parallel_reduce", "parallel_scan", "fence"):
            with kokkos.span(pattern, pattern):
                clock.advance(2)
        kokkos.call("pop_profile_region")
    inside = dict.fromkeys(("parallel_for", "parallel_reduce", "parallel_scan", "fence"), {})  # noqa: RUF024
    assert result.shape == {"solve": {"step": inside}}
    rows = [result.row(name) for name in inside]
    assert [row["kind"] for row in rows] == ["for", "reduce", "scan", "fence"]
    assert {(row["space"], row["total_ns"]) for row in rows} == {("OpenMP", 2 * MS)}
    assert (result.row("solve")["total_ns"], result.codes) == (8 * MS, [])


def test_python_and_kokkos_share_one_series_of_ids(kokkos):
    with recorded() as result:
        first = kokkos.kernel("a")
        with kprof.kernel("b"):
            pass
        last = kokkos.kernel("c", "fence")
        sections = [kokkos.section("a"), kprof.Section("b").section_id, kokkos.section("c")]
    ids = [e.event_id for e in result.trace.events() if isinstance(e, ev.BeginEvent)]
    assert (ids[0], ids[2]) == (first, last)
    assert ids == sorted(set(ids))
    assert sections == sorted(set(sections))


def test_listeners_and_replays_get_the_same_events(kokkos):
    device = ev.AllocDescriptor("Cuda", "x", 0x1080, 800)
    host = ev.AllocDescriptor("Host", "x_mirror", 0x9080, 800)
    received = []
    with recorded() as result, kprof.register(received.append):
        kokkos.allocate("Cuda", "x", 0x1000, 800)
        kokkos.call("dual_view_modify", "x_mirror", 0x9000, False)
        with kokkos.copy(("Cuda", "x", 0x1080), ("Host", "x_mirror", 0x9080), 800):
            wait = kokkos.kernel("wait", "fence", CUDA)
        kokkos.call("dual_view_sync", "x", 0x1000, True)
        section = kokkos.section("halo")
        for step in ("start", "stop", "destroy"):
            kokkos.call(f"{step}_profile_section", section)
        kokkos.call("profile_event", b"caf\xe9")
        kokkos.deallocate("Cuda", "x", 0x1000, 800)
    assert received == list(result.trace.events())
    assert received == [
        ev.AllocateDataEvent(ev.AllocDescriptor("Cuda", "x", 0x1000, 800)),
        ev.DualViewModifyEvent("x_mirror", 0x9000, False),
        ev.BeginDeepCopyEvent(device, host),
        ev.BeginFenceEvent("wait", CUDA, wait),
        ev.EndFenceEvent(wait),
        ev.EndDeepCopyEvent(),
        ev.DualViewSyncEvent("x", 0x1000, True),
        ev.CreateProfileSectionEvent("halo", section),
        ev.StartProfileSectionEvent(section),
        ev.StopProfileSectionEvent(section),
        ev.DestroyProfileSectionEvent(section),
        ev.ProfileEvent("caf\\xe9"),
        ev.DeallocateDataEvent(ev.AllocDescriptor("Cuda", "x", 0x1000, 800)),
    ]
    assert [e.time_ns for e in received] == [e.time_ns for e in result.trace.events()]
    assert str(received[6]) == 'DualViewSyncEvent: {name = "x", ptr = 0x1000, on_device = True}'


def test_events_are_queued_until_pythons_next_event_and_keep_their_order(kokkos, received):
    with kprof.region("outer"):
        kokkos.kernel("k")
        assert kinds(received) == ["PushRegion"]
    assert kinds(received) == ["PushRegion", "BeginParallelFor", "EndParallelFor", "PopRegion"]


def test_copies_have_their_spaces_and_a_fill_stays_in_one_space(kokkos):
    with recorded() as result:
        for dst, src in [("x", "x_mirror"), ("x", "Scalar"), ("x", "")]:
            with kokkos.copy(("HIP", dst, 0x1000), ("Host", src, 0x2000), 64):
                pass
        with kokkos.copy(("Host", "a", 0x3000), ("Host", "b", 0x2000), 8):
            pass
    keys = ("space", "src_space", "dst_space", "bytes")
    assert {row["name"]: tuple(map(row.get, keys)) for row in result["rows"]} == {
        "x_mirror -> x": ("HIP", "Host", "HIP", 64),
        "Scalar -> x": ("HIP", "HIP", "HIP", 64),
        "(unmanaged) -> x": ("HIP", "Host", "HIP", 64),
        "b -> a": ("Serial", "Host", "Host", 8),
    }


def test_memory_is_kept_by_space_even_at_one_address(kokkos):
    with recorded() as result:
        with kprof.region("setup"):
            kokkos.allocate("Host", "h", 0x1000, 100)
            kokkos.allocate("S" * 64, "d", 0x1000, 300)  # no room for a terminator
        with recorded(memory=True):  # stopping this clears the table of NumPy's blocks
            pass
        kokkos.deallocate("Host", "h", 0x1000, 100)
        kokkos.deallocate("Host", "never seen", 0x5000, 9)
    actual = {m["space"]: (m["peak_bytes"], m["live_bytes"]) for m in result["memory"]}
    assert actual == {"Host": (100, 0), "S" * 64: (300, 300)}
    assert result.row("setup")["allocated_bytes"] == 400


def test_a_pause_never_separates_a_begin_from_its_end(kokkos):
    received = []
    with recorded() as result, kprof.register(received.append):
        kokkos.allocate("Host", "seen", 0x1000, 8)
        with kokkos.span("before"):
            kokkos.call("profile_event", "kprof.pause")
            kokkos.kernel("during")
        kokkos.allocate("Host", "unseen", 0x2000, 8)
        kokkos.deallocate("Host", "seen", 0x1000, 8)
        kokkos.call("push_profile_region", "unseen")
        section = kokkos.section("late")
        kokkos.call("start_profile_section", section)
        with kokkos.span("unseen"):
            kprof.resume()
        kokkos.call("pop_profile_region")
        kokkos.deallocate("Host", "unseen", 0x2000, 8)
        for step in ("stop", "start", "destroy"):
            kokkos.call(f"{step}_profile_section", section)
    assert received == list(result.trace.events())
    assert kinds(received) == [
        *("AllocateData", "BeginParallelFor", "EndParallelFor", "DeallocateData"),
        *(f"{step}ProfileSection" for step in ("Create", "Start", "Stop", "Destroy")),
    ]
    assert result.codes == []


def test_what_began_before_the_recording_is_left_out(kokkos):
    kokkos.call("push_profile_region", "early")
    early = kokkos.begin("early")
    with recorded() as result:
        kokkos.call("end_parallel_for", early)
        kokkos.call("pop_profile_region")
        kokkos.kernel("late")
    assert (result.calls, result.codes) == ({"late": 1}, [])


def test_misuse_is_reported_or_ignored_and_closes_no_python_span(kokkos):
    with recorded() as result, kprof.region("outer"):
        kokkos.call("pop_profile_region")
        kokkos.call("end_parallel_for", 12345)
        kokkos.call("end_deep_copy")
        kokkos.call("stop_profile_section", 0xFFFFFFF)
        with kokkos.span(None):
            kokkos.begin("thrown out of")
    assert result.shape == {"outer": {"": {"thrown out of": {}}}}
    assert {f["data"]["cause"] for f in result["findings"]} == {"stray-pop", "closed-by-parent"}


def test_popping_a_region_ends_a_kernel_that_threw_an_exception(kokkos):
    with recorded() as result:
        kokkos.call("push_profile_region", "attempt")
        kokkos.begin("thrown out of")
        kokkos.call("pop_profile_region")
        kokkos.kernel("after")
    assert result.shape == {"attempt": {"thrown out of": {}}, "after": {}}
    assert [f["data"]["cause"] for f in result["findings"]] == ["closed-by-parent"]


def test_names_are_told_apart_by_content_not_by_address(kokkos):
    names = [f"Functor<{'x' * 70}{n:05}{'y' * 70}>" for n in range(5000)]  # more than are cached
    buffer = ctypes.create_string_buffer(200)
    with recorded() as result:
        for name in names * 2:
            buffer.value = name.encode()
            kokkos.kernel(buffer)
        kokkos.kernel(buffer, dev_id=CUDA)
        kokkos.kernel(buffer, "parallel_scan")
    actual = {(row["name"], row["kind"], row["space"]): row["calls"] for row in result["rows"]}
    assert actual == {
        **{(name, "for", "OpenMP"): 2 for name in names},
        (names[-1], "for", "Cuda"): 1,
        (names[-1], "scan", "OpenMP"): 1,
    }


def test_spans_past_the_depth_limit_are_counted_and_pairing_recovers(kokkos):
    with recorded() as result:
        with kprof.region("outer"):
            for _ in range(layout.MAX_DEPTH - 1):
                kprof.push_region("deep")
            kokkos.kernel("dropped")
            with kokkos.copy(("Host", "a", 1), ("Host", "b", 2), 8):
                pass
        kokkos.kernel("after")
    assert (result["dropped_events"], result.shape["after"]) == (4, {})


def test_each_thread_and_task_has_its_own_nesting(kokkos):
    async def task(name):
        with kprof.region(name):
            await asyncio.sleep(0)
            kprof.mark("resumed")
            kokkos.kernel(f"of {name}")

    async def both():
        await asyncio.gather(task("a"), task("b"))

    with recorded() as result:
        asyncio.run(both())
        with kprof.region("main"):
            thread = threading.Thread(target=kokkos.kernel, args=("aside", "fence", OPENMP))
            thread.start()
            thread.join()
    assert result.shape == {"a": {"of a": {}}, "b": {"of b": {}}, "main": {}, "aside": {}}


def test_the_variables_are_set_only_while_there_is_a_recording_or_listener(monkeypatch):
    monkeypatch.setenv(TOOLS_VARIABLE, "/elsewhere/libkprof.so;theirs.so")
    monkeypatch.delenv(OLD_TOOLS_VARIABLE, raising=False)
    before = dict(os.environ)
    for start in (kprof.record, lambda: kprof.register(print)):
        with start():
            assert os.environ[TOOLS_VARIABLE] == f"{library()};theirs.so"
            assert OLD_TOOLS_VARIABLE not in os.environ
        assert os.environ == before
    with kprof.record(auto=False):
        assert os.environ[TOOLS_VARIABLE] == before[TOOLS_VARIABLE]
    with kprof.record():
        os.environ[TOOLS_VARIABLE] = "the program's"
    assert os.environ[TOOLS_VARIABLE] == "the program's"


def test_a_tool_in_the_old_variable_follows_kprof_in_both_variables():
    expected = f"{library()};old.so"
    actual = variables({OLD_TOOLS_VARIABLE: "old.so"})
    assert actual == {TOOLS_VARIABLE: expected, OLD_TOOLS_VARIABLE: expected}
