import asyncio
import collections
import json
import os
import random
import subprocess
import sys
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
from support.helpers import c_engine_only

FIGURES = ("calls", "unfinished", "total_ns", "self_ns", "compile_ns")


def in_full(events):
    return [(type(event), attrs.astuple(event)) for event in events]


@given(programs.programs)
def test_a_listener_the_file_and_a_replay_give_the_same_events(program):
    recording, heard = programs.play(program)
    replayed = []
    recording.trace().replay(replayed.append)
    assert in_full(heard) == in_full(recording.trace().events()) == in_full(replayed)


@c_engine_only
def test_both_engines_files_hold_the_same_events():
    with subprocess.Popen(
        [sys.executable, programs.__file__],
        env=os.environ | {"KPROF_ENGINE": "python"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as other:
        assert other.stdout.readline() == "python\n"

        @given(programs.programs)
        def compare(program):
            print(json.dumps(program), file=other.stdin, flush=True)
            recording, _ = programs.play(program)
            ours = programs.portable(recording.trace().events())
            assert json.loads(other.stdout.readline()) == ours

        compare()


@given(programs.programs, st.integers(1, 9))
def test_the_summary_matches_a_model_wherever_the_batches_are_cut(program, batch_size):
    whole_batches = reader.Reader.batches

    def small_batches(self, **options):
        for batch in whole_batches(self, **options):
            yield from (batch[at : at + batch_size] for at in range(0, len(batch), batch_size))

    recording, _ = programs.play(program)
    summary = summarize(open_run(str(recording.path)))
    with mock.patch.object(reader.Reader, "batches", small_batches):
        assert summarize(open_run(str(recording.path))) == summary

    model = programs.Model(program)
    assert {
        (row["name"], row["kind"]): collections.Counter({key: row[key] for key in FIGURES})
        for row in summary["rows"]
    } == model.rows
    assert (summary["wall_ns"], summary["untracked_ns"]) == (model.wall_ns, model.untracked_ns)
    assert summary["complete"]


@pytest.mark.parametrize("batch_size", [1, 700])
def test_many_tracks_give_the_same_summary_wherever_the_batches_are_cut(batch_size, clock):
    generator, expected = random.Random(1), collections.Counter()
    turn = threading.Lock()

    async def task(depth):
        name = f"depth {depth}"
        with kprof.region(name):
            began = clock.ns
            for _ in range(generator.randrange(4)):
                clock.advance(ns=generator.randrange(100))
                turn.release()
                turn.acquire()
                await (task(depth + 1) if depth < 4 else asyncio.sleep(0))
            expected[name] += clock.ns - began

    async def many():
        with turn:
            await asyncio.gather(*(task(0) for _ in range(60)))

    with kprof.record(auto=False) as recording:
        threads = [threading.Thread(target=asyncio.run, args=[many()]) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    with mock.patch.object(reader, "BATCH_SIZE", batch_size):
        summary = recording.summary().to_dict()
    assert {row["name"]: row["total_ns"] for row in summary["rows"]} == expected
    assert summary == recording.summary().to_dict()
