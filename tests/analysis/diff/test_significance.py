"""Telling a real change from chance, preemption and drift in the machine's speed."""

import random

import pytest

from kprof.analysis.diff.significance import students_t
from support.diff_helpers import compared, row, series, verdict
from support.helpers import MS


def test_one_outlying_repeat_neither_causes_nor_hides_a_regression():
    assert verdict(series(100, 101, 99, 100, 102), series(100, 101, 900, 100, 99)) == "passed"
    assert verdict(series(100, 101, 900, 100, 99), series(130, 131, 129, 130, 133)) == "regressed"


def test_a_machine_that_got_slower_between_the_recordings_is_not_a_regression():
    old, times = series(100, 101, 99, 100, 102), (150, 151, 149, 150, 153)
    result = compared(old, series(*times, reference_ns=1500))
    assert (result["verdict"], result["findings"][0]["code"]) == ("unsure", "drift")
    assert verdict(old, series(*(2 * ms for ms in times), reference_ns=1500)) == "regressed"
    new = series(*times)
    for repeat, reference_ns in zip(new["repeats"], (500, 600, 1000, 1700, 2000), strict=True):
        repeat["reference_ns"] = reference_ns
    assert verdict(old, new) == "regressed"  # the reference loop varied, but the row was steady


def test_noise_in_many_rows_seldom_fails_and_a_doubled_row_always_fails():
    generator = random.Random(1)

    def noisy_series(first_row_factor=1):
        def time_ms(index):
            delay = 3 * generator.random()
            preemption_factor = 1 + delay if generator.random() < 0.02 else 1
            factor = first_row_factor if index == 0 else 1
            return 100 * generator.lognormvariate(0, 0.06) * preemption_factor * factor

        return series(*([row(time_ms(i), f"k{i}") for i in range(20)] for _ in range(8)))

    assert (
        sum(verdict(noisy_series(), noisy_series(), limit=0) == "regressed" for _ in range(60)) <= 3
    )
    for _ in range(20):
        first = compared(noisy_series(), noisy_series(2))["rows"][0]
        assert (first["name"], first["past_limit"]) == ("k0", True)


def test_the_calls_show_a_regression_that_preemption_hides_in_the_totals():
    def busy(call_ms, *totals):
        times = {"min_ns": call_ms * MS, "p50_ns": call_ms * MS}
        return series(*([row(ms, calls=20, **times)] for ms in totals))

    old = busy(1, 40, 90, 30, 70, 100)
    (change,) = compared(old, busy(2, 45, 80, 50, 60, 90))["rows"]
    assert (change["past_limit"], change["evidence"]) == (True, "calls")
    assert change["change_by_calls"] == pytest.approx(1)
    assert verdict(old, busy(1, 90, 150, 100, 200, 170)) == "unsure"
    for call_ms, expected in ((1, "regressed"), (0.8, "unsure")):  # on a core 1.6 times as slow
        new = busy(call_ms, 45, 80, 50, 60, 90)
        for repeat in new["repeats"]:
            repeat["reference_ns"] = repeat["reference_min_ns"] = 1600
        assert verdict(busy(0.5, 40, 90, 30, 70, 100), new) == expected
    # Steady totals that did not change overrule the calls.
    assert verdict(busy(1, *[60] * 5), busy(2, *[60] * 5)) == "passed"


def test_students_t_agrees_with_the_tables():
    table = {(0.025, 1): 12.706, (0.025, 2): 4.303, (0.005, 5): 4.032, (0.001, 10): 4.144}
    for (risk, freedom), value in table.items():
        assert students_t(risk, freedom) == pytest.approx(value, abs=0.001)
