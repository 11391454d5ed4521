"""The parts of a parallel loop's time, and the findings about loops and about cores."""

import csv
import json
import random

import pytest

import kprof
from kprof.report.html.inline import fragment
from kprof.tracefile import layout as fmt
from support.forged import MS, File, label
from support.forged_usage import LOOP, end_with_usage, launch
from support.helpers import Result

US = 1000
PARTS = ("launch_ns", "imbalance_ns", "preempted_ns")


def text_of(result):
    return " ".join(str(result.trace.summary()).split())


def codes_of(result):
    return [finding["code"] for finding in result["findings"]]


def loop_result(launches, *args, **keywords):
    file = File("t", 100)
    for _ in range(launches):
        launch(file, *args, **keywords)
    file.end()
    return Result("t")


def test_a_loops_time_splits_into_its_parts_and_idle_is_of_the_elapsed_time():
    result = loop_result(10, 100 * MS, [10 * MS, 40 * MS], [0, 10 * MS])
    row = result.row(LOOP.name)
    assert [row[key] for key in PARTS] == [600 * MS, 100 * MS, 100 * MS]
    assert row["idle_ns"] == 300 * MS
    split = "workers idle for 80% of the loop: 60% launching and joining, 10% imbalance"
    assert split in result.trace.summary().text(full=True)
    assert f"{split}, 10% preempted" in fragment(result.data, top=5)


def test_a_worker_that_never_ran_counts_as_imbalance():
    row = loop_result(1, 40 * MS, [40 * MS], team=4).row(LOOP.name)
    assert [row[key] for key in PARTS] == [0, 30 * MS, 0]


def test_launches_are_split_alike_across_batches_and_on_several_threads():
    pick, file = random.Random(1), File("t", 100)
    launch_ns = imbalance_ns = 0
    for _ in range(12_000):
        file.thread = pick.randint(1, 3)
        busy_ns = [pick.randrange(1, 100) * 420 for _ in range(pick.randint(1, 7))]
        launch(file, 50 * US, busy_ns)
        launch_ns += 50 * US - max(busy_ns)
        imbalance_ns += max(busy_ns) - sum(busy_ns) // len(busy_ns)
    file.end()
    row = Result("t").row(LOOP.name)
    assert [row[key] for key in PARTS] == [launch_ns, imbalance_ns, 0]


@pytest.mark.parametrize(
    ("launches", "elapsed_ms", "busy_ms", "preempted_ms", "codes"),
    [
        (1, 300, (100, 300), (), ["imbalance"]),
        (1, 300, (280, 300), (), []),
        (1, 3, (1, 3), (), []),
        (1, 300, (300,), (), []),
        (1, 300, (100, 300), (0, 200), []),  # the work was equal
        (1, 900, (300, 900), (200, 600), ["imbalance"]),  # it was not
        (100, 70, (1, 3), (), ["launch-heavy"]),  # balancing would save next to nothing
        (100, 10, (9, 9), (), []),
        (1, 70, (1, 1), (), []),  # the pool was starting
    ],
)
def test_findings_about_a_loop(launches, elapsed_ms, busy_ms, preempted_ms, codes):
    times = ([ms * MS for ms in each] for each in (busy_ms, preempted_ms))
    assert codes_of(loop_result(launches, elapsed_ms * MS, *times)) == codes


def test_launch_heavy_has_the_place_the_saving_and_the_serial_time():
    result = loop_result(1000, 50 * US, [5 * US, 5 * US])
    (finding,) = result["findings"]
    assert (finding["file"], finding["line"], finding["saving_ns"]) == ("/src/app.py", 7, 45 * MS)
    assert "remove parallel=True: one thread would do the work in about 10.0 ms" in text_of(result)
    assert "(app.py:7, could save up to 45.0 ms)" in text_of(result)


def test_a_launch_heavy_loop_that_is_a_small_part_of_the_run_is_not_reported():
    file = File("t", 100)
    for _ in range(1000):
        launch(file, 50 * US, [5 * US, 5 * US])
    file.ns += 10_000 * MS
    file.end()
    assert Result("t")["findings"] == []


def test_launch_heavy_is_judged_without_compilation_and_knows_of_the_affinity_mask():
    file = File("t", 100)
    file.span(label("step", fmt.COMPILE), 5_000 * MS)
    for _ in range(200):
        launch(file, 50 * US, [5 * US, 5 * US])
    end_with_usage(file, 5_000, 5, cores=[0])
    result = Result("t")
    assert codes_of(result) == ["compile-heavy", "launch-heavy"]
    assert "Its 2 workers were allowed only 1 core" in text_of(result)


