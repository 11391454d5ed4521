"""The speed-ups, efficiencies and serial shares that `kprof scale` reports."""

import pytest
from rich.cells import cell_len

import kprof
from kprof.analysis.scaling import compare
from kprof.report.canvas import Canvas
from kprof.report.text.scaling import draw_scaling
from kprof.tracefile import layout
from support.helpers import MS, recorded


@pytest.fixture
def summary_with(clock):
    """A function that returns the summary of a simulated program on a number of threads.

    The program has 100 ms untracked, 100 ms serial, 800 ms parallel, and some compilation.
    """

    def run(threads, noise_ms=0):
        with recorded() as result:
            clock.advance(100)
            with kprof.region("main"):
                clock.advance(100 + noise_ms)
                with kprof.kernel("parallel"):
                    with kprof.Annotation(layout.COMPILE, "parallel"):
                        clock.advance(1000 * threads)
                    clock.advance(800 // threads)
                if threads > 1:
                    kprof.fence("only with threads")
        return result.data

    return run


def test_speedup_efficiency_and_the_serial_share_leave_compilation_out(summary_with):
    scaling = compare({n: [summary_with(n)] for n in (4, 1, 2)})
    rows = {row["name"]: row for row in scaling["rows"]}
    assert (rows["parallel"]["speedup"], rows["parallel"]["efficiency"]) == ([1, 2, 4], [1, 1, 1])
    assert rows["main"]["elapsed_ns"] == [900 * MS, 500 * MS, 300 * MS]
    assert rows["only with threads"]["speedup"] == [None] * 3
    assert scaling["whole"]["speedup"] == pytest.approx([1, 1000 / 600, 2.5])
    shares = [scaling[curve]["serial_share"] for curve in ("whole", "tracked", "untracked")]
    assert shares == pytest.approx([0.2, 1 / 9, 1])
    assert [(limit["name"], limit["serial_ns"]) for limit in scaling["limits"]] == [
        ("(untracked)", 100 * MS),
        ("main", 100 * MS),
    ]
    text = " ".join(draw_scaling(scaling, Canvas()).plain().split())
    assert "parallel 800 ms 2.00x 100% 4.00x 100% 0.0%" in text
    assert (
        "20.0% of the program is serial, so no number of threads makes it more than 5.00x" in text
    )


def test_the_first_count_need_not_be_1_and_repeats_give_a_median(summary_with):
    scaling = compare(
        {n: [summary_with(n), summary_with(n, noise_ms=5000), summary_with(n)] for n in (2, 8)}
    )
    assert scaling["whole"]["efficiency"] == pytest.approx([1, 0.5])
    assert scaling["whole"]["serial_share"] == pytest.approx(0.2)


def test_a_row_on_several_threads_takes_as_long_as_the_busiest(summary_with):
    first, second = summary_with(1), summary_with(1)
    (row,) = (row for row in second["rows"] if row["kind"] == "for")
    row["per_thread_ns"] = [200 * MS, 600 * MS]
    rows = {row["name"]: row for row in compare({1: [first], 2: [second]})["rows"]}
    assert rows["parallel"]["elapsed_ns"] == [800 * MS, 600 * MS]


def test_many_counts_still_fit_80_columns(summary_with):
    text = draw_scaling(compare({2**n: [summary_with(2**n)] for n in range(8)}), Canvas()).plain()
    assert max(map(cell_len, text.splitlines())) <= 80
    assert "128 threads" in text


def test_a_workers_compilation_is_left_out_of_its_waiting_parent(summary_with):
    runs = {n: [summary_with(n)] for n in (1, 2)}
    for (summary,) in runs.values():
        summary["untracked_ns"] = summary["wall_ns"]
    assert compare(runs)["whole"]["elapsed_ns"] == [1000 * MS, 600 * MS]


def scaling_of(clock, ms_by_threads):
    """Compare runs of 50 ms untracked and a kernel, which takes the given time on each count."""
    runs = {}
    for threads, ms in ms_by_threads.items():
        with recorded() as result:
            clock.advance(50)
            with kprof.kernel("work"):
                clock.advance(ms)
        runs[threads] = [result.data]
    scaling = compare(runs)
    return scaling, " ".join(draw_scaling(scaling, Canvas()).plain().split())


def test_a_slowdown_is_called_one_and_is_no_serial_part(clock):
    scaling, text = scaling_of(clock, {1: 10, 2: 1000})
    serial_ns = {limit["name"]: limit["serial_ns"] for limit in scaling["limits"]}
    assert serial_ns == {"(untracked)": 50 * MS, "work": 10 * MS}
    assert [slowdown["name"] for slowdown in scaling["slowdowns"]] == ["work"]
    assert "work is 100.0x slower on 2 threads than on 1 (1.00 s against 10.0 ms)" in text
    assert "The program is 17.5x slower on 2 threads" in text
    assert "work 10.0 ms 0.01x 0% slower" in text and "Amdahl" not in text


def test_a_slowdown_at_the_largest_count_does_not_hide_the_scaling_below_it(clock):
    scaling, text = scaling_of(clock, {1: 800, 2: 400, 4: 200, 8: 700})
    assert scaling["rows"][0]["slower_on"] == [8]
    assert scaling["whole"]["serial_share"] == pytest.approx(50 / 850)
    assert "work is 3.5x slower on 8 threads than on 4" in text and "Amdahl" in text


def test_noise_is_no_slowdown_and_does_not_lengthen_the_serial_part(clock):
    scaling, text = scaling_of(clock, {1: 100, 2: 110})
    assert scaling["limits"][0]["serial_ns"] == 100 * MS
    assert scaling["slowdowns"] == [] and "slower" not in text
