"""A real cluster, whose workers share neither files nor clocks with the client."""

import asyncio
import json
import signal
import subprocess
import sys

import pytest
from distributed import Client

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from kprof.integrations.dask import collector, workers
from kprof.tracefile.read.run import open_run
from support.dask_helpers import LOCAL, Cluster, calls, losses, paths, until
from support.helpers import REPOSITORY

pytestmark = pytest.mark.slow

# Run on a worker, so that a busy machine does not cut its last upload short.
_EXTEND_CLOSING = "from kprof.integrations.dask import uploader; uploader._CLOSING_SECONDS = 100"
# Run on a worker. Dask itself logs a traceback if the worker closes during a heartbeat.
_HIDE_FAILED_HEARTBEAT = """
import logging
logging.getLogger("distributed.worker").addFilter(
    lambda record: record.msg != "Failed to communicate with scheduler during heartbeat."
)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.add("a")
        cluster.add("b")
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def client(cluster, monkeypatch):
    monkeypatch.setattr(collector, "TIMEOUT_SECONDS", 100)  # the machine may be very busy
    with Client(cluster.address, timeout=100) as client:
        until(lambda: {"a", "b"} == worker_names(client))
        yield client


def worker_names(client):
    return set(client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.aliases)))


def make_work():
    def work(spans=1):  # a local function, so that it is pickled by value
        import kprof

        with kprof.region("inner"):
            for _ in range(spans):
                with kprof.kernel("axpy"):
                    pass

    return work


def run_on(client, worker, count=1, spans=1):
    options = {"workers": [worker], "pure": False}
    client.gather([client.submit(make_work(), spans, **options) for _ in range(count)])


def add_worker(cluster, client, name, **variables):
    process = cluster.add(name, **variables)
    until(lambda: name in worker_names(client))
    return process


def leftovers(cluster, client):
    """Return the plugins, handlers, hooks and folders that kprof has on the cluster."""

    def kprof_names(server):
        registered = (*server.plugins, *server.handlers, *getattr(server, "worker_plugins", ()))
        return [name for name in registered if "kprof" in name]

    def on_worker(dask_worker):
        from distributed import worker

        hooks = ["hook"] if hasattr(worker._run_task, "__wrapped__") else []
        return kprof_names(dask_worker) + hooks

    items = client.run_on_scheduler(lambda dask_scheduler: kprof_names(dask_scheduler))
    items += [name for names in client.run(on_worker).values() for name in names]
    return items + [path for name in "ab" for path in (cluster.folder / name).glob("*/*/kprof-*")]


def test_workers_follow_the_patterns_of_only_and_exclude(client):
    with kprof.record("t.kprof", client=client, only=["work", "a*", "in*"], exclude="inner") as run:
        run_on(client, "a", 2)
        run_on(client, "b", 1, spans=3)
    summary = run.summary().to_dict()
    assert paths(summary["tree"]) == {("work",): 3, ("work", "axpy"): 5}
    assert (summary["selection"]["left_out"], summary["complete"]) == (["inner"], True)


def test_each_task_is_a_region_with_its_kernels_under_it(cluster, client, capfd):
    async def waits():
        import kprof

        with kprof.region("asleep"):
            await asyncio.sleep(0.01)

    def fails():
        raise OSError("as planned")

    class Counter:
        def add(self):
            return 1

    earlier_log = cluster.log("scheduler")  # other tests kill workers and clients
    run_on(client, "a")  # too early
    with kprof.record("t.kprof", client=client) as recording:
        run_on(client, "a", 7)
        run_on(client, "b", 5, spans=3)
        client.gather([client.submit(waits, pure=False) for _ in range(4)])
        with pytest.raises(OSError, match="as planned"):
            client.submit(fails).result()
        assert client.submit(Counter, actor=True).result().add().result() == 1
        assert leftovers(cluster, client)
    run_on(client, "a")  # too late
    summary = recording.summary().to_dict()
    assert paths(summary["tree"]) == {
        ("work",): 12,
        ("work", "inner"): 12,
        ("work", "inner", "axpy"): 22,
        ("waits",): 4,
        ("waits", "asleep"): 4,
        ("fails",): 1,
        ("Counter",): 1,
        ("Counter.add",): 1,
    }
    assert (summary["complete"], summary["processes"]) == (True, 3)
    assert "kprof:" not in capfd.readouterr().err
    until(lambda: not leftovers(cluster, client))
    assert "Traceback" not in cluster.log("scheduler").removeprefix(earlier_log)


def test_clocks_are_aligned_by_measurement(client):
    def work():
        import time

        import kprof

        kprof.mark("there")
        return time.clock_gettime_ns(time.CLOCK_MONOTONIC), kprof.core.backend.engine.now()

    with kprof.record("t.kprof", client=client) as recording:
        for name in "ab":
            kprof.mark("sent")
            true_ns, skewed_ns = client.submit(work, workers=[name], pure=False).result()
            kprof.mark("back")
            assert skewed_ns - true_ns > 4000 * 10**9
    copies = [process for process in open_run("t.kprof").processes if process.is_worker]
    main = next(process for process in open_run("t.kprof").processes if not process.is_worker)
    for copy, skew in zip(sorted(copies, key=lambda p: -p.shift_ns), (5000, 10000), strict=True):
        error_ns = copy.header.meta["copy"]["error_ns"]
        assert abs(copy.shift_ns - main.shift_ns + skew * 10**9) <= error_ns + 10**6 < 10**9
    marks = [e for e in recording.trace().events() if isinstance(e, kprof.events.ProfileEvent)]
    assert sorted(mark.name for mark in marks) == sorted(["sent", "there", "back"] * 2)
    assert marks[-1].time_ns - marks[0].time_ns < 1000 * 10**9


def test_a_large_trace_is_copied_completely_and_a_viewer_follows_it(client):
    def seen(count):
        live.read()
        return calls(live.snapshot().summary).get("axpy") == count

    with kprof.record("t.kprof", client=client) as recording:
        live = LiveAnalysis("t.kprof")
        run_on(client, "a", spans=10)
        until(lambda: seen(10))
        assert live.running and not losses(live.snapshot().summary)
        run_on(client, "a", 2, spans=30_000)
        until(lambda: seen(60_010))
        run_on(client, "b", spans=5)
    assert seen(60_015) and live.done
    assert live.snapshot().summary["rows"] == recording.summary().to_dict()["rows"]
    assert live.snapshot().summary["complete"]


def test_a_late_worker_that_retires_at_once_loses_nothing(cluster, client, monkeypatch):
    monkeypatch.setattr(workers, "GRACE_SECONDS", 100)
    with kprof.record("t.kprof", client=client) as recording:
        process = add_worker(cluster, client, "late")
        client.run(exec, _EXTEND_CLOSING, {})
        run_on(client, "late", 3)
        client.retire_workers(names=["late"], close_workers=True)
        process.wait(100)
    summary = recording.summary().to_dict()
    assert (calls(summary)["work"], losses(summary)) == (3, [])


def test_a_killed_worker_keeps_what_it_had_sent_and_the_summary_says_so(cluster, client):
    with kprof.record("t.kprof", client=client) as recording:
        process = add_worker(cluster, client, "doomed")
        run_on(client, "doomed", 6)
        until(lambda: calls(recording.summary().to_dict()).get("work") == 6)
        process.kill()
        until(lambda: "doomed" not in worker_names(client))
        run_on(client, "a", 2)
    summary = recording.summary().to_dict()
    [loss] = losses(summary)
    assert (calls(summary)["work"], summary["complete"]) == (8, False)
    assert "lacks its last seconds, as the Dask worker tcp://127.0.0.1:" in loss


def test_a_worker_without_kprof_is_named_and_still_works(cluster, client, capfd):
    with kprof.record("t.kprof", client=client) as recording:
        process = add_worker(cluster, client, "bare", NO_KPROF="1")
        assert client.submit(abs, -3, workers=["bare"]).result() == 3
    process.kill()
    [loss] = losses(recording.summary().to_dict())
    for text in (loss, capfd.readouterr().err, cluster.log("bare")):
        assert "kprof is not installed there" in text


def test_a_frozen_worker_delays_the_end_only_until_the_timeout(cluster, client, monkeypatch):
    with kprof.record("t.kprof", client=client) as recording:
        run_on(client, "b")
        until(lambda: calls(recording.summary().to_dict()))
        monkeypatch.setattr(collector, "TIMEOUT_SECONDS", 1)
        cluster.processes["b"].send_signal(signal.SIGSTOP)
    cluster.processes["b"].send_signal(signal.SIGCONT)
    assert any("lacks its last seconds" in loss for loss in losses(recording.summary().to_dict()))
    until(lambda: not leftovers(cluster, client))


def test_memory_and_the_processes_that_a_task_starts_are_recorded(client):
    def work():
        import numpy as np

        import kprof

        subprocess.run([sys.executable, "-c", "import kprof; kprof.mark('child')"], check=True)
        kprof.View("field", 1000, np.float64)
        return np.ones(10**6).size

    with kprof.record("t.kprof", client=client, memory=True) as recording:
        client.submit(work).result()
    summary = recording.summary().to_dict()
    assert (summary["marks"], losses(summary)) == ([{"name": "child", "count": 1}], [])
    [row] = [row for row in summary["rows"] if row["name"] == "work"]
    assert row["allocated_bytes"] >= (8 * 10**6 if kprof.core.backend.engine.NAME == "c" else 8000)


def test_the_example_in_the_docs_runs(cluster, client, script, python):
    code = (REPOSITORY / "docs/guides/dask.md").read_text().split("```py\n")[1].split("```")[0]
    client.run_on_scheduler(exec, "import sys; del sys.modules['kprof']", {})  # the task uses it
    done = python(script(code.replace("tcp://scheduler:8786", cluster.address)))
    client.run_on_scheduler(exec, "import sys; sys.modules['kprof'] = None", {})
    assert done.returncode == 0 and "assemble" in done.stdout, done.stderr
    tree = kprof.load("run.kprof").summary().to_dict()["tree"]
    assert paths(tree) == {("solve",): 100, ("solve", "assemble"): 100}


_CONNECTS = """
    import sys, time
    import kprof
    from distributed import Client
    from kprof.integrations.dask import collector

    def work(_):
        pass

    collector.TIMEOUT_SECONDS = 100
    client, second = Client(sys.argv[1], timeout=100), Client(sys.argv[1], timeout=100)
    client.gather(client.map(work, range(10), pure=False))
    with kprof.record("inner.kprof", client=second):
        second.gather(second.map(work, range(5), pure=False))
    print("done", flush=True)
    time.sleep(int(sys.argv[2]))
