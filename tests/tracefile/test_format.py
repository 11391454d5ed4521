import os
import re
import time

import pytest

import kprof
from kprof import events as ev
from kprof.cli import main
from kprof.core.backend import engine
from kprof.tracefile import c_header, layout, packing
from support.helpers import (
    REPOSITORY,
    Result,
    c_engine_only,
    only_file,
    publish_slots,
    published_slots,
    recorded,
)


def test_the_c_header_agrees_with_the_python_layout():
    source = (REPOSITORY / "kprof/_native/lib/format.h").read_text()
    assert source == c_header.generate(), "run `python -m kprof.tracefile.c_header`"
    numbers = {name: int(value) for name, value in re.findall(r"KP_(\w+) = (\d+),", source)}
    assert len(numbers) > 30
    counters = {f"COUNTER_{counter.name.upper()}": counter.tag for counter in layout.COUNTERS}
    assert numbers == {name: (vars(layout) | counters)[name] for name in numbers}


@pytest.mark.parametrize("count", [1000, 3000, 20_000, 140_000, 200_000])
def test_a_span_takes_at_most_48_bytes(count):
    function = kprof.kernel(lambda: None)
    with recorded("t"):
        for _ in range(count):
            function()
    assert only_file("t").stat().st_size / count <= 48


def test_kinds_fields_and_categories_from_a_later_version_are_skipped():
    with recorded("t"), kprof.kernel("k", bytes=5):
        pass
    now = time.monotonic_ns()
    later = [
        packing.pack_texts(9, 0, 0, 0, b"a new definition", b""),
        packing.pack_slot(40, 0, 2, 77, now) + packing.pack_slot(layout.FIELD, 0, 0, 1, 1000),
        packing.pack_texts(layout.LABEL, 99, 0xFFFFF, 0, b"new category", b""),
        packing.pack_slot(layout.BEGIN, 0, 2, 0xFFFFF, now),
        packing.pack_slot(layout.FIELD, 0, 0, 200, 1),
        packing.pack_slot(layout.END, 0, 1, 0xFFFFF, now),
    ]
    publish_slots(only_file("t"), published_slots(only_file("t")) + b"".join(later))
    result = Result("t")
    assert (result.calls, result["complete"]) == ({"k": 1, "new category": 1}, True)
    assert (result.row("k")["bytes"], result.row("new category")["kind"]) == (5, "other")
    assert len(list(result.trace.events())) == 2


def test_a_name_past_the_limit_is_cut_between_characters():
    with recorded() as result:
        kprof.mark("求" * 20_000)
    assert list(result.trace.events()) == [ev.ProfileEvent("求" * (layout.MAX_NAME_BYTES // 3))]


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
    assert python(name).stderr == ""
    result = Result("t")
    rows = {row["kind"]: row for row in result["rows"]}
    assert (rows["fence"]["name"], rows["fence"]["calls"]) == (layout.OVERFLOW_NAME, 2)
    assert rows["copy"]["dst_space"] == "Cuda"
    assert "too-many-names" in result.codes


def test_only_the_text_report_stops_telling_names_apart(monkeypatch, capsys):
    monkeypatch.setattr("kprof.cli.report.PRINTED_LABELS", 20)
    with kprof.record("t", auto=False):
        for number in range(50):
            with kprof.region(f"step {number}"):
                pass

    def report(*flags):
        assert main(["report", "t", *flags]) == 0
        return " ".join(capsys.readouterr().out.split())

    text = report()
    assert max(map(int, re.findall(r"step (\d+)", text))) < 20
    assert f"{layout.OVERFLOW_NAME} 30 " in text
    assert "Keep counters out of names" in text
    for whole in (report("--format", "json"), report("--within", "step 49")):
        assert "step 49" in whole and layout.OVERFLOW_NAME not in whole


@pytest.mark.parametrize("repeats", [1, 2])
def test_folded_names_get_no_advice_that_is_untrue_of_them(
    repeats, cli, script, monkeypatch, capsys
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
    assert main(["report", "t"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "pushed at an unknown place and never popped. Add kprof.pop_region()" in text
    assert "tiny-kernels" not in text


def test_the_clock_never_runs_backwards_and_keeps_to_the_monotonic_clock():
    # Each reading is bracketed, so a slow machine cannot fail this.
    last = 0
    for _ in range(100_000):
        before, ours, after = time.monotonic_ns(), engine.now(), time.monotonic_ns()
        assert before - 5000 <= ours <= after + 5000
        assert ours >= last
        last = ours


@c_engine_only
def test_the_cycle_counter_is_used_only_where_the_kernel_trusts_it(python):
    ask = ["-c", "from kprof.core.backend import engine; print(engine.clock_name())"]
    source = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
    trusted = os.popen(f"cat {source}").read().strip() in ("tsc", "arch_sys_counter")
    assert python(*ask).stdout == ("cycle counter\n" if trusted else "monotonic\n")
    assert python(*ask, env={"KPROF_CLOCK": "monotonic"}).stdout == "monotonic\n"
