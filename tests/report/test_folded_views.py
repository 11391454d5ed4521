"""What reports, exports and listings of events show of a trace that was folded."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import kprof
from kprof.analysis.timeline.stream import SpanStream
from kprof.report.html.inline import fragment
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.events import EventStream
from kprof.tracefile.read.run import open_run
from support import forged
from support.folding import CALLS_TO_FILL, SIZE_LIMIT, write_busy
from support.forged import MS

LIMIT = 160 << 10
CALLS = 1200
STEP, BLOCK = forged.label("step\x1b<b>", fmt.FOR), forged.label("x", fmt.MEMORY, file="Host")
FOLDED = re.compile(r"The timeline is whole only after [\d.]+ m?s: at the size limit")


def work(file, calls, first=0):
    """Write calls that take 1 ms at first and 2 ms from the 600th. Every tenth leaks."""
    for call in range(first, first + calls):
        file.put(fmt.ALLOCATE, BLOCK, 0, {fmt.FIELD_ADDRESS: call, fmt.FIELD_BYTES: 10})
        file.span(STEP, 9 * MS if call == 100 else MS if call < 600 else 2 * MS)
        if call % 10:
            file.put(fmt.DEALLOCATE, BLOCK, 0, {fmt.FIELD_ADDRESS: call, fmt.FIELD_BYTES: 10})


def write(folder, **options):
    file = forged.File(folder, 100, **options)
    file.put(fmt.BEGIN, forged.label("solve"))
    work(file, CALLS)
    file.put(fmt.END, forged.label("solve"))
    file.span(forged.label("save"), 10 * MS)
    file.end()
    return str(folder)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write(tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    return write(tmp_path_factory.mktemp("folded"), max_size=LIMIT)


@pytest.fixture(scope="module")
def totals(tmp_path_factory):
    return write(tmp_path_factory.mktemp("totals"), flags=fmt.FILE_TOTALS_ONLY)


def timeline_from_ns(trace):
    from_ns = kprof.load(trace).summary().to_dict()["folding"]["timeline_from_ns"]
    assert 110 * MS < from_ns < 1700 * MS
    return from_ns


def test_the_report_shows_a_kernel_getting_slower_and_its_slowest_call(folded, totals, whole):
    for trace, sentence in ((folded, FOLDED.pattern), (totals, "There is no timeline")):
        summary = kprof.load(trace).summary()
        text, html = str(summary), fragment(summary.to_dict())
        assert re.search(sentence, text) and re.search(sentence, html)
        assert re.search(r"step\\x1b<b> +[▄▅]{4,}[▅▆▇]?█{8,} +1\.\d\d ms +2\.00 ms\n", text)
        for view in (text, html):
            assert "slowest: 9.00 ms at 100 ms, 2.00 ms at 608 ms, 2.00 ms at 610 ms" in view
        assert "\x1b" not in html and "step\\x1b<b>" not in html
    assert not re.search("timeline|slowest", str(kprof.load(whole).summary()))


def test_a_slow_first_call_does_not_hide_that_a_kernel_gets_slower():
    file = forged.File("t", 100, flags=fmt.FILE_TOTALS_ONLY)
    file.span(STEP, 3 * MS)
    file.span(forged.label("setup"), 200 * MS)
    for call in range(3000):
        file.span(STEP, MS // 10 if call < 2000 else MS // 2)
    file.end()
    assert re.search(r"█ +▂{4,}[▃-▇]?█{8,} +1[01]\d us +500 us\n", str(kprof.load("t").summary()))


def test_the_spans_that_remain_are_those_that_end_after_the_folded_part(folded, whole):
    from_ns, expected = timeline_from_ns(folded), kprof.load(whole).spans()
    with pytest.warns(RuntimeWarning, match=f"{FOLDED.pattern}.*without their first part"):
        spans = kprof.load(folded).spans()
    end_ns = expected["start_ns"] + expected["duration_ns"]
    remains = end_ns > from_ns
    assert spans["name"][0] == "solve"
    for key in ("name", "depth"):
        assert spans[key].tolist() == expected[key][remains].tolist()
    assert spans["start_ns"].tolist() == expected["start_ns"][remains].clip(from_ns).tolist()
    assert (spans["start_ns"] + spans["duration_ns"]).tolist() == end_ns[remains].tolist()


def test_spans_that_began_in_the_folded_part_remain_however_they_end():
    file = forged.File("t", 100, max_size=LIMIT)
    file.put(fmt.SECTION_START, forged.label("section", fmt.SECTION), 0, {fmt.FIELD_SECTION: 1})
    for name in ("never ends", "ends last", "ends early"):
        file.put(fmt.BEGIN, forged.label(name))
    work(file, CALLS - 100)
    file.put(fmt.END, forged.label("ends early"))
    work(file, 100, CALLS - 100)
    file.put(fmt.END, forged.label("ends last"))
    file.end()
    with pytest.warns(RuntimeWarning, match=FOLDED):
        spans = kprof.load("t").spans()
    columns = (spans[key].tolist() for key in ("name", "depth", "unfinished", "start_ns"))
    from_ns = timeline_from_ns("t")
    assert {span for span in zip(*columns, strict=True) if "step" not in span[0]} == {
        ("section", 0, True, from_ns),
        ("never ends", 0, True, from_ns),
        ("ends last", 1, False, from_ns),
        ("ends early", 2, False, from_ns),
    }


@pytest.mark.filterwarnings("ignore:The timeline is whole only after")
def test_a_random_programs_spans_are_those_of_its_whole_timeline_cut_at_the_fold():
    seed = 1
    write_busy("whole", seed, filler=CALLS_TO_FILL)
    write_busy("folded", seed, filler=CALLS_TO_FILL, **SIZE_LIMIT)
    from_ns = kprof.load("folded").summary().to_dict()["folding"]["timeline_from_ns"]

    def cut_spans(trace):
        spans = kprof.load(trace).spans()
        keys = ("name", "depth", "unfinished", "start_ns", "duration_ns")
        return sorted(
            (max(start_ns, from_ns), start_ns + duration_ns, *others)
            for *others, start_ns, duration_ns in zip(*(spans[key] for key in keys), strict=True)
            if start_ns + duration_ns > from_ns
        )

    spans = cut_spans("folded")
    assert spans == cut_spans("whole") and spans[0][0] == from_ns > 0


def test_the_events_that_remain_are_the_last_ones_and_each_end_has_its_begin(folded, whole):
    with pytest.warns(RuntimeWarning, match=FOLDED):
        events = [(type(each), each.time_ns) for each in kprof.load(folded).events()]
    expected = [(type(each), each.time_ns) for each in kprof.load(whole).events()]
    del expected[-3]  # the end of "solve"
    assert events[1:] == expected[1 - len(events) :]
    kinds = [kind for kind, _ in events]
    assert kinds.count(kprof.events.BeginParallelForEvent) > 100
    assert kinds.count(kprof.events.BeginParallelForEvent) == kinds.count(
        kprof.events.EndParallelForEvent
    )


def test_memory_levels_count_the_blocks_whose_allocation_was_folded(folded, totals, whole):
    def levels(trace):
        batches = [batch.levels for batch in SpanStream(open_run(trace))]
        return [np.concatenate(column) for column in zip(*batches, strict=True)][1:]

    true_times, true_bytes = levels(whole)
    for trace in (folded, totals):
        times, live_bytes = levels(trace)
        assert (np.diff(times) >= 0).all() and times[0] == 0
        assert (live_bytes[-1], live_bytes.max()) == (true_bytes[-1], true_bytes.max())
        # In the folded part, a level is the highest of an interval of 34 ms.
        excess = live_bytes - true_bytes[true_times.searchsorted(times, "right") - 1]
        assert excess.min() >= -10 and excess.max() <= 50


@pytest.mark.parametrize("name", ["t.json", "t.speedscope.json", "t.pftrace"])
def test_an_export_says_what_is_missing_from_its_window(folded, run_main, name):
    done = run_main("export", folded, "-o", name)
    assert done.returncode == 0 and FOLDED.search(done.stderr)
    assert FOLDED.search(Path(name).read_text(errors="replace"))
    done = run_main("export", folded, "-o", name, "--from", "1.7s")
    assert "without their first part" in done.stderr  # that of "solve"
    done = run_main("export", folded, "-o", name, "--from", "1.81s")
    assert (done.returncode, done.stderr) == (0, "")
    assert b"timeline is" not in Path(name).read_bytes()


def test_a_folded_export_is_complete_and_has_the_start_of_its_timeline(folded, run_main):
    run_main("export", folded, "-o", "t.json")
    metadata = json.loads(Path("t.json").read_text())["otherData"]["kprof"]
    assert (metadata["complete"], metadata["timeline_from_ns"]) == (True, timeline_from_ns(folded))


def test_a_window_that_is_gone_is_refused_with_the_reason(folded, run_main):
    done = run_main("export", folded, "-o", "t.speedscope.json", "--to", "50ms")
    assert done.returncode == 2 and FOLDED.search(done.stderr)


def test_the_listing_of_events_says_what_is_missing(folded, run_main):
    done = run_main("events", folded)
    assert done.returncode == 0 and FOLDED.search(done.stderr) and done.stdout


@pytest.mark.parametrize("command", [["events"], ["export", "-o", "t.json"]])
def test_commands_that_need_a_timeline_refuse_a_trace_with_only_totals(totals, run_main, command):
    done = run_main(*command, totals)
    assert done.returncode == 2 and "recorded with --totals-only" in done.stderr
    assert not os.listdir()


def test_python_gets_no_spans_and_no_events_from_only_totals_but_a_warning(totals):
    with pytest.warns(RuntimeWarning, match="There is no timeline"):
        assert len(kprof.load(totals).spans()["name"]) == 0
    with pytest.warns(RuntimeWarning, match="There is no timeline"):
        assert list(kprof.load(totals).events()) == []


@pytest.mark.parametrize(("bursts", "has_gap"), [([100] * 14, False), ([100, 1300], True)])
def test_following_events_repeats_none_and_says_if_it_fell_behind(bursts, has_gap):
    file = forged.File("t", os.getpid(), max_size=LIMIT)
    stream, calls, addresses = EventStream(open_run("t")), 0, []

    def read(growing):
        stream.run, stream.growing = open_run("t"), {str(file.path)} if growing else set()
        allocations = (each.event for each in stream if "Allocate" in type(each.event).__name__)
        addresses.extend(event.alloc.ptr for event in allocations)

    for burst in bursts:
        work(file, burst, calls)
        calls += burst
        read(growing=True)
    file.end()
    read(growing=False)
    assert addresses == sorted(set(addresses)) and addresses[-1] == calls - 1
    assert (len(addresses) < calls) == has_gap
    assert ["before they could be read" in text for text in stream.folding_notices] == [
        True
    ] * has_gap
