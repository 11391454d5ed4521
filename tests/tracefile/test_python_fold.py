"""The Python engine's fold survives interrupts, does bounded work, and keeps bounded state."""

import itertools
import random
import sys

import kprof
from kprof.tracefile import layout as fmt
from kprof.tracefile.fold.records import RecordFolder
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import open_run
from kprof.tracefile.writer import FileWriter
from support import forged
from support.folding import TOTALS_ONLY, assert_same_summary, write_busy

STEP = forged.label("step")


class Interrupt(Exception):
    pass


def test_an_interrupt_anywhere_in_a_fold_loses_nothing_and_counts_nothing_twice(monkeypatch):
    """A signal handler can raise at any call. The engine then writes the same record again."""
    write_busy("whole", seed=1, steps=200)
    pick, write, interrupted = random.Random(1), FileWriter.write, set()
    # About how many calls each of these modules makes in one fold.
    calls = {"folding": 200, "table": 2000, "log": 300, "spans": 100, "records": 100, "streams": 9}

    def write_with_interrupt(writer, record):
        module = pick.choice(list(calls))
        countdown = pick.randrange(calls[module] * 5 // 4)

        def count_down(frame, event, _):
            nonlocal countdown
            if event in ("call", "c_return") and frame.f_globals["__name__"].endswith(module):
                countdown -= 1
                if countdown < 0:
                    interrupted.add(module)
                    raise Interrupt

        sys.setprofile(count_down)
        try:
            write(writer, record)
        except Interrupt:
            write(writer, record)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(FileWriter, "write", write_with_interrupt)
    write_busy("folded", seed=1, steps=200, **TOTALS_ONLY)
    assert interrupted == set(calls)
    assert Reader(open_run("folded").processes[0]).checkpoint.process["released_spans"] > 100
    assert_same_summary(kprof.load("folded").summary(), kprof.load("whole").summary())


def test_starting_to_fold_a_long_file_takes_it_a_few_records_at_a_time(monkeypatch):
    file, add, folded_at = forged.File("t", 100, max_size=256 << 10), RecordFolder.add, []

    def note_time(folder, record):
        folded_at.append(file.ns)
        add(folder, record)

    monkeypatch.setattr(RecordFolder, "add", note_time)
    for _ in range(8000):
        file.span(STEP, 1000)
    file.end()
    assert len(folded_at) > 10_000
    assert max(len(list(group)) for _, group in itertools.groupby(folded_at)) < 500


def test_the_folds_state_does_not_grow_with_the_number_of_spans():
    file, sizes = forged.File("t", 100, **TOTALS_ONLY), []
    for calls in (600, 5400):
        for _ in range(calls):
            file.thread += 1  # like tasks, each has a track of its own
            file.span(STEP, 10**6)
        sizes.append(len(file.writer._folding._table.committed))
    assert sizes[1] < sizes[0] + 300


def test_recording_goes_on_with_dropped_events_once_the_totals_fill_the_file(capsys):
    file = forged.File("t", 100, max_size=fmt.MIN_FOLDED_SIZE)
    for number in range(1000):
        file.span(forged.label(f"name {number}"), 1000)
    assert file.end().stat().st_size <= fmt.MIN_FOLDED_SIZE
    summary = kprof.load("t").summary().to_dict()
    kept = sum(2 * row["calls"] + row["unfinished"] for row in summary["rows"])
    assert not summary["complete"] and kept > 0
    assert kept + summary["dropped_events"] == 2000
    assert "the size limit was reached" in capsys.readouterr().err
