import json

import pytest
from rich.cells import cell_len

import kprof
from kprof.analysis.scaling import compare
from kprof.report.canvas import Canvas
from kprof.report.text.scaling import draw_scaling
from kprof.tracefile import layout
from support.helpers import MS, assert_one_line_error, recorded


@pytest.fixture
def run_on(clock):
    """A program with 100 ms untracked, 100 ms serial and 800 ms parallel, and some compiling."""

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


def test_speedup_efficiency_and_the_serial_share_leave_compilation_out(run_on):
    scaling = compare({n: [run_on(n)] for n in (4, 1, 2)})
    rows = {row["name"]: row for row in scaling["rows"]}
    assert (rows["parallel"]["speedup"], rows["parallel"]["efficiency"]) == ([1, 2, 4], [1, 1, 1])
    assert rows["main"]["elapsed_ns"] == [900 * MS, 500 * MS, 300 * MS]
    assert rows["only with threads"]["speedup"] == [None] * 3
    assert scaling["whole"]["speedup"] == pytest.approx([1, 1000 / 600, 2.5])
    shares = [scaling[part]["serial_share"] for part in ("whole", "tracked", "untracked")]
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


def test_the_first_count_need_not_be_1_and_repeats_give_a_median(run_on):
    scaling = compare({n: [run_on(n), run_on(n, noise_ms=5000), run_on(n)] for n in (2, 8)})
    assert scaling["whole"]["efficiency"] == pytest.approx([1, 0.5])
    assert scaling["whole"]["serial_share"] == pytest.approx(0.2)


def test_a_row_on_several_threads_takes_as_long_as_the_busiest(run_on):
    one, two = run_on(1), run_on(1)
    (row,) = (row for row in two["rows"] if row["kind"] == "for")
    row["per_thread_ns"] = [200 * MS, 600 * MS]
    rows = {row["name"]: row for row in compare({1: [one], 2: [two]})["rows"]}
    assert rows["parallel"]["elapsed_ns"] == [800 * MS, 600 * MS]


def test_many_counts_still_fit_80_columns(run_on):
    text = draw_scaling(compare({2**n: [run_on(2**n)] for n in range(8)}), Canvas()).plain()
    assert max(map(cell_len, text.splitlines())) <= 80
    assert "128 threads" in text


def test_the_command_sets_numbas_threads_and_keeps_stdout_for_its_result(script, cli):
    name = script("""
        import numba, sys
        numba.njit(lambda: 1)()
        print("program says", numba.get_num_threads(), sys.argv[1])
    """)
    done = cli("scale", "--threads", "1, 3", "--format", "json", name, "--flag")
    scaling = json.loads(done.stdout)
    assert (scaling["threads"], [row["name"] for row in scaling["rows"]]) == ([1, 3], ["<lambda>"])
    assert [line for line in done.stderr.splitlines() if "says" in line] == [
        "program says 1 --flag",
        "program says 3 --flag",
    ]


def test_the_default_counts_and_the_text(script, cli):
    done = cli("scale", "--repeat", "2", script("import kprof; kprof.fence('f')"))
    assert "the median of 2 runs" in done.stdout
    assert "2 threads" in done.stdout
    assert "\nf  " in done.stdout


def test_a_failing_program_ends_the_comparison_with_its_status(script, cli):
    name = script("import os, sys; sys.exit(int(os.environ['NUMBA_NUM_THREADS']) - 1)")
    done = cli("scale", "--threads", "1,4,8", name)
    assert (done.returncode, done.stdout) == (3, "")
    assert "failed with 4 threads" in done.stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--threads", "1,two", "script.py"], "like 1,2,4"),
        (["--threads", "0,1", "script.py"], "above 0"),
        (["--threads", "2,2", "script.py"], "two or more"),
        (["--threads", "1,2"], "`kprof scale script.py`"),
    ],
)
def test_usage_errors(args, cause, script, cli):
    script("pass")
    assert_one_line_error(cli("scale", *args), cause)


def test_a_workers_compilation_is_left_out_of_its_waiting_parent(run_on):
    runs = {n: [run_on(n)] for n in (1, 2)}
    for (summary,) in runs.values():
        summary["untracked_ns"] = summary["wall_ns"]
    assert compare(runs)["whole"]["elapsed_ns"] == [1000 * MS, 600 * MS]
