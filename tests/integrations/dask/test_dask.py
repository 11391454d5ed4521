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
from kprof.core.options import RecordingOptions
from kprof.integrations.dask import clocks, collector, remote, tasks, uploader
from kprof.integrations.dask.uploader import Outbox
from kprof.integrations.dask.workers import WorkerTable
from support.dask_helpers import NO_DASHBOARD, calls, losses, paths, until


def work(_=None):
    with kprof.kernel("axpy"):
        pass


def on_cluster(test, workers=2):
    """Run the coroutine `test(scheduler)` with a cluster on the same event loop."""

    async def main():
        async with Scheduler(host="127.0.0.1", port=0, **NO_DASHBOARD) as scheduler:
            options = {"host": "127.0.0.1", "nthreads": 1, "memory_limit": 0, **NO_DASHBOARD}
            started = [await Worker(scheduler.address, **options) for _ in range(workers)]
            try:
                return await test(scheduler)
            finally:
                await asyncio.gather(*(worker.close() for worker in started))

    return asyncio.run(main())


@pytest.fixture(autouse=True)
def long_timeout(monkeypatch):
    monkeypatch.setattr(collector, "TIMEOUT_SECONDS", 100)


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
def test_only_auto_records_the_cluster_of_a_client_that_was_not_passed(auto, expected):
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
    async def finish(running):
        running.finish()
        await asyncio.to_thread(running.wait)

    async def test(scheduler):
        async with Client(scheduler.address, asynchronous=True) as client:
            options = RecordingOptions(os.getcwd(), auto=False, max_size=1 << 20, token="token")
            collectors = []
            for _ in range(3):
                collectors.append(collector.Collector(options, client))
                await asyncio.to_thread(until, lambda: collectors[-1].has_started)
            first, second, third = collectors
            assert [first._owns_relay, second._owns_relay, third._owns_relay] == [
                True,
                False,
                False,
            ]
            await finish(third)
            await finish(first)
            await asyncio.to_thread(until, lambda: second._owns_relay)
            await finish(second)

    on_cluster(test, workers=0)
    assert not os.listdir()


def test_a_task_that_waits_in_a_process_pool_survives_the_start_of_a_recording():
    queued = worker_module._run_task_simple
    with kprof.record():
        assert pickle.loads(pickle.dumps(queued)) is queued


def test_a_task_runs_even_if_dask_calls_it_in_a_new_way():
    with kprof.record(auto=False) as recording:
        assert tasks._wrap_runner(tasks._describe_task, lambda *, task: task)(task=7) == 7
    assert calls(recording.summary().to_dict()) == {"Other": 1}


@pytest.fixture
def join_recording(tmp_path):
    """Return a function that makes this process join a new recording, as a remote worker does."""
    joined = []

    def join(paused=False):
        name = f"user{len(joined)}"
        settings = {"folder": name, "token": name, "machine": None, "paused": paused}
        settings |= {"auto": True, "max_size": 1 << 20, "claim": None, "memory": False}
        recording = _dask_worker._JoinedRecording(name, settings, str(tmp_path))
        recording.worker_count = 1
        _dask_worker._recordings[name] = recording
        joined.append(recording)
        return recording

    yield join
    for recording in joined:
        recording.leave(keeps_running=False)
        recording.remove_outbox()
    assert not (sinks.open_recordings() or sinks.is_paused())


@pytest.mark.parametrize("pauses", [[True], [True, True], [True, False], [False, True]])
def test_one_users_pause_does_not_pause_anothers_recording(join_recording, pauses):
    for paused in pauses:
        join_recording(paused)
    assert sinks.is_paused() == all(pauses)


def test_a_cluster_that_some_task_connects_to_is_left_alone(join_recording):
    async def test(scheduler):
        async with Client(scheduler.address, asynchronous=True):
            return [name for name in scheduler.plugins if "kprof" in name]

    join_recording()
    assert on_cluster(test, workers=0) == []


def test_a_worker_maps_no_file_on_a_network_file_system(join_recording, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "kprof.tracefile.directory.staging.network_type", lambda path: path == str(tmp_path)
    )
    assert os.path.dirname(join_recording()._outbox_options.folder) != str(tmp_path)


def test_a_client_that_is_not_a_dask_client_is_refused():
    with pytest.raises(TypeError, match=r"pass Client\(it\)"), kprof.record("t", client="tcp://a"):
        pass
    assert not os.path.exists("t")


def test_the_offset_is_bounded_by_the_fastest_request_and_the_fastest_reply():
    now = [0]
    delays = iter([(900, 10), (10, 700), *[(500, 300)] * 99])

    async def remote_ns():
        out, back = next(delays)
        now[0] += out + back
        return now[0] - back + 12345

    assert asyncio.run(clocks.measure(lambda: now[0], remote_ns)) == (12345, 10)


