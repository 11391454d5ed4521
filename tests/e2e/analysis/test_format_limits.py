"""The trace format's limit on names, and its choice of clock, in processes of their own."""

from pathlib import Path

import pytest

from kprof.tracefile import layout
from support.helpers import Result, c_engine_only


@c_engine_only
def test_past_the_limit_on_names_new_ones_share_a_row(script, python):
    name = script(f"""
        import kprof
        with kprof.record(max_size="16K"):
            for number in range({layout.MAX_LABELS}):
                kprof.mark(str(number))
        with kprof.record("t"):
            kprof.fence("one more")
            kprof.fence("another")
            with kprof.copying("a", "b", 8, dst_space="Cuda"):
                pass
    """)
    (notice,) = python(name).stderr.splitlines()
    assert "the size limit was reached" in notice
    result = Result("t")
    rows = {row["kind"]: row for row in result["rows"]}
    assert (rows["fence"]["name"], rows["fence"]["calls"]) == (layout.OVERFLOW_NAME, 2)
    assert rows["copy"]["dst_space"] == "Cuda"
    assert "too-many-names" in result.codes


@pytest.mark.parametrize("repeats", [1, 2])
def test_names_that_share_the_overflow_row_get_no_untrue_advice(
    repeats, cli, script, monkeypatch, run_main
):
    name = script("""
        import kprof
        for number in range(1500):
            with kprof.kernel(f"k{number}"):
                pass
        kprof.push_region("solve")
    """)
    assert cli("run", "-o", "t", "--repeat", repeats, name).returncode == 0
    monkeypatch.setattr("kprof.cli.report.PRINTED_LABELS", 20)
    report = run_main("report", "t", "--full")
    assert report.returncode == 0
    text = " ".join(report.stdout.split())
    assert "pushed at an unknown place and never popped. Add kprof.pop_region()" in text
    assert "tiny-kernels" not in text


@c_engine_only
def test_the_cycle_counter_is_used_only_where_the_kernel_trusts_it(python):
    ask = ["-c", "from kprof.core.backend import engine; print(engine.clock_name())"]
    source = Path("/sys/devices/system/clocksource/clocksource0/current_clocksource")
    trusted = source.exists() and source.read_text().strip() in ("tsc", "arch_sys_counter")
    assert python(*ask).stdout == ("cycle counter\n" if trusted else "monotonic\n")
    assert python(*ask, env={"KPROF_CLOCK": "monotonic"}).stdout == "monotonic\n"
