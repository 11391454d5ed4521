"""Dask, within this process. tests/slow/test_dask_cluster.py has the real clusters."""

import asyncio
import json
import os
import pickle
import threading

import msgpack
import pytest
from distributed import Client, Scheduler, Worker
from distributed import worker as worker_module

import kprof
from kprof import _dask_worker
from kprof.core import sinks
from kprof.integrations.dask import clocks, collector, remote, tasks, uploader
from kprof.integrations.dask.uploader import Outbox
from kprof.integrations.dask.workers import Roster
from support.dask_helpers import NO_PAGE, calls, losses, paths, until


def work(_=None):
    with kprof.kernel("axpy"):
        pass


def on_cluster(test, workers=2):
    async def main():
        async with Scheduler(host="127.0.0.1", port=0, **NO_PAGE) as scheduler:
            options = {"host": "127.0.0.1", "nthreads": 1, "memory_limit": 0, **NO_PAGE}
            started = [await Worker(scheduler.address, **options) for _ in range(workers)]
            try:
                return await test(scheduler)
            finally:
                await asyncio.gather(*(worker.close() for worker in started))

    return asyncio.run(main())


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(collector, "PATIENCE_SECONDS", 100)


def test_workers_in_this_process_count_each_task_once():
    async def test(scheduler):
        async with Client(scheduler.address, asynchronous=True) as client:
            with pytest.raises(TypeError, match="async with"), kprof.record("no", client=client):
                pass
            async with (
                kprof.record(client=client) as outer,
                kprof.record(client=client, auto=False) as inner,
            ):
                await client.gather(client.map(work, range(6), pure=False))
        with pytest.raises(ValueError, match="client is closed"), kprof.record("no", client=client):
            pass
        return outer, inner

    before = worker_module._run_task, Client._start
    for recording in on_cluster(test):
        summary = recording.summary().to_dict()
        assert paths(summary["tree"]) == {("work",): 6, ("work", "axpy"): 6}
        assert (summary["complete"], summary["processes"]) == (True, 1)
        assert {row["file"] for row in summary["rows"]} == {__file__}
    assert (worker_module._run_task, Client._start) == before
    assert not os.path.exists("no")


