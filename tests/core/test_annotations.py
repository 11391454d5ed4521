"""Regions, kernels, fences, marks and pausing, as users write them."""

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
def test_a_kernel_emits_the_begin_and_end_of_its_kind_with_a_new_id_each_time(
    received, kind, begin
):
    for _ in range(2):
        with kprof.kernel("k", kind=kind):
            pass
    first, second = received[0].event_id, received[2].event_id
    end = ev.paired_event(begin)
    serial = ev.device_id("Serial")
    assert received == [
        begin("k", serial, first),
        end(first),
        begin("k", serial, second),
        end(second),
    ]
    assert first != second


def test_regions_marks_and_fences(received):
    kprof.push_region("io")
    kprof.mark(name="read")
    kprof.fence("wait")
    kprof.pop_region()
    fence = received[2].event_id
    assert received == [
        ev.PushRegionEvent("io"),
        ev.ProfileEvent("read"),
        ev.BeginFenceEvent("wait", ev.device_id("Serial", instance=0), fence),
        ev.EndFenceEvent(fence),
        ev.PopRegionEvent(),
    ]


def test_each_kind_of_annotation_records_its_source_location():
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


def test_a_function_decorated_before_the_recording_is_recorded():
    function = kprof.region("late")(lambda: 1)
    function()
    for _ in range(2):
        with recorded() as result:
            function()
        assert result.calls == {"late": 1}


def test_pause_silences_listeners_and_recording_and_one_resume_is_enough(received, clock):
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
    assert kinds(received) == ["BeginParallelFor", "EndParallelFor"]
    assert (result.calls, result["marks"]) == ({"shown": 1}, [])
    assert [result[key] // MS for key in ("wall_ns", "paused_ns", "untracked_ns")] == [13, 10, 1]


def test_every_exported_name_resolves_and_none_is_a_submodule():
    assert all(getattr(kprof, name) is not None for name in kprof.__all__)
    assert not set(kprof.__all__) & {module.name for module in pkgutil.iter_modules(kprof.__path__)}
    assert set(kprof.__all__) <= set(dir(kprof))


def test_an_annotation_that_is_kept_is_not_reused_for_later_ones():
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
    expected = {("inner", "region"): 20}
    for number in range(20):
        expected[f"kept {number}", "region"] = 1
        expected[f"brief {number}", "for"] = 1
    assert rows == expected
