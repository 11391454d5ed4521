import pkgutil
import threading

import numpy as np
import pytest

import kprof
from kprof import events as ev
from support.helpers import MS, kinds, next_line, recorded


@pytest.mark.parametrize(
    ("kind", "begin"),
    [
        ("for", ev.BeginParallelForEvent),
        ("reduce", ev.BeginParallelReduceEvent),
        ("scan", ev.BeginParallelScanEvent),
    ],
)
def test_a_kernel_emits_its_kinds_pair_with_a_new_id_each_time(heard, kind, begin):
    for _ in range(2):
        with kprof.kernel("k", kind=kind):
            pass
    first, second = heard[0].event_id, heard[2].event_id
    end, serial = ev.paired_event(begin), ev.device_id("Serial")
    assert heard == [begin("k", serial, first), end(first), begin("k", serial, second), end(second)]
    assert first != second


def test_regions_marks_and_fences(heard):
    kprof.push_region("io")
    kprof.mark(name="read")
    kprof.fence("wait")
    kprof.pop_region()
    fence = heard[2].event_id
    assert heard == [
        ev.PushRegionEvent("io"),
        ev.ProfileEvent("read"),
        ev.BeginFenceEvent("wait", ev.device_id("Serial", instance=0), fence),
        ev.EndFenceEvent(fence),
        ev.PopRegionEvent(),
    ]


def test_each_form_knows_its_place_in_the_source():
    with recorded() as result:
        lines = {"with": next_line()}
        with kprof.region("with"):
            pass
        lines["push"] = next_line()
        kprof.push_region("push")
        kprof.pop_region()
        lines["fence"] = next_line()
        kprof.fence("fence")
        lines["section"] = next_line()
        section = kprof.Section("section")
        with section:
            pass
    assert {r["name"]: (r["file"], r["line"]) for r in result["rows"]} == {
        name: (__file__, line) for name, line in lines.items()
    }