@pytest.mark.parametrize(("auto", "expected"), [(True, {"work": 1}), (False, {})])
def test_only_auto_follows_a_client_that_was_not_named(auto, expected):
    async def test(scheduler):
        async with (
            kprof.record(auto=auto) as recording,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            await client.submit(work, pure=False)
            assert bool(scheduler.worker_plugins.keys() - {"shuffle"}) == auto
        return recording

    assert calls(on_cluster(test, workers=1).summary().to_dict()) == {"axpy": 1, **expected}


def test_another_clients_tasks_are_announced_once(capsys):
    async def test(scheduler):
        async with (
            Client(scheduler.address, asynchronous=True) as other,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            for users in ([client], [other, client, other]):
                async with kprof.record(client=client):
                    for user in users:
                        await user.submit(work, pure=False)
                assert capsys.readouterr().err.count("another client") == (other in users)

    on_cluster(test, workers=1)


def test_a_process_takes_over_the_cluster_from_one_that_ends_before_it():
    async def test(scheduler):
        async with Client(scheduler.address, asynchronous=True) as client:
            target, made = sinks.RecordingOptions(os.getcwd(), False, 1 << 20, None, "token"), []
            for _ in range(3):
                made.append(collector.Collector(target, client))
                await asyncio.to_thread(until, lambda: made[-1].has_started)
            first, second, third = made
            assert [one._open for one in made] == [True, False, False]
            for one in (third, first):
                one.finish(), await asyncio.to_thread(one.wait)
            await asyncio.to_thread(until, lambda: second._open)
            second.finish(), await asyncio.to_thread(second.wait)

    on_cluster(test, workers=0)
    assert not os.listdir()


def test_a_task_that_waits_in_a_process_pool_survives_the_start_of_a_recording():
    queued = worker_module._run_task_simple
    with kprof.record():
        assert pickle.loads(pickle.dumps(queued)) is queued


def test_a_task_runs_even_if_dask_calls_it_in_a_new_way():
    with kprof.record(auto=False) as recording:
        assert tasks._plain(tasks._task, lambda *, task: task)(task=7) == 7
    assert calls(recording.summary().to_dict()) == {"Other": 1}


@pytest.fixture
def part(tmp_path):
    """Have this process record as a distant worker does."""
    parts = []

    def join(paused=False):
        name = f"user{len(parts)}"
        settings = {"folder": name, "token": name, "machine": None, "paused": paused}
        settings |= {"auto": True, "max_size": 1 << 20, "claim": None, "memory": False}
        parts.append(_dask_worker._Part(name, settings, str(tmp_path)))
        _dask_worker._parts[name], parts[-1].workers = parts[-1], 1
        return parts[-1]

    yield join
    for one in parts:
        one.leave(lives_on=False), one.clear()
    assert not (sinks.targets() or sinks.is_paused())


@pytest.mark.parametrize("pauses", [[True], [True, True], [True, False], [False, True]])
def test_one_users_pause_does_not_blank_anothers_recording(part, pauses):
    for paused in pauses:
        part(paused)
    assert sinks.is_paused() == all(pauses)


def test_a_cluster_that_some_task_connects_to_is_left_alone(part):
    async def test(scheduler):
        async with Client(scheduler.address, asynchronous=True):
            return [name for name in scheduler.plugins if "kprof" in name]

    part()
    assert on_cluster(test, workers=0) == []


def test_a_worker_maps_no_file_on_a_network_file_system(part, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "kprof.tracefile.directory.staging.network_type", lambda path: path == str(tmp_path)
    )
    assert os.path.dirname(part()._target.folder) != str(tmp_path)


def test_a_client_that_is_none_of_dasks_is_refused():
    with pytest.raises(TypeError, match=r"pass Client\(it\)"), kprof.record("t", client="tcp://a"):
        pass
    assert not os.path.exists("t")


def test_the_offset_is_bounded_by_the_quickest_way_there_and_the_quickest_back():
    now, delays = [0], iter([(900, 10), (10, 700), *[(500, 300)] * 99])

    async def there():
        out, back = next(delays)
        now[0] += out + back
        return now[0] - back + 12345

    assert asyncio.run(clocks.measure(lambda: now[0], there)) == (12345, 10)


def test_the_scheduler_holds_a_bounded_amount():
    class Stub:
        def __init__(self):
            self.handlers = {}

    async def test():
        relay, scheduler = remote.Relay("relay", b""), Stub()
        await relay.start(scheduler)
        ask = scheduler.handlers["relay"]
        answers = [await ask(None, "put", "w", bytes(remote.QUEUE_BYTES // 4)) for _ in range(9)]
        assert [answer["room"] for answer in answers] == [True] * 4 + [False] * 5
        assert len(await ask(None, "take")) == 4
        assert (await ask(None, "room"))["room"]
        await relay.close()

    asyncio.run(test())


class Line:
    """From a recording in `there` to a trace in `home`, with no Dask between them."""

    def __init__(self):
        os.mkdir("home")
        self.outbox = Outbox("there")
        self.roster = Roster(sinks.RecordingOptions("home", False, 1 << 24, None, "token"), 0)
        self.roster.note("joined", "w", "tcp://w")
        self.sequence = 0

    def send(self, pieces, goodbye=False):
        parcel = {"process": "p", "domain": "", "offset": [0, 0], "sequence": self.sequence}
        parcel |= {"pieces": pieces, "goodbye": goodbye, "faulty": False}
        self.sequence += bool(pieces)
        self.roster.note("parcel", "w", data := msgpack.packb(parcel))
        return data

    def end(self):
        self.send(self.outbox.pieces(last=True))
        while self.outbox.behind:
            self.send(self.outbox.pieces(last=True))
        self.send([], goodbye=True)
        self.roster.close()
        return kprof.load("home").summary().to_dict()


def emit(count):
    for _ in range(count):
        work()


def test_only_what_is_new_is_sent_and_the_copy_is_exact(monkeypatch):
    monkeypatch.setattr(uploader, "PARCEL_BYTES", 5000)
    line, sizes = Line(), []
    with kprof.record("there", auto=False) as recording:
        for _ in range(5):
            threads = [threading.Thread(target=emit, args=[150]) for _ in range(3)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            data = line.send(line.outbox.pieces(last=False))
            line.roster.note("parcel", "w", data)  # as after a lost answer
            sizes.append(len(data))
            [loss] = losses(kprof.load("home").summary().to_dict())
            assert "lacks its last seconds, as the Dask worker tcp://w" in loss
        while line.outbox.behind:
            sizes.append(len(line.send(line.outbox.pieces(last=False))))
        assert line.outbox.pieces(last=False) == []
        work()
        assert len(line.send(line.outbox.pieces(last=False))) < 300
    copied, original = line.end(), recording.summary().to_dict()
    assert (copied["complete"], calls(copied)) == (True, {"axpy": 2251})
    assert copied["rows"] == original["rows"]
    assert max(sizes) < 5000 + 32768 and sum(sizes) < 2251 * 32 * 2


def test_a_workers_drops_come_home():
    line = Line()
    with kprof.record("there", auto=False, max_size="64KiB") as recording:
        emit(3000)
    copied = line.end()
    assert copied["dropped_events"] == recording.summary().to_dict()["dropped_events"] > 0
    assert not copied["complete"]


def test_a_worker_chooses_no_file_name(tmp_path):
    line = Line()
    with kprof.record("there", auto=False):
        work()
    [piece] = line.outbox.pieces(last=True)
    piece["meta"] = json.dumps({"host": "../../.x\0", "token": "../x", "claim": 7})
    line.send([piece | {"file": "../y"}])
    assert calls(line.end()) == {"axpy": 1}
    [name] = os.listdir("home")
    assert name.startswith("_______x_-") and sorted(os.listdir(tmp_path)) == ["home", "there"]


@pytest.mark.parametrize(
    "change",
    [
        {"chunks": [[0, 1 << 40, 1, 0, 0, b"", 0]]},
        {"chunks": [[0, 4096, 1, 0, 1 << 30, bytes(16), 0]]},
        {"chunks": [[3, 4096, 1, 0, 0, b"", 0]]},
        {"chunks": [[n, 1 << 21, 1, 0, 0, b"", 0] for n in range(100)]},
        {"state": [0, 0, 0, -1, 0]},
        {"identity": [1 << 40, 0, 0, 0, 0]},
        {"meta": "[]"},
        {"chunks": None},
    ],
)
def test_malformed_records_are_refused_and_the_summary_says_so(change, capsys):
    line = Line()
    with kprof.record("there", auto=False):
        work()
    [piece] = line.outbox.pieces(last=True)
    line.send([piece | change])
    assert any("tcp://w, whose records are missing" in loss for loss in losses(line.end()))
    assert "tcp://w is not recorded: it sent malformed records" in capsys.readouterr().err
    assert sum(entry.stat().st_size for entry in os.scandir("home")) < 1 << 25


def test_a_worker_that_never_answered_makes_the_summary_incomplete():
    Line().roster.close()
    [loss] = losses(kprof.load("home").summary().to_dict())
    assert "tcp://w, whose records are missing: it was killed, or did not answer" in loss
