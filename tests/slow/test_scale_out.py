"""Reading on a real Dask cluster on loopback, and reading more files than may be open."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from kprof.analysis.parallel import dask, map_reduce
from kprof.tracefile.read.run import open_run
from support import forged
from support.helpers import assert_one_line_error

pytestmark = pytest.mark.slow
FILES = 1100
MAX_OPEN_FILES = 64  # far below the usual 1,024


def local_cluster(workers, **options):
    from distributed import LocalCluster

    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    quiet["scheduler_kwargs"]["dashboard"] = False
    return LocalCluster(
        n_workers=workers, threads_per_worker=1, host="127.0.0.1", **quiet, **options
    )


@pytest.fixture(scope="module")
def client():
    from distributed import Client

    with local_cluster(2) as local, Client(local, set_as_default=False) as client:
        yield client


def test_a_cluster_gives_the_same_report_as_one_core_and_as_several(client, cli):
    forged.varied("a", 1, 30)
    forged.varied("b", 2, 3)
    Path("a/bad.kpt").write_text("no trace")
    os.truncate(max(Path("b").iterdir()), 5000)
    address = client.scheduler.address
    choices = (["--jobs", 1], ["--jobs", 3], ["--scheduler", address])
    serial, *others = (cli("report", "a", "b", "--format", "json", *options) for options in choices)
    assert json.loads(serial.stdout)["processes"] == 33
    for done in others:
        assert (done.returncode, done.stdout, done.stderr) == (0, serial.stdout, serial.stderr)


def test_the_workers_do_the_reading_and_a_users_client_stays_open(client, monkeypatch):
    forged.varied("t", 3, 8)
    trace = kprof.load("t")
    expected = trace.summary(within="a", skip_first=1).to_dict()
    monkeypatch.setattr(map_reduce, "FilePass", lambda *_: pytest.fail("it was read here"))
    # Dask's own `write_scheduler_file` fails on the metrics of workers that have just run a task.
    Path("scheduler.json").write_text(json.dumps({"address": client.scheduler.address}))
    for scheduler in (client, Path("scheduler.json")):
        assert trace.summary(within="a", skip_first=1, scheduler=scheduler).to_dict() == expected
    assert client.submit(abs, -1).result() == 1


def test_workers_that_do_not_see_the_same_files_are_named(client, monkeypatch):
    files = forged.plain("t", processes=1)
    run = open_run("t")

    def elsewhere(task):
        process = task.process._replace(path=os.path.abspath("theirs.kpt"))
        return task._replace(process=process), files[0].stat().st_size

    def refused(why):
        with (
            dask.connected(client) as read,
            pytest.raises(kprof.TraceError, match=f"worker tcp://127.0.0.1.* not see.*{why}"),
        ):
            read(map_reduce.tasks_of(run, None), None)

    monkeypatch.setattr(dask, "_task_for_worker", elsewhere)
    refused("No such file")
    shutil.copy(forged.plain("other", processes=1)[0], "theirs.kpt")
    refused("another run")
    Path("theirs.kpt").write_bytes(files[0].read_bytes()[:5000])
    refused("shorter")


def test_a_file_that_the_client_has_lost_too_is_damage_and_not_a_cluster_error(client):
    files = forged.plain("t")
    tasks = map_reduce.tasks_of(open_run("t"), None)
    files[1].unlink()
    with dask.connected(client) as read:
        results = read(tasks, None).results
    assert [bool(results[index].damage) for index in range(3)] == [False, True, False]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            "sys.modules['kprof.analysis.parallel.shards'].build = lambda: '9.9'",
            "has kprof 9.9, but this process has",
        ),
        (
            "sys.modules['kprof.analysis.parallel.shards'] = None",
            f"has kprof {kprof.__version__}, but",
        ),
        ("sys.modules['kprof'] = None", "has no kprof"),
    ],
)
def test_workers_with_another_kprof_or_none_are_named(change, words, client):
    forged.plain("t")
    keep = "import sys, kprof.analysis.parallel.shards as m; sys.kept = dict(sys.modules), m.build"
    undo = "import sys; sys.modules.update(sys.kept[0]); import kprof.analysis.parallel.shards as m"
    client.run(exec, f"{keep}; {change}", {})
    try:
        with pytest.raises(kprof.TraceError, match=words):
            kprof.load("t").summary(scheduler=client)
    finally:
        client.run(exec, f"{undo}; m.build = sys.kept[1]", {})


def test_a_cluster_with_no_workers_or_no_scheduler_gives_an_error_and_does_not_hang(
    cli, monkeypatch
):
    forged.plain("t")
    monkeypatch.setattr(dask, "NO_WORKERS_TIMEOUT_SECONDS", 0)
    with local_cluster(0) as local, pytest.raises(kprof.TraceError, match="no workers"):
        kprof.load("t").summary(scheduler=local.scheduler_address)
    monkeypatch.setattr(dask, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(kprof.TraceError, match="cannot reach"):
            kprof.load("t").summary(scheduler=f"tcp://127.0.0.1:{not_listening.getsockname()[1]}")
    assert_one_line_error(cli("report", "t", "--scheduler", "none.json"), "no scheduler file")
    assert_one_line_error(cli("report", "t", "--scheduler", ""), "tcp://HOST:8786")


@pytest.fixture(scope="module")
def wide_trace(tmp_path_factory):
    """A trace with more files than a process may usually have open."""
    folder = tmp_path_factory.mktemp("wide_trace")
    forged.plain(folder, processes=FILES)
    return folder


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("report --format json --jobs 2", f'"calls": {2 * FILES}'),
        ("report -o page.html", None),
        ("events", f"rank {FILES - 1} "),
        ("events --tool region-timer", f"{2 * FILES:,}"),
        ("export -o out.pftrace", None),
    ],
)
def test_every_command_reads_more_files_than_it_may_hold_open(command, expected, wide_trace):
    limited = ["sh", "-c", f'ulimit -n {MAX_OPEN_FILES} && exec "$@"', "sh"]
    done = subprocess.run(
        [*limited, sys.executable, "-m", "kprof", *command.split(), wide_trace],
        capture_output=True,
        text=True,
        timeout=300,
    )
    output = done.stdout + done.stderr
    assert done.returncode == 0 and "cannot" not in output, done.stderr
    assert expected in output if expected else os.path.getsize(command.split()[-1]) > 10 * FILES


def test_the_viewer_shows_every_process_with_no_file_open_or_mapped(wide_trace):
    from kprof.live.app import Viewer

    def open_or_mapped_files():
        links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
        names = [*links, *Path("/proc/self/maps").read_text().splitlines()]
        return [name for name in names if str(wide_trace) in name]

    async def pages():
        feed = SimpleNamespace(error=None, watch=analysis, snapshot=analysis.snapshot())
        async with Viewer(feed).run_test(size=(100, 24)) as pilot:
            for key in "1234567":
                pilot.app.poll()
                await pilot.press(key)
                strips = pilot.app.screen._compositor.render_strips()
                assert f"{FILES:,} processes" in "".join(strip.text for strip in strips)
                assert open_or_mapped_files() == []

    analysis = LiveAnalysis(str(wide_trace))
    while not analysis.read(0.2):
        assert open_or_mapped_files() == []
    summary = analysis.snapshot().summary
    assert (summary["complete"], summary["rows"][0]["calls"]) == (True, 2 * FILES)
    asyncio.run(pages())