"""


def test_kprof_run_records_a_scripts_clients_and_counts_each_task_once(
    cluster, client, cli, script
):
    done = cli("run", "-o", "t.kprof", script(_CONNECTS), cluster.address, 0)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    for path, count in (("t.kprof", 15), ("inner.kprof", 5)):
        summary = kprof.load(path).summary().to_dict()
        assert (calls(summary), losses(summary)) == ({"work": count}, [])


def test_a_killed_client_leaves_nothing_on_the_cluster(cluster, client, script, monkeypatch):
    monkeypatch.setenv("KPROF_OUTPUT", "t.kprof")
    command = [sys.executable, script(_CONNECTS), cluster.address, "1000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"done\n"
            assert leftovers(cluster, client)
        finally:
            process.kill()
    until(lambda: not leftovers(cluster, client))
    assert not kprof.load("t.kprof").summary().to_dict()["complete"]


_FORKS = """
    import os, sys
    import kprof
    from distributed import Client

    with kprof.record(client=Client(sys.argv[1], timeout=100)):
        if not os.fork():
            os.read(0, 1)
            os._exit(0)
"""


def test_a_forked_child_keeps_no_plugin_on_the_scheduler(cluster, client, script):
    command = [sys.executable, script(_FORKS), cluster.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        assert process.wait(200) == 0
        until(lambda: not leftovers(cluster, client))


_OUTLIVES = f"""
    import kprof
    from distributed import Client
    from kprof.integrations.dask import collector

    def recordings():
        return len(kprof.core.sinks.open_recordings())

    if __name__ == "__main__":
        collector.TIMEOUT_SECONDS = 100
        with kprof.record("t.kprof"):
            client = Client(n_workers=1, **{LOCAL})
            print(client.submit(recordings, pure=False).result())
        print(client.submit(recordings, pure=False).result())
        client.close()
