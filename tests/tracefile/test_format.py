"""The trace format: its tables and C header, its size, its limits and its clock."""

import re
import time

import pytest

import kprof
from kprof import events as ev
from kprof.cli import main
from kprof.core.backend import engine
from kprof.tracefile import c_header, fold_layout, layout, packing
from support.helpers import (
    REPOSITORY,
    Result,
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
    expected = vars(fold_layout) | vars(layout) | counters
    for entry_type in fold_layout.ENTRY_TYPES:
        expected[f"ENTRY_{entry_type.name.upper()}"] = entry_type.number
        expected[f"{entry_type.name.upper()}_KEY_COLUMNS"] = len(entry_type.key)
    assert numbers == {name: expected[name] for name in numbers}


def test_the_tables_have_distinct_numbers_and_names_that_match_the_constants():
    assert len({kind.number for kind in layout.KINDS}) == len(layout.KINDS)
    assert all(layout.starts_record(kind.number) for kind in layout.KINDS)
    fields = (*layout.FIELDS, *layout.COUNTERS)
    assert len({field.tag for field in fields}) == len(fields)
    assert all(0 < field.tag < layout.TAG_COUNT for field in fields)
    constants = {name: tag for name, tag in vars(layout).items() if name.startswith("FIELD_")}
    assert constants == {f"FIELD_{field.name.upper()}": field.tag for field in layout.FIELDS}


@pytest.mark.parametrize("count", [1000, 3000])
def test_a_span_takes_at_most_48_bytes_in_a_short_recording(count):
    function = kprof.kernel(lambda: None)
    with recorded("t"):
        for _ in range(count):
            function()
    assert only_file("t").stat().st_size / count <= 48


def test_a_span_takes_at_most_48_bytes_throughout_a_long_recording():
    function = kprof.kernel(lambda: None)
    with recorded("t"):
        for count in range(1, 200_001):
            function()
            if count % 20_000 == 0:
                assert only_file("t").stat().st_size / count <= 48, count
    assert only_file("t").stat().st_size / count <= 48


def test_kinds_fields_and_categories_from_a_later_version_are_skipped():
    with recorded("t"), kprof.kernel("k", bytes=5):
        pass
    now = time.monotonic_ns()
    future_records = [
        packing.pack_texts(9, 0, 0, 0, b"a new definition", b""),
        packing.pack_slot(40, 0, 2, 77, now) + packing.pack_slot(layout.FIELD, 0, 0, 1, 1000),
        packing.pack_texts(layout.LABEL, 99, 0xFFFFF, 0, b"new category", b""),
        packing.pack_slot(layout.BEGIN, 0, 2, 0xFFFFF, now),
        packing.pack_slot(layout.FIELD, 0, 0, 200, 1),
        packing.pack_slot(layout.END, 0, 1, 0xFFFFF, now),
    ]
    publish_slots(only_file("t"), published_slots(only_file("t")) + b"".join(future_records))
    result = Result("t")
    assert (result.calls, result["complete"]) == ({"k": 1, "new category": 1}, True)
    assert (result.row("k")["bytes"], result.row("new category")["kind"]) == (5, "other")
    assert len(list(result.trace.events())) == 2


def test_a_name_past_the_limit_is_cut_between_characters():
    with recorded() as result:
        kprof.mark("求" * 20_000)
    assert list(result.trace.events()) == [ev.ProfileEvent("求" * (layout.MAX_NAME_BYTES // 3))]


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
    for unabridged in (report("--format", "json"), report("--within", "step 49")):
        assert "step 49" in unabridged and layout.OVERFLOW_NAME not in unabridged


def test_the_clock_never_runs_backwards_and_keeps_to_the_monotonic_clock():
    # Each reading lies between two of the monotonic clock, so a slow machine cannot fail this.
    previous_ns = 0
    for _ in range(100_000):
        before, now_ns, after = time.monotonic_ns(), engine.now(), time.monotonic_ns()
        assert before - 5000 <= now_ns <= after + 5000
        assert now_ns >= previous_ns
        previous_ns = now_ns
