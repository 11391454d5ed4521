"""Sections, which may overlap each other and regions."""

import threading

import pytest

import kprof
from kprof import events as ev
from support.helpers import MS, kinds, recorded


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


def test_a_sections_events_stay_paired_under_misuse(received):
    section = kprof.Section("halo")
    for step in (section.stop, section.start, section.start, section.close, section.close):
        step()
    section_id = section.section_id
    assert received == [
        ev.CreateProfileSectionEvent("halo", section_id),
        ev.StartProfileSectionEvent(section_id),
        ev.StopProfileSectionEvent(section_id),
        ev.DestroyProfileSectionEvent(section_id),
    ]
    with pytest.raises(ValueError, match="'halo' is closed"):
        section.start()


def test_each_later_listener_and_recording_gets_one_create_event(received):
    section = kprof.Section("old")
    late = []
    with recorded() as result, kprof.register(late.append), section:
        pass
    expected = ["CreateProfileSection", "StartProfileSection", "StopProfileSection"]
    assert kinds(received) == kinds(late) == kinds(result.trace.events()) == expected


def test_a_section_left_running_is_unfinished(clock):
    with recorded() as result:
        kprof.Section("s").start()
        clock.advance(4)
    row = result.row("s")
    assert (row["calls"], row["unfinished"], row["total_ns"], row["p50_ns"]) == (0, 1, 4 * MS, None)