def test_declared_work_is_summed_over_calls():
    big = kprof.kernel("big", bytes=2**62, flops=1e3)(lambda: None)
    with recorded() as result:
        for n in (1, 2, 3, 4):
            big()
            with kprof.kernel("varies", bytes=np.int64(n)), kprof.kernel("unknown"):
                pass
    assert {row["name"]: (row["bytes"], row["flops"]) for row in result["rows"]} == {
        "big": (2**64, 4000),
        "varies": (10, None),
        "unknown": (None, None),
    }


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kprof.region(3), TypeError, "needs a str"),
        (lambda: kprof.kernel(b"k"), TypeError, "needs a str"),
        (lambda: kprof.push_region(None), TypeError, "needs a str"),
        (lambda: kprof.push_region(), TypeError, "'name'"),
        (lambda: kprof.mark(1), TypeError, "needs a str"),
        (lambda: kprof.fence(1), TypeError, "needs a str"),
        (lambda: kprof.Section(1), TypeError, "needs a str"),
        (lambda: kprof.kernel("k", kind="map"), ValueError, "'for', 'reduce' or 'scan'"),
        (lambda: kprof.kernel("k", bytes=-1), ValueError, "bytes must be from 0"),
        (lambda: kprof.kernel("k", flops=float("nan")), ValueError, "flops must be from 0"),
        (lambda: kprof.kernel("k", bytes="8"), TypeError, "bytes must be a number"),
        (lambda: kprof.region().__enter__(), TypeError, "needs a name"),
        (lambda: kprof.region(threading.Thread), TypeError, "annotate its methods"),
        (lambda: kprof.region("r")(3), TypeError, "a function or a property"),
    ],
)
def test_bad_input_is_refused_even_with_nothing_listening(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_decorator_comes_alive_long_after_decoration():
    function = kprof.region("late")(lambda: 1)
    function()
    for _ in range(2):
        with recorded() as result:
            function()
        assert result.calls == {"late": 1}


def test_sections_overlap_each_other_and_regions(clock):
    with recorded() as result:
        a, b = kprof.Section("A"), kprof.Section("B")
        a.start()
        clock.advance(3)
        with kprof.region("r"):
            b.start()
            clock.advance(2)
            a.stop()
        clock.advance(2)
        thread = threading.Thread(target=b.stop)
        thread.start()
        thread.join()
        clock.advance(1)
    assert {row["name"]: row["total_ns"] // MS for row in result["rows"]} == {
        "A": 5,
        "B": 4,
        "r": 2,
    }
    assert (result.codes, result["untracked_ns"], result.shape) == ([], 1 * MS, {"r": {}})


def test_a_sections_events_stay_paired_under_misuse(heard):
    section = kprof.Section("halo")
    for step in (section.stop, section.start, section.start, section.close, section.close):
        step()
    number = section.section_id
    assert heard == [
        ev.CreateProfileSectionEvent("halo", number),
        ev.StartProfileSectionEvent(number),
        ev.StopProfileSectionEvent(number),
        ev.DestroyProfileSectionEvent(number),
    ]
    with pytest.raises(ValueError, match="'halo' is closed"):
        section.start()


def test_an_old_section_is_introduced_once_to_each_newcomer(heard):
    section, late = kprof.Section("old"), []
    with recorded() as result, kprof.register(late.append), section:
        pass
    expected = ["CreateProfileSection", "StartProfileSection", "StopProfileSection"]
    assert kinds(heard) == kinds(late) == kinds(result.trace.events()) == expected


def test_a_section_left_running_is_unfinished(clock):
    with recorded() as result:
        kprof.Section("s").start()
        clock.advance(4)
    row = result.row("s")
    assert (row["calls"], row["unfinished"], row["total_ns"], row["p50_ns"]) == (0, 1, 4 * MS, None)


def test_pause_silences_listeners_and_recording_and_one_resume_is_enough(heard, clock):
    with recorded() as result:
        clock.advance(1)
        kprof.pause()
        kprof.pause()
        with kprof.kernel("hidden"):
            kprof.mark("hidden")
            clock.advance(10)
        kprof.resume()
        with kprof.kernel("shown"):
            clock.advance(2)
    assert kinds(heard) == ["BeginParallelFor", "EndParallelFor"]
    assert (result.calls, result["marks"]) == ({"shown": 1}, [])
    assert [result[key] // MS for key in ("wall_ns", "paused_ns", "untracked_ns")] == [13, 10, 1]


def test_a_million_names_with_nothing_listening_take_no_memory(script, python):
    name = script("""
        import resource, kprof

        def annotate(names):
            for name in names:
                with kprof.region(f"region {name}"):
                    kprof.push_region(f"never popped {name}")

        annotate(range(1000))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        annotate(range(500_000))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """)
    # A shell in between, since a child's peak starts from that of the process it was forked from.
    done = python("-c", f"import os, sys; os.system(sys.executable + ' {name}')")
    assert int(done.stdout) < 1000  # kilobytes


def test_importing_kprof_loads_nothing_heavy(python):
    done = python("-c", "import sys, kprof; kprof.EventSet; print(*sys.modules)")
    assert "kprof" in done.stdout.split()
    assert not {"numpy", "numba", "rich", "textual", "asyncio"} & set(done.stdout.split())


def test_every_exported_name_resolves_and_none_is_a_submodule():
    assert all(getattr(kprof, name) is not None for name in kprof.__all__)
    assert not set(kprof.__all__) & {module.name for module in pkgutil.iter_modules(kprof.__path__)}
    assert set(kprof.__all__) <= set(dir(kprof))


def test_an_annotation_that_is_kept_stays_itself_however_many_follow():
    kept = [kprof.region(f"kept {number}") for number in range(20)]

    with kprof.record(auto=False) as recording:
        for number, annotation in enumerate(kept):
            with kprof.kernel(f"brief {number}"), kprof.region("inner"):
                pass
            with annotation:
                pass
    rows = {
        (row["name"], row["kind"]): row["calls"] for row in recording.summary().to_dict()["rows"]
    }
    expected = {
        (f"{n} {i}", k): 1 for n, k in (("kept", "region"), ("brief", "for")) for i in range(20)
    }
    assert rows == expected | {("inner", "region"): 20}
