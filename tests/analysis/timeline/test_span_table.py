"""`trace.spans()`, and the same table as Parquet."""

import os
import re

import numpy as np
import pytest

import kprof
from kprof.core.backend import engine
from kprof.report.export import parquet
from kprof.tracefile import layout
from kprof.tracefile.read import reader
from support.awkward import FOR_EXPORTS
from support.export_helpers import exported, launch
from support.helpers import MS, REPOSITORY, next_line, only_file, recorded


@pytest.fixture
def solver(clock):
    """Record the trace "t": a region that holds a compilation and then a kernel."""
    with recorded("t") as result:
        clock.advance(1)
        result.line = next_line()
        with kprof.region("solve"):
            with engine.Span(layout.COMPILE, "dot", 0, "", 0):
                clock.advance(20)
            with kprof.kernel("dot", "reduce", bytes=4000, flops=0):
                clock.advance(10)
            clock.advance(5)
    return result


def test_each_column_has_the_right_value(solver):
    table = solver.trace.spans()
    (process,) = solver["meta"]["processes"]
    thread = int(table["thread"][0])
    expected = {
        "name": ["solve", "dot", "dot"],
        "kind": ["region", "compile", "reduce"],
        "space": ["", "", "Serial"],
        "start_ns": [MS, MS, 21 * MS],
        "end_ns": [36 * MS, 21 * MS, 31 * MS],
        "duration_ns": [35 * MS, 20 * MS, 10 * MS],
        "self_ns": [5 * MS, 20 * MS, 10 * MS],
        "compile_ns": [20 * MS, 0, 0],
        "depth": [0, 1, 1],
        "unfinished": [False] * 3,
        "continued": [False] * 3,
        "track": [f"thread {next(solver.trace.events()).track_id}"] * 3,
        "track_kind": ["thread"] * 3,
        "thread": [thread] * 3,
        "process": [0] * 3,
        "pid": [os.getpid()] * 3,
        "host": [process["host"]] * 3,
        "rank": [np.nan] * 3,
        "file": [__file__, None, __file__],
        "line": [solver.line, np.nan, solver.line + 3],
        "bytes": [np.nan, np.nan, 4000],
        "flops": [np.nan, np.nan, 0],
    }
    np.testing.assert_equal({name: column.tolist() for name, column in table.items()}, expected)
    assert table["track"][0] == f"thread {thread}"
    rows = (
        line for line in (REPOSITORY / "docs/guides/export.md").open() if line.startswith("| `")
    )
    documented = {name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert documented >= set(table)


@pytest.mark.parametrize("format_name", ["perfetto", "chrome", "speedscope"])
def test_a_timeline_tells_a_compilation_from_its_function(format_name, solver):
    assert [span.name for span in exported(format_name).slices] == [
        "dot",
        "dot (compiling)",
        "solve",
    ]


def test_the_table_adds_up_to_the_summary(clock):
    @kprof.region("steps")
    def steps():
        for _ in range(3):
            clock.advance(1)
            yield

    with recorded("t") as result:
        with kprof.region("outer"), kprof.Section("section"):
            for _ in steps():
                with kprof.kernel("k"):
                    clock.advance(2)
        kprof.push_region("open")
        clock.advance(1)
    table = result.trace.spans()
    for row in result["rows"]:
        spans = {name: column[table["name"] == row["name"]] for name, column in table.items()}
        calls, total_ns = ~spans["unfinished"] & ~spans["continued"], spans["duration_ns"]
        sums = [column.sum() for column in (calls, spans["unfinished"], total_ns, spans["self_ns"])]
        assert sums == [row[key] for key in ("calls", "unfinished", "total_ns", "self_ns")]


def test_pandas_and_duckdb_read_from_parquet_what_spans_gives(clock, monkeypatch):
    import duckdb
    import pandas as pd
    import pyarrow.parquet as pq

    monkeypatch.setattr(reader, "BATCH_SIZE", 1)
    monkeypatch.setattr(parquet, "_MIN_ROWS_PER_GROUP", 10)
    with recorded("t") as result:
        for name in [*FOR_EXPORTS] * 20:
            with kprof.kernel(name, bytes=len(name)):
                clock.advance(1)
        launch("no file")
    exported("parquet")
    assert pq.ParquetFile("out").num_row_groups > 1
    from_spans, from_parquet = pd.DataFrame(result.trace.spans()), pd.read_parquet("out")
    pd.testing.assert_frame_equal(from_parquet, from_spans)
    assert from_parquet.attrs["kprof"]["complete"] is True
    query = "SELECT name, sum(duration_ns), count(bytes), count(file) FROM read_parquet('out')"
    rows = {(name, 20 * MS, 20, 20) for name in FOR_EXPORTS.values()} | {("no file", 0, 0, 0)}
    assert set(duckdb.sql(f"{query} GROUP BY name").fetchall()) == rows


def test_an_empty_table_has_the_same_columns_and_types(solver):
    whole, empty = solver.trace.spans(), solver.trace.spans(from_ns=1e9)
    assert {name: (0, column.dtype) for name, column in whole.items()} == {
        name: (len(column), column.dtype) for name, column in empty.items()
    }


@pytest.mark.parametrize(
    ("window", "error", "words"),
    [
        ({"from_ns": 2, "to_ns": 1}, ValueError, "before from_ns"),
        ({"to_ns": "1s"}, TypeError, "nanoseconds"),
        ({"to_ns": float("nan")}, ValueError, "None means no limit"),
    ],
)
def test_a_bad_window_is_a_clear_error(window, error, words, solver):
    with pytest.raises(error, match=words):
        solver.trace.spans(**window)


def test_a_damaged_trace_warns(solver):
    os.truncate(only_file("t"), layout.BLOCK + 400)
    with pytest.warns(RuntimeWarning, match="is cut"):
        solver.trace.spans()


def test_many_sections_of_one_name_need_only_as_many_tracks_as_overlap(clock):
    with recorded("t") as result:
        running = []
        for _ in range(100):
            running.append(kprof.Section("request"))
            running[-1].start()
            clock.advance(1)
            if len(running) == 4:
                running.pop(0).stop()
    assert len(set(result.trace.spans()["track"])) == 4
