"""`kprof diff` on traces that `kprof run --repeat` recorded."""

import json
import os
from pathlib import Path


def test_a_saved_baseline_catches_a_slower_run_and_leaves_compilation_out(script, cli, run_main):
    program = script("""
        import sys, time, kprof
        from kprof.core.backend import engine
        from kprof.tracefile import layout

        now = time.monotonic_ns()
        def spend(ms):
            global now
            engine.set_time(now := now + ms * 10**6)

        spend(0)
        with kprof.kernel("k"):
            spend(int(sys.argv[1]))
        with kprof.kernel("steady"):
            spend(30)
            with engine.Span(layout.COMPILE, "steady", 0, "a.py", 1):
                spend(int(sys.argv[1]) ** 2)
    """)
    cli("run", "-o", "old", "--repeat", 2, program, 10)
    cli("run", "-o", "new", "--repeat", 2, program, 40)
    # The reference loop's real times depend on the machine's load, so replace them.
    for path in Path().glob("*/repeat-*/run.json"):
        steady = {"reference": {"mean_ns": 1000, "min_ns": 1000}}
        path.write_text(json.dumps(json.loads(path.read_text()) | steady))
    run_main("report", "old", "-o", "baseline.json")
    done = run_main("diff", "baseline.json", "new", "--fail-above", "10%", "--format", "json")
    data = json.loads(done.stdout)
    assert (done.returncode, data["old"]["runs"], data["verdict"]) == (1, 2, "regressed")
    assert [(row["name"], row["change"], row["past_limit"]) for row in data["rows"]] == [
        ("k", 3, True),
        ("steady", 0, False),
    ]
    assert "Regression" in done.stderr

    # The exit status must still report the regression if stdout is a closed pipe.
    reader, writer = os.pipe()
    os.close(reader)
    options = {"capture_output": False, "stdout": writer}
    assert cli("diff", "old", "new", "--fail-above", 10, **options).returncode == 1
    os.close(writer)