def test_the_schedulers_queue_is_bounded():
    class StubScheduler:
        def __init__(self):
            self.handlers = {}

    async def test():
        relay, scheduler = remote.Relay("relay", b""), StubScheduler()
        await relay.start(scheduler)
        ask = scheduler.handlers["relay"]
        answers = [await ask(None, "put", "w", bytes(remote.QUEUE_BYTES // 4)) for _ in range(9)]
        assert [answer["room"] for answer in answers] == [True] * 4 + [False] * 5
        assert len(await ask(None, "take")) == 4
        assert (await ask(None, "room"))["room"]
        await relay.close()

    asyncio.run(test())


class Transfer:
    """Copies the trace in `outbox` to one in `copy`, with no Dask between them."""

    def __init__(self):
        os.mkdir("copy")
        self.outbox = Outbox("outbox")
        self.workers = WorkerTable(RecordingOptions("copy", max_size=1 << 24, token="token"), 0)
        self.workers.handle("joined", "w", "tcp://w")
        self.sequence = 0

    def send(self, updates, goodbye=False):
        """Deliver one upload, and return its bytes."""
        upload = {"process": "p", "domain": "", "offset": [0, 0], "sequence": self.sequence}
        upload |= {"pieces": updates, "goodbye": goodbye, "faulty": False}
        if updates:
            self.sequence += 1
        data = msgpack.packb(upload)
        self.workers.handle("parcel", "w", data)
        return data

    def end(self):
        """Send the rest, and return the summary of the copy."""
        self.send(self.outbox.read_updates(last=True))
        while self.outbox.has_more:
            self.send(self.outbox.read_updates(last=True))
        self.send([], goodbye=True)
        self.workers.close()
        return kprof.load("copy").summary().to_dict()


def emit(count):
    for _ in range(count):
        work()


def test_only_what_is_new_is_sent_and_the_copy_is_exact(monkeypatch):
    monkeypatch.setattr(uploader, "UPLOAD_BYTES", 5000)
    transfer = Transfer()
    sizes = []
    with kprof.record("outbox", auto=False) as recording:
        for _ in range(5):
            threads = [threading.Thread(target=emit, args=[150]) for _ in range(3)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            data = transfer.send(transfer.outbox.read_updates(last=False))
            transfer.workers.handle("parcel", "w", data)  # sent again, as after a lost reply
            sizes.append(len(data))
            so_far = kprof.load("copy").summary().to_dict()
            assert (so_far["complete"], so_far["running"], len(losses(so_far))) == (False, True, 1)
        while transfer.outbox.has_more:
            sizes.append(len(transfer.send(transfer.outbox.read_updates(last=False))))
        assert transfer.outbox.read_updates(last=False) == []
        work()
        # One span, its label, which includes this file's path, and the process's resource usage.
        assert len(transfer.send(transfer.outbox.read_updates(last=False))) < 500 + len(__file__)
    copied, original = transfer.end(), recording.summary().to_dict()
    assert (copied["complete"], calls(copied)) == (True, {"axpy": 2251})
    assert copied["rows"] == original["rows"]
    assert max(sizes) < 5000 + 32768 and sum(sizes) < 2251 * 32 * 2


def test_a_workers_count_of_dropped_events_reaches_the_copy():
    transfer = Transfer()
    with kprof.record("outbox", auto=False, max_size="48KiB") as recording:
        emit(3000)
    copied = transfer.end()
    assert copied["dropped_events"] == recording.summary().to_dict()["dropped_events"] > 0
    assert not copied["complete"]


def test_a_worker_cannot_choose_a_files_name(tmp_path):
    transfer = Transfer()
    with kprof.record("outbox", auto=False):
        work()
    [update] = transfer.outbox.read_updates(last=True)
    update["meta"] = json.dumps({"host": "../../.x\0", "token": "../x", "claim": 7})
    transfer.send([update | {"file": "../y"}])
    assert calls(transfer.end()) == {"axpy": 1}
    [name] = os.listdir("copy")
    assert name.startswith("_______x_-") and sorted(os.listdir(tmp_path)) == ["copy", "outbox"]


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
    transfer = Transfer()
    with kprof.record("outbox", auto=False):
        work()
    [update] = transfer.outbox.read_updates(last=True)
    transfer.send([update | change])
    assert any("tcp://w, whose records are missing" in loss for loss in losses(transfer.end()))
    assert "tcp://w is not recorded: it sent malformed records" in capsys.readouterr().err
    assert sum(entry.stat().st_size for entry in os.scandir("copy")) < 1 << 25


def test_a_worker_that_never_answered_makes_the_summary_incomplete():
    Transfer().workers.close()
    [loss] = losses(kprof.load("copy").summary().to_dict())
    assert "tcp://w, whose records are missing: it was killed, or did not answer" in loss