"""


def test_a_local_worker_stops_recording_when_the_block_ends(script, python):
    done = python(script(_OUTLIVES))
    assert done.stdout.split() == ["1", "0"], done.stderr
    summary = kprof.load("t.kprof").summary().to_dict()
    assert (calls(summary), summary["complete"]) == ({"recordings": 1}, True)


_OWN_CLUSTER = f"""
    import functools, sys
    import kprof
    from distributed import Client, Nanny
    from kprof.integrations.dask import collector, workers

    def work(_):
        with kprof.region("inner"):
            pass

    def once(client):
        client.run(exec, {_EXTEND_CLOSING!r}, {{}})
        client.run(exec, {_HIDE_FAILED_HEARTBEAT!r}, {{}})
        client.gather(client.map(work, range(10), pure=False))

    def twice(client):
        once(client)
        client.restart(timeout=100)
        once(client)

    if __name__ == "__main__":
        collector.TIMEOUT_SECONDS = workers.GRACE_SECONDS = 100
        Nanny.close = functools.partialmethod(Nanny.close, timeout=100)  # by default, 4 s
        client = Client(n_workers=1, threads_per_worker=2, **{LOCAL})
        if sys.argv[1:]:
            with kprof.record("t.kprof", client=client):
                twice(client)
                client.close()
        else:
            twice(client)
