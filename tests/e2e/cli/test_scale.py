"""Running programs with `kprof scale`. analysis/test_thread_scaling.py tests the arithmetic."""

import json


def test_the_command_sets_numbas_threads_and_keeps_stdout_for_its_result(script, run_main):
    name = script("""
        import numba, sys
        numba.njit(lambda: 1)()
        print("program says", numba.get_num_threads(), sys.argv[1])
    """)
    done = run_main("scale", "--threads", "1, 3", "--format", "json", name, "--flag")
    scaling = json.loads(done.stdout)
    assert (scaling["threads"], [row["name"] for row in scaling["rows"]]) == ([1, 3], ["<lambda>"])
    assert [line for line in done.stderr.splitlines() if "says" in line] == [
        "program says 1 --flag",
        "program says 3 --flag",
    ]


def test_the_default_thread_counts_and_the_text_output(script, run_main):
    done = run_main("scale", "--repeat", "2", script("import kprof; kprof.fence('f')"))
    assert "the median of 2 runs" in done.stdout
    assert "2 threads" in done.stdout
    assert "\nf  " in done.stdout


def test_a_failing_program_ends_the_comparison_with_its_status(script, run_main):
    name = script("import os, sys; sys.exit(int(os.environ['NUMBA_NUM_THREADS']) - 1)")
    done = run_main("scale", "--threads", "1,4,8", name)
    assert (done.returncode, done.stdout) == (3, "")
    assert "failed with 4 threads" in done.stderr
