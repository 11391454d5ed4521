"""The Python engine's meter of resource usage, on a fake /proc and fake control groups."""

import os
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest

from kprof.core.pyengine.usage import Meter
from kprof.tracefile.usage import UNKNOWN
from support.helpers import MS


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


class FakeProcess:
    """The files of a process. Its threads' ids are too large to be those of real threads."""

    def __init__(self):
        self.cpu_ns = 0
        self._times = {}

    def run(self, thread, run_ms, wait_ms):
        old_run_ns, old_wait_ns = self._times.get(thread, (0, 0))
        run_ns, wait_ns = self._times[thread] = old_run_ns + run_ms * MS, old_wait_ns + wait_ms * MS
        self.cpu_ns += run_ms * MS
        write(f"proc/task/{10**7 + thread}/schedstat", f"{run_ns} {wait_ns} 1\n")

    def end(self, thread):
        shutil.rmtree(f"proc/task/{10**7 + thread}")

    def set_memory(self, peak_kb, now_kb):
        write("proc/status", f"Name:\tx\nVmHWM:\t{peak_kb} kB\nVmRSS:\t{now_kb} kB\n")


@pytest.fixture
def process(monkeypatch):
    process = FakeProcess()
    monkeypatch.setattr(time, "process_time_ns", lambda: process.cpu_ns)
    return process


def started():
    meter = Meter("proc", "cgroups")
    meter.start(0)
    return meter


def measured(meter):
    meter.measure()
    return meter.share_of(0)


def test_a_recording_gets_its_own_share_and_keeps_the_threads_that_ended(process):
    process.run(1, 500, 500)
    meter = started()
    process.run(1, 100, 300)
    process.run(2, 100, 200)
    meter.measure()
    process.end(2)
    process.run(1, 100, 50)
    usage = measured(meter)
    assert (usage.cpu_ns, usage.wait_ns, usage.delay_ns) == (300 * MS, 550 * MS, 350 * MS)
    assert usage.busy_threads == 2


def test_the_wait_is_unknown_if_a_busy_thread_was_never_read(process):
    process.run(1, 1, 1)
    meter = started()
    process.run(2, 500, 500)
    process.end(2)
    usage = measured(meter)
    assert (usage.cpu_ns, usage.wait_ns) == (500 * MS, UNKNOWN)


def test_a_programs_mocks_of_os_are_not_called(process):
    meter = started()
    process.run(1, 30, 70)
    mocks = dict.fromkeys(("open", "read", "close", "listdir", "cpu_count"), mock.Mock())
    with mock.patch.multiple(os, **mocks):
        usage = measured(meter)
    assert (usage.wait_ns, mocks["open"].call_count) == (70 * MS, 0)


def test_without_proc_only_the_cpu_time_is_known(process):
    meter = started()
    process.cpu_ns += MS
    usage = measured(meter)
    assert (usage.cpu_ns, usage.wait_ns, usage.max_rss_bytes) == (MS, UNKNOWN, 0)


def test_an_earlier_peak_is_only_an_upper_bound(process):
    process.set_memory(900, 100)
    meter = started()
    process.set_memory(900, 300)
    measured(meter)
    process.set_memory(900, 100)
    usage = measured(meter)
    assert (usage.max_rss_bytes, usage.max_rss_bound_bytes) == (300 * 1024, 900 * 1024)
    process.set_memory(950, 100)
    assert measured(meter).max_rss_bytes == 950 * 1024


def test_the_tightest_quota_of_version_2_may_be_an_ancestors(process):
    write("proc/cgroup", "0::/pod/box/job\n")
    write("cgroups/pod/cpu.max", "150000 100000\n")
    write("cgroups/pod/box/cpu.max", "400000 100000\n")
    write("cgroups/pod/box/job/cpu.max", "max 100000\n")
    write("cgroups/pod/cpu.stat", "usage_usec 1\nthrottled_usec 5000\n")
    meter = started()
    write("cgroups/pod/cpu.stat", "usage_usec 1\nthrottled_usec 12000\n")
    usage = measured(meter)
    assert (usage.quota_millicores, usage.throttled_ns) == (1500, 7 * MS)


@pytest.mark.parametrize(("quota", "expected"), [(50000, (500, 4 * MS)), (-1, (0, 0))])
def test_a_container_of_version_1_has_its_group_at_the_root(process, quota, expected):
    write("proc/cgroup", "4:cpuset:/other\n3:cpu,cpuacct:/docker/1f\n0::/\n")
    write("cgroups/cpu/cpu.cfs_quota_us", f"{quota}\n")
    write("cgroups/cpu/cpu.cfs_period_us", "100000\n")
    write("cgroups/cpu/cpu.stat", "nr_periods 1\nthrottled_time 1000000\n")
    meter = started()
    write("cgroups/cpu/cpu.stat", "nr_periods 2\nthrottled_time 5000000\n")
    usage = measured(meter)
    assert (usage.quota_millicores, usage.throttled_ns) == expected
