"""The summary of a folded trace equals that of the same records, unfolded."""

import collections
import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof
from kprof.analysis.parallel.map_reduce import PartialResult, read_files
from kprof.analysis.summary.build import summarize
from kprof.core import detailed_events
from kprof.events import AllocDescriptor
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.run import open_run
from support import forged, span_programs
from support.folding import (
    CALLS_TO_FILL,
    SIZE_LIMIT,
    TOTALS_ONLY,
    assert_same_summary,
    released_spans,
    write_busy,
)
from support.helpers import MS

EXAMPLES = settings().max_examples


def summary_of(path):
    return kprof.load(path).summary(jobs=1).to_dict()


def finished_spans(summary):
    return sum(row["calls"] for row in summary["rows"])


@pytest.mark.parametrize("seed", range(EXAMPLES // 12))
def test_totals_only_gives_the_same_summary_for_every_kind_of_record(seed):
    write_busy("whole", seed)
    write_busy("folded", seed, **TOTALS_ONLY)
    folded, whole = summary_of("folded"), summary_of("whole")
    assert_same_summary(folded, whole)
    assert (whole["folded_spans"], whole["folding"]) == (0, None)
    assert folded["folded_spans"] == finished_spans(whole)
    assert (folded["folding"]["totals_only"], folded["folding"]["timeline_from_ns"]) == (True, None)


@pytest.mark.parametrize("seed", range(EXAMPLES // 100))
def test_a_size_limit_gives_the_same_summary_for_every_kind_of_record(seed):
    write_busy("whole", seed, steps=60, filler=CALLS_TO_FILL)
    path = write_busy("folded", seed, steps=60, filler=CALLS_TO_FILL, **SIZE_LIMIT)
    folded = summary_of("folded")
    assert_same_summary(folded, summary_of("whole"))
    assert path.stat().st_size <= SIZE_LIMIT["max_size"]
    assert 0 < folded["folded_spans"] < finished_spans(folded)


def test_folded_and_whole_processes_add_up_in_one_run():
    for pid in range(100, 104):
        write_busy("whole", pid, pid, steps=40, rank=pid % 2)
        write_busy("mixed", pid, pid, steps=40, rank=pid % 2, **(TOTALS_ONLY if pid % 3 else {}))
    mixed = summary_of("mixed")
    assert_same_summary(mixed, summary_of("whole"))
    assert (mixed["folding"]["totals_only"], mixed["folding"]["timeline_from_ns"]) == (False, None)
    for row in mixed["rows"]:
        assert sum(row["history"]["calls"]) == row["calls"]
        assert [call["duration_ns"] for call in row["slowest_calls"][:1]] in ([], [row["max_ns"]])


class FoldingPlayer(span_programs.SpanPlayer):
    """Plays a program into two recordings at once, with enough else between its steps to fold."""

    def __init__(self, seed):
        super().__init__()
        self.pick = random.Random(seed)
        self.fillings_left = 6

    def main(self, program):
        with kprof.record(auto=False) as whole, kprof.record(auto=False, totals_only=True) as other:
            self.run(program)
            kprof.resume()
            self.fill(600)
        self.finished = whole, other

    def listen(self):
        kprof.mark("instead of a listener")

    def run(self, steps):
        for step in steps:
            super().run([step])
            block = AllocDescriptor("Host", "x", self.pick.randrange(4), self.pick.randrange(999))
            token = detailed_events.emit_allocation(block)
            if self.pick.random() < 0.5:
                detailed_events.emit_deallocation(block, token)
            if self.fillings_left and self.pick.random() < 0.3:
                self.fillings_left -= 1
                self.fill(self.pick.randrange(200))

    def fill(self, calls):
        for _ in range(calls):
            with kprof.region("filler"):
                pass


@settings(max_examples=EXAMPLES // 8)
@given(span_programs.programs, st.integers(0, 1000))
def test_a_random_program_has_the_same_summary_folded_and_whole(program, seed):
    recordings = span_programs.play(program, FoldingPlayer(seed))
    whole, folded = (recording.summary().to_dict() for recording in recordings)
    assert released_spans(recordings[1].path)
    # The recordings differ in their start dates and their resource usage.
    assert_same_summary(folded | {"meta": None}, whole | {"meta": None})


@pytest.mark.parametrize("options", [TOTALS_ONLY, {"max_size": 128 << 10}])
def test_the_history_and_the_slowest_calls_show_a_kernel_getting_slower(options):
    file, calls = forged.File("t", 100, start_ns=5 * MS, **options), []
    for step in range(5000):
        duration_ns = 90 * MS + step if step in (7, 1500, 2500, 4999) else MS + 1000 * step
        calls.append((file.ns - 5 * MS, duration_ns))
        file.span(forged.label("step", fmt.FOR), duration_ns)
    file.end()
    summary = summary_of("t")
    (row,), interval_ns = summary["rows"], summary["folding"]["interval_ns"]
    assert summary["complete"] and 32 < len(row["history"]["calls"]) <= 64
    by_interval = collections.defaultdict(list)
    for start_ns, duration_ns in calls:
        by_interval[(start_ns + duration_ns) // interval_ns].append(duration_ns)
    assert row["history"] == {
        "calls": [len(durations) for durations in by_interval.values()],
        "total_ns": [sum(durations) for durations in by_interval.values()],
    }
    assert row["slowest_calls"] == [
        {"start_ns": calls[step][0], "duration_ns": calls[step][1], "pid": 100}
        for step in (4999, 2500, 1500)
    ]
    from_ns = summary["folding"]["timeline_from_ns"] or file.ns
    assert summary["folded_spans"] == sum(sum(call) <= from_ns for call in calls)


def test_a_worker_that_folds_after_its_recording_has_ended_is_reported():
    main = forged.File("t", 100, token="x", **TOTALS_ONLY)
    worker = forged.File("t", 101, worker=True, token="x", **TOTALS_ONLY)
    main.span(forged.label("main"), 10 * MS)
    main.end(fmt.STOPPED)
    for _ in range(1000):
        worker.span(forged.label("task"), MS)
    worker.end()
    summary = summary_of("t")
    (late,) = [each for each in summary["findings"] if each["code"] == "folded-after-recording"]
    (row,) = [row for row in summary["rows"] if row["name"] == "task"]
    assert late["data"] == {"pids": [101], "after_ns": row["total_ns"] - 10 * MS}


def test_reading_folded_files_in_shards_changes_nothing():
    for pid in range(100, 103):
        write_busy("t", pid, pid, steps=30, **TOTALS_ONLY)

    def read_in_shards(tasks, _):
        merged = PartialResult()
        for task in reversed(tasks):
            merged.merge(pickle.loads(pickle.dumps(read_files([task]))))
        return merged

    assert summarize(open_run("t"), read=read_in_shards) == summarize(open_run("t"))
