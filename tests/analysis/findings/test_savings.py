"""Each finding's `saving_ns` is wall time, and decides its place among the findings."""

import pytest

from kprof.tracefile import layout as fmt
from support import forged
from support.forged import MS, File, label
from support.forged_usage import launch
from support.helpers import Result

COMPILATION = label("solve", fmt.COMPILE, line=3)


def savings(result):
    return {finding["code"]: finding["saving_ns"] for finding in result["findings"]}


def test_lost_data_comes_first_and_then_the_largest_saving_whatever_its_severity():
    file = File("t", 100)
    launch(file, 30 * MS, [10 * MS, 30 * MS])
    file.span(COMPILATION, 500 * MS)
    file.put(fmt.BEGIN, label("open"))
    file.end(fmt.RUNNING)
    findings = Result("t")["findings"]
    assert [(each["code"], each["severity"], each["saving_ns"]) for each in findings] == [
        ("killed", "error", None),
        ("compile-heavy", "info", 500 * MS),
        ("imbalance", "warning", 10 * MS),
        ("unfinished", "info", None),
    ]
    assert (findings[1]["file"], findings[1]["line"]) == ("app.py", 3)


def test_many_warnings_do_not_push_the_largest_saving_out_of_the_text():
    file = File("t", 100)
    for line in range(1, 20):
        file.put(fmt.STRAY_POP, label("pop", line=line))
    file.span(COMPILATION, 500 * MS)
    file.end()
    assert "compile-heavy" in str(Result("t").trace.summary())


@pytest.mark.parametrize(("step_ms", "saving_ms"), [(0, 400), (400, 1600)])
def test_processes_save_wall_time_once_if_they_run_side_by_side(step_ms, saving_ms):
    for number in range(4):
        file = File("t", 100 + number, number * step_ms * MS, worker=True)
        file.span(COMPILATION, 400 * MS)
        file.end()
    assert savings(Result("t")) == {"compile-heavy": saving_ms * MS}


def test_threads_save_wall_time_once():
    file = File("t", 100, span_ns={})
    kernel = label("tiny", fmt.FOR)
    for _ in range(500):
        for kind in (fmt.BEGIN, fmt.END):
            for file.thread in (1, 2):
                file.put(kind, kernel)
            file.ns += 2000
    file.end()
    assert savings(Result("t")) == {"tiny-kernels": MS}


def test_recompiling_saves_all_but_one_compilation():
    file = File("t", 100)
    for _ in range(4):
        file.span(COMPILATION, 100 * MS)
    file.end()
    assert savings(Result("t")) == {"compile-heavy": 400 * MS, "recompiled": 300 * MS}


def test_a_slow_ranks_workers_save_wall_time_once():
    for rank, ms in enumerate([100, 300]):
        for number in range(4):
            file = File("t", 100 + 10 * rank + number, worker=number > 0, rank=rank)
            file.span(label("work"), ms * MS)
            file.end()
    assert savings(Result("t")) == {"imbalance": 100 * MS}


@pytest.mark.parametrize("seed", range(4))
def test_savings_are_sorted_and_within_the_wall_time(seed):
    forged.varied("t", seed, processes=4, steps=60)
    result = Result("t")
    found = [each["saving_ns"] for each in result["findings"] if each["saving_ns"] is not None]
    assert found and found == sorted(found, reverse=True)
    assert found[-1] >= 0 and found[0] <= result["wall_ns"]
