"""Random programs, checked against a model and across listeners, files and replays."""

import asyncio
import collections
import random
import threading
from unittest import mock

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof
from kprof.analysis.summary.build import summarize
from kprof.tracefile.read import reader
from kprof.tracefile.read.run import open_run
from support import programs

METRICS = ("calls", "unfinished", "total_ns", "self_ns", "compile_ns")


def all_fields(events):
    """Return events as tuples, so that their times, pids and tracks are compared too."""
    return [(type(event), attrs.astuple(event)) for event in events]


@given(programs.programs)
def test_a_listener_the_file_and_a_replay_give_the_same_events(program):
    recording, received = programs.play(program)
    replayed = []
    recording.trace().replay(replayed.append)
    assert all_fields(received) == all_fields(recording.trace().events()) == all_fields(replayed)


@given(programs.programs, st.integers(1, 9))
def test_the_summary_matches_a_model_for_any_batch_size(program, batch_size):
    whole_batches = reader.Reader.batches

    def small_batches(self, **options):
        for batch in whole_batches(self, **options):
            for start in range(0, len(batch), batch_size):
                yield batch[start : start + batch_size]

    recording, _ = programs.play(program)
    summary = summarize(open_run(str(recording.path)))
    with mock.patch.object(reader.Reader, "batches", small_batches):
        assert summarize(open_run(str(recording.path))) == summary

    model = programs.Model(program)
    assert {
        (row["name"], row["kind"]): collections.Counter({key: row[key] for key in METRICS})
        for row in summary["rows"]
    } == model.rows
    assert (summary["wall_ns"], summary["untracked_ns"]) == (model.wall_ns, model.untracked_ns)
    assert summary["complete"]


@pytest.mark.parametrize("batch_size", [1, 700])
def test_many_tracks_give_the_same_summary_for_any_batch_size(batch_size, clock):
    generator = random.Random(1)
    expected = collections.Counter()
    turn = threading.Lock()  # one thread runs at a time, so the expected times are exact

    async def task(depth):
        name = f"depth {depth}"
        with kprof.region(name):
            start_ns = clock.ns
            for _ in range(generator.randrange(4)):
                clock.advance(ns=generator.randrange(100))
                turn.release()
                turn.acquire()
                await (task(depth + 1) if depth < 4 else asyncio.sleep(0))
            expected[name] += clock.ns - start_ns

    async def run_tasks():
        with turn:
            await asyncio.gather(*(task(0) for _ in range(60)))

    with kprof.record(auto=False) as recording:
        threads = [threading.Thread(target=asyncio.run, args=[run_tasks()]) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    with mock.patch.object(reader, "BATCH_SIZE", batch_size):
        summary = recording.summary().to_dict()
    assert {row["name"]: row["total_ns"] for row in summary["rows"]} == expected
    assert summary == recording.summary().to_dict()
