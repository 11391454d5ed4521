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


def test_the_spans_that_remain_are_those_that_began_after_the_folded_part(folded, whole):
    from_ns, expected = timeline_from_ns(folded), kprof.load(whole).spans()
    with pytest.warns(RuntimeWarning, match=FOLDED):
        spans = kprof.load(folded).spans()
    for key in ("name", "start_ns", "duration_ns"):
        assert spans[key].tolist() == expected[key][expected["start_ns"] > from_ns].tolist()
    assert len(kprof.load(folded).spans(from_ns=from_ns + 1)["name"])  # with no warning


def test_the_events_that_remain_are_the_last_ones_and_each_end_has_its_begin(folded, whole):
    with pytest.warns(RuntimeWarning, match=FOLDED):
        events = [(type(each), each.time_ns) for each in kprof.load(folded).events()]
    expected = [(type(each), each.time_ns) for each in kprof.load(whole).events()]
    assert events[1:] == expected[-len(events) : -1]  # the last is the end of "solve"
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