def run_for(ms, pid=100, start_ms=0, **meta):
    file = File("t", pid, start_ms * MS, **meta)
    file.span(label("work"), ms * MS)
    return file


def shortage():
    result = Result("t")
    (finding,) = (each for each in result["findings"] if each["code"] == "short-of-cores")
    assert finding["saving_ns"] <= result["wall_ns"]
    return finding


@pytest.mark.parametrize(
    ("wall_ms", "cpu_ms", "wait_ms", "threads"),
    [
        (10_000, 79_000, 500, 8),  # healthy
        (10_000, 100, 5, 1),  # asleep
        (10_000, 9_000, 1_000, 1),  # a small share
        (400, 100, 300, 1),  # a short time
        (60_000, 8_000, 24_000, 8),  # starved for 3 s of a minute
    ],
)
def test_a_run_that_lost_little_is_not_short_of_cores(wall_ms, cpu_ms, wait_ms, threads):
    end_with_usage(run_for(wall_ms), cpu_ms, wait_ms, threads)
    result = Result("t")
    assert result["findings"] == [] and "short of cores" not in text_of(result)


def test_one_thread_on_a_busy_machine():
    end_with_usage(run_for(10_000), 4_000, 6_000)
    finding = shortage()
    assert (finding["saving_ns"], finding["data"]["causes"]) == (6_000 * MS, ["other-programs"])
    assert finding["data"]["settings"] == {} and "when the machine is idle" in finding["message"]


def test_a_team_on_busy_cores_leads_with_the_cause_and_a_setting():
    file = File("t", 100)
    file.span(label("step", fmt.COMPILE), 4_000 * MS)
    for _ in range(1000):
        launch(file, 7 * MS, [100 * US, 300 * US])
    end_with_usage(file, 8_000, 9_000, threads=2, cores=range(2), machine_cores=2)
    result = Result("t")
    assert codes_of(result) == ["short-of-cores", "launch-heavy", "compile-heavy"]
    assert (shortage()["file"], shortage()["line"]) == ("/src/app.py", 7)
    assert "Set NUMBA_NUM_THREADS=1" in text_of(result)
    assert "The run was short of cores" in text_of(result).partition("Where the time went")[0]


def test_more_threads_than_the_affinity_mask_has_cores():
    end_with_usage(run_for(10_000), 20_000, 60_000, threads=8, cores=[2, 3])
    finding = shortage()
    assert finding["data"]["causes"] == ["affinity"]
    assert finding["data"]["settings"] == {"OMP_NUM_THREADS": "2"}
    words = "8 busy threads shared the 2 cores in the affinity mask (the machine has 8)."
    assert words in finding["message"]


@pytest.mark.parametrize(("throttled_ms", "cause"), [(50_000, "quota"), (0, "other-programs")])
def test_a_quota_is_the_cause_only_if_it_throttled(throttled_ms, cause):
    quota = {"quota_millicores": 2500, "throttled_ns": throttled_ms * MS}
    end_with_usage(run_for(10_000), 25_000, 55_000, threads=8, **quota)
    finding = shortage()
    assert finding["data"]["causes"] == [cause]
    assert finding["data"]["settings"] == {"OMP_NUM_THREADS": "2"}
    assert ("CPU quota of 2.5 cores" in finding["message"]) == (cause == "quota")


