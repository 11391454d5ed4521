"""Filters and pauses, on a folded trace."""

import os
import re

import pytest

import kprof
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import host
from support import forged
from support.folding import (
    CALLS_TO_FILL,
    SIZE_LIMIT,
    TOTALS_ONLY,
    BusyFile,
    BusyProgram,
    assert_same_summary,
)
from support.helpers import MS, assert_one_line_error


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """A folder with "whole" and "folded", whose timeline starts among open spans and blocks."""
    root = tmp_path_factory.mktemp("traces")
    for name, options in (("whole", {}), ("folded", SIZE_LIMIT)):
        program = BusyProgram(BusyFile(root / name, **options), seed=3)
        program.file.put(fmt.BEGIN, forged.label("never ends"))
        program.file.put(fmt.PAUSE, forged.label("", fmt.INSTANT))
        for action in (program.leak, *[program.switch_block, program.switch_section] * 3):
            action()
        for inner in ("outer", "inner"):
            program.open_labels.append(forged.label(inner))
            program.file.put(fmt.BEGIN, program.open_labels[-1])
        program.filler(CALLS_TO_FILL)
        program.end()
        for action in [program.switch_block, program.switch_section, program.call] * 5:
            action()
        program.filler(200)
        program.end()
        program.file.end()
    return root


def without_allocating_spans(summary):
    """Return a summary without the span that allocated each block, which a folded one may lack."""
    data = summary.to_dict()
    totals = ("space", "peak_bytes", "live_bytes", "allocated_bytes", "allocations")
    return data | {"memory": [{key: each[key] for key in totals} for each in data["memory"]]}


@pytest.mark.parametrize(
    "options", [{}, {"within": "inner"}, {"skip_first": 2}, {"to_ns": 3500 * MS}]
)
def test_a_window_in_what_remains_of_the_timeline_is_as_without_folding(traces, options):
    folded, whole = kprof.load(traces / "folded"), kprof.load(traces / "whole")
    from_ns = folded.summary().to_dict()["folding"]["timeline_from_ns"] + 1
    summaries = [each.summary(from_ns=from_ns, **options) for each in (folded, whole)]
    assert_same_summary(*map(without_allocating_spans, summaries))
    assert "filler" in [row["name"] for row in summaries[0].to_dict()["rows"]]


@pytest.mark.parametrize("flags", ["--from 1s", "--to 1s", "--within inner", "--skip-first 1"])
def test_a_filter_that_needs_the_folded_part_is_refused_with_a_start_that_works(
    traces, run_main, flags
):
    done = run_main("report", traces / "folded", *flags.split())
    assert_one_line_error(done, "cannot filter", "folded into the totals")
    start = re.search(r"use --from (\S+) or later", done.stderr)[1]
    assert run_main("report", traces / "folded", "--from", start).returncode == 0


def test_totals_only_cannot_be_filtered(run_main):
    file = forged.File("t", 100, **TOTALS_ONLY)
    file.span(forged.label("a"), MS)
    file.end()
    assert_one_line_error(run_main("report", "t", "--within", "a"), "--totals-only", "whole run")


@pytest.mark.parametrize("options", [{"totals_only": True}, {"max_size": "128K"}])
def test_the_time_of_a_pause_from_outside_is_in_no_folded_span(
    clock, run_main, monkeypatch, options
):
    monkeypatch.setattr("kprof.common.clock.monotonic_ns", lambda: clock.ns)
    monkeypatch.setattr(host, "clock_domain", lambda: f"manual {os.getpid()}")

    def pause(ms):
        assert run_main("pause", "t").returncode == 0
        clock.advance(ms)
        assert run_main("resume", "t").returncode == 0

    with kprof.record("t", auto=False, **options) as recording, kprof.region("main"):
        for _ in range(3):
            with kprof.region("step"), kprof.Section("phase") as section:
                section.start()
                clock.advance(2)
                pause(1000)
                section.stop()
            for _ in range(1500):
                with kprof.kernel("k"):
                    clock.advance(ns=1000)
    summary = recording.summary().to_dict()
    times = {row["name"]: (row["total_ns"], row["max_ns"]) for row in summary["rows"]}
    assert times == {
        "main": (10.5 * MS, 10.5 * MS),
        "step": (6 * MS, 2 * MS),
        "phase": (6 * MS, 2 * MS),
        "k": (4.5 * MS, 1000),
    }
    assert (summary["paused_ns"], summary["untracked_ns"]) == (3000 * MS, 0)
    assert summary["folded_spans"] > 0