"""


@pytest.mark.parametrize(
    "command", [["-m", "kprof", "run", "-o", "t.kprof", "script.py"], ["script.py", "record"]]
)
def test_a_local_cluster_counts_each_task_once_through_a_restart(command, script, python, cli):
    script(_OWN_CLUSTER)
    done = python(*command)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    summary = json.loads(cli("report", "t.kprof", "--format", "json").stdout)
    assert paths(summary["tree"]) == {("work",): 20, ("work", "inner"): 20}
    assert (losses(summary), summary["processes"]) == ([], 3)
    assert "unrecorded-workers" not in {finding["code"] for finding in summary["findings"]}


def test_a_remote_workers_resource_usage_reaches_the_trace(client):
    def burn():
        import time

        until = time.thread_time() + 0.1
        while time.thread_time() < until:
            pass

    with kprof.record(client=client) as recording:
        client.submit(burn, workers=["a"], pure=False).result()
    processes = recording.summary().to_dict()["meta"]["processes"]
    worker = max((each for each in processes if each["worker"]), key=lambda each: each["cpu_ns"])
    assert worker["cpu_ns"] >= 10**8 and worker["max_rss_bytes"] > 10**7
    assert worker["cpu_wait_ns"] is not None


@pytest.mark.parametrize(
    ("options", "max_kib"), [({"totals_only": True}, 1024), ({"max_size": "256K"}, 512)], ids=str
)
def test_workers_that_fold_have_exact_totals_in_bounded_copies(client, options, max_kib):
    with kprof.record("t.kprof", client=client, **options) as recording:
        run_on(client, "a", 3, spans=4000)
        until(lambda: calls(recording.summary().to_dict()).get("axpy") == 12_000)  # while it runs
        run_on(client, "a", 3, spans=4000)
        run_on(client, "b", spans=10)
    summary = recording.summary().to_dict()
    assert (summary["complete"], calls(summary)) == (True, {"work": 7, "inner": 7, "axpy": 24_010})
    assert summary["folded_spans"] > 10_000
    assert max(path.stat().st_size for path in recording.path.iterdir()) < max_kib << 10