def test_a_pool_whose_workers_each_start_a_full_team():
    end_with_usage(run_for(20_000), 100, 10)
    for number in range(8):  # the pool replaces its four workers once
        worker = run_for(10_000, 200 + number, start_ms=number // 4 * 10_000, worker=True)
        end_with_usage(worker, 20_000, 60_000, threads=8)
    finding = shortage()
    assert finding["data"]["causes"] == ["oversubscribed"]
    assert finding["data"]["settings"] == {"OMP_NUM_THREADS": "2"}
    assert "4 processes with 8 busy threads each shared 8 cores" in finding["message"]
    assert finding["saving_ns"] == pytest.approx(15_000 * MS, rel=0.01)


def test_workers_with_no_events_at_their_end_still_count_as_running_side_by_side():
    end_with_usage(run_for(10_000), 100, 10)
    for pid in (200, 201):
        worker = run_for(0, pid, worker=True)
        end_with_usage(worker, 40_000, 40_000, threads=8, ending=fmt.RUNNING, time_ns=10_000 * MS)
    assert shortage()["data"]["settings"] == {"OMP_NUM_THREADS": "4"}


def test_a_worker_that_works_on_after_the_block_has_unknown_usage():
    end_with_usage(run_for(1_000), 100, 10, ending=fmt.STOPPED)
    end_with_usage(run_for(9_000, 200, worker=True), 9_000, 10, ending=fmt.RUNNING)
    idle = run_for(500, 201, worker=True)
    idle.ns = 9_000 * MS
    idle.put(fmt.STACK_SAMPLE, label("", fmt.STACK, file="", line=0), fmt.SAMPLE_WAITING)
    end_with_usage(idle, 500, 10, ending=fmt.RUNNING)
    cpu_ns = {each["pid"]: each["cpu_ns"] for each in Result("t")["meta"]["processes"]}
    assert cpu_ns == {100: 100 * MS, 200: None, 201: 500 * MS}


def test_only_the_starved_host_is_blamed_and_its_ranks_masks_are_joined():
    for rank in range(4):
        file = run_for(10_000, 100 + rank, rank=rank, host="ab"[rank // 2])
        wait_ms = 30_000 if rank < 2 else 10
        end_with_usage(file, 10_000, wait_ms, threads=4 if rank < 2 else 1, cores=[rank % 2])
    data = shortage()["data"]
    assert (data["host"], data["processes"], data["cores"]) == ("a", 2, 2)
    assert data["settings"] == {"OMP_NUM_THREADS": "1"}


def test_a_filtered_report_gets_its_share_of_the_loss():
    file = run_for(2_000)
    file.ns += 8_000 * MS
    end_with_usage(file, 5_000, 5_000)
    summary = kprof.load("t").summary(within="work")
    assert [finding["saving_ns"] for finding in summary.to_dict()["findings"]] == [1_000 * MS]
    assert "whole run: 5.00 s CPU" in str(summary)


def test_every_view_has_the_usage(run_main):
    end_with_usage(run_for(10_000), 3_000, 6_000)
    end_with_usage(run_for(1_000, 101, worker=True), 1_000, 0, max_rss_bytes=9 * 10**7)

    def report(*flags):
        return run_main("report", "t", *flags).stdout

    assert "4.00 s CPU, 6.00 s waiting for a core, 90.0 MB peak RSS in one process" in report()
    assert "worker 101 1.00 s 0 90.0 MB" in " ".join(report("--top", "5").split())
    (line,) = csv.DictReader(report("--format", "csv").splitlines())
    figures = [int(line[key]) for key in ("run_cpu_ns", "cpu_wait_ns", "max_rss_bytes")]
    assert figures == [4_000 * MS, 6_000 * MS, 9 * 10**7]
    main, _ = json.loads(report("--format", "json"))["meta"]["processes"]
    assert (main["cpu_ns"], main["cpu_wait_ns"]) == (3_000 * MS, 6_000 * MS)
    assert "Waiting for a core <b>6.00 s</b>" in fragment(Result("t").data)
    assert "short-of-cores: Threads waited long" in run_main("diff", "t", "t").stdout


@pytest.mark.parametrize(
    ("measured_ms", "cpu_ms", "heading"),
    [(9_900, 700, "700 ms CPU"), (5_000, 700, "at least 700 ms CPU"), (10, None, None)],
)
def test_figures_from_long_before_the_end_are_lower_bounds_or_unknown(measured_ms, cpu_ms, heading):
    end_with_usage(run_for(10_000), 700, 1, time_ns=measured_ms * MS)
    result = Result("t")
    assert result["meta"]["processes"][0]["cpu_ns"] == (cpu_ms and cpu_ms * MS)
    assert f"wall {heading or 'Where'}" in text_of(result).replace("wall,", "wall")


def test_damaged_usage_is_unknown():
    path = end_with_usage(run_for(10_000), 700, 1)
    data = bytearray(path.read_bytes())
    data[fmt.BLOCK - fmt.USAGE_SIZE + 8] ^= 1
    path.write_bytes(data)
    (process,) = Result("t")["meta"]["processes"]
    assert process["cpu_ns"] is process["cpu_wait_ns"] is process["max_rss_bytes"] is None
