"""Counters on end records: both pairers add them up like times, and they reach the rows."""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import pytest

import kprof
from kprof.analysis import columns
from kprof.analysis.aggregate.file_pass import FilePass
from kprof.analysis.aggregate.spans import SpanAggregator
from kprof.analysis.aggregate.totals import Totals
from kprof.analysis.columns import Column, Unit
from kprof.analysis.live.follow import LiveAnalysis
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.pairing.nested import Pairer, fastest_pairer
from kprof.analysis.parallel.map_reduce import read_files
from kprof.analysis.summary.build import build_summary, summarize
from kprof.tracefile import c_header
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import open_run
from support.forged import MS, File, label
from support.helpers import c_engine_only

TICKS, MISSES = 254, 255
COUNTERS = (fmt.Field(TICKS, "ticks"), fmt.Field(MISSES, "misses"))
KEYS = ("ticks", "self_ticks", "misses", "self_misses")
LABELS = [label("a"), label("b"), label("c"), label("f", fmt.COMPILE), label("g", fmt.COMPILE)]


def add_counters(monkeypatch):
    """Add two counters, and a column for each of their sums, as a contributor would."""
    monkeypatch.setattr(fmt, "COUNTERS", (*fmt.COUNTERS, *COUNTERS))
    new_columns = [Column(key, key, Unit.COUNT, source=key) for key in KEYS]
    monkeypatch.setattr(columns, "COLUMNS", [*columns.COLUMNS, *new_columns])


@pytest.fixture
def counters(monkeypatch):
    add_counters(monkeypatch)


def write_call(file, name, ticks, *children):
    """Write a span that counted `ticks`, or that lacks the counter if that is None."""
    span_label = label(name, fmt.COMPILE if name == "jit" else fmt.REGION)
    file.put(fmt.BEGIN, span_label)
    for child in children:
        write_call(file, *child)
    file.ns += MS
    file.put(fmt.END, span_label, fields={} if ticks is None else {TICKS: ticks})


def write_trace(*calls, pid=1):
    file = File("t", pid)
    for call in calls:
        write_call(file, *call)
    file.end()


def ticks_by_row(summary):
    return {row["name"]: (row["ticks"], row["self_ticks"]) for row in summary["rows"]}


@pytest.mark.parametrize(
    "call, expected",
    [
        pytest.param(("a", 10, ("b", 3), ("b", 4)), {"a": (10, 3), "b": (7, 7)}, id="nested"),
        pytest.param(("a", 10, ("a", 6, ("a", 1))), {"a": (10, 10)}, id="recursive"),
        pytest.param(
            ("a", 10, ("b", 6, ("a", 1))), {"a": (10, 5), "b": (6, 5)}, id="mutually recursive"
        ),
        pytest.param(
            ("a", 100, ("b", 95, ("jit", 90))),
            {"a": (10, 5), "b": (5, 5), "jit": (90, 90)},
            id="compilation is left out",
        ),
        pytest.param(
            ("a", 10, ("b", None, ("c", 4))),
            {"a": (10, 6), "b": (None, None), "c": (4, 4)},
            id="a span without the counter passes on its children's",
        ),
        pytest.param(("a", 0), {"a": (0, 0)}, id="zero is not unknown"),
        pytest.param(("a", 1, ("b", 5)), {"a": (1, 0), "b": (5, 5)}, id="never negative"),
    ],
)
def test_a_row_has_the_total_and_the_self_amount(counters, call, expected):
    write_trace(call)
    summary = summarize(open_run("t"))
    assert ticks_by_row(summary) == expected
    assert {(row["misses"], row["self_misses"]) for row in summary["rows"]} == {(None, None)}
    assert tuple(summary["rows"][0])[-len(KEYS) :] == KEYS


def test_counters_are_merged_filtered_and_copied_like_times(counters):
    write_trace(("setup", 1000), ("step", 10, ("k", 4)), ("step", 20, ("k", 5)), pid=1)
    write_trace(("k", None), ("step", 300, ("k", 100)), pid=2)
    expected = {"setup": (1000, 1000), "step": (330, 221), "k": (109, 109)}

    def read_separately(tasks, _):
        merged = read_files(tasks[1:])
        merged.merge(read_files(tasks[:1]))
        return merged

    assert ticks_by_row(summarize(open_run("t"))) == expected
    assert ticks_by_row(summarize(open_run("t"), read=read_separately)) == expected
    live = LiveAnalysis("t")
    live.read()
    assert [ticks_by_row(live.snapshot().summary) for _ in range(2)] == [expected] * 2
    filtered = kprof.load("t").summary(within="step", skip_first=1).to_dict()
    assert ticks_by_row(filtered) == {"step": (20, 15), "k": (5, 5)}


def test_a_snapshot_inside_a_span_leaves_its_counts_unchanged(counters):
    write_trace(("a", 10, ("b", 3), ("b", 4)))
    run, totals = open_run("t"), Totals()
    file_pass = FilePass(Reader(run.processes[0]), totals, 0)
    (batch,) = file_pass.reader.batches()
    file_pass.add(batch[:3])  # up to the end of the first "b"
    for _ in range(2):
        copy = totals.copy()
        snapshot = build_summary(run, copy, [file_pass.result_so_far(copy, None)])
        assert ticks_by_row(snapshot) == {"a": (None, None), "b": (3, 3)}
    file_pass.add(batch[3:])
    summary = build_summary(run, totals, [file_pass.finish(None)])
    assert ticks_by_row(summary) == {"a": (10, 3), "b": (7, 7)}


def test_a_reader_that_does_not_know_a_counter_ignores_it(monkeypatch):
    write_trace(("a", 10, ("b", 3)))
    without = summarize(open_run("t"))
    add_counters(monkeypatch)
    known = summarize(open_run("t"))
    for row in known["rows"]:
        for key in KEYS:
            del row[key]
    assert without == known
    assert without["complete"]


def test_a_counter_has_a_tag_in_python_and_in_c(counters):
    assert fmt.counter_tag("ticks") == TICKS
    assert f"KP_COUNTER_TICKS = {TICKS}," in c_header.generate()
    with pytest.raises(KeyError, match="add it to COUNTERS"):
        fmt.counter_tag("tocks")


def test_a_column_with_an_unknown_source_is_an_error_that_lists_the_sums(monkeypatch):
    misspelt = Column("x", "X", Unit.COUNT, source="tocks")
    monkeypatch.setattr(columns, "COLUMNS", [*columns.COLUMNS, misspelt])
    write_trace(("a", None))
    with pytest.raises(KeyError, match=r"'tocks'.* self_ns"):
        summarize(open_run("t"))


def random_records(pick):
    """Return records as (kind, flags, label, track, {tag: amount}). Some ends have no begin.

    Each counter is absent from a range of the records, so that some batches lack it altogether.
    """
    records = []
    for index in range(400):
        kind = pick.choice([fmt.BEGIN, fmt.END])
        flags = pick.choice([0, 0, 0, fmt.END_FORCED, fmt.END_CONTINUED]) if kind == fmt.END else 0
        tags = [(), (TICKS,), (TICKS, MISSES), (MISSES,), ()][index // 80]
        amounts = {tag: pick.randrange(1000) for tag in tags if pick.random() < 0.8}
        records.append((kind, flags, pick.randrange(len(LABELS)), pick.choice([1, 1, 2]), amounts))
    return records


@dataclass
class OpenSpan:
    row: int
    in_children: Counter = field(default_factory=Counter)  # by tag
    in_compilations: Counter = field(default_factory=Counter)


def sums_by_model(records):
    """Return the counters' sums for each row, computed with a plain stack for each track."""
    stacks, sums, carried = defaultdict(list), defaultdict(Counter), set()

    def end_span(stack, amounts):
        span = stack.pop()
        is_compile = LABELS[span.row].category == fmt.COMPILE
        for tag, name, _ in COUNTERS:
            if tag in amounts:
                carried.add((name, span.row))
            inclusive = amounts.get(tag, span.in_children[tag])
            self_amount = inclusive - span.in_children[tag]
            sums[f"self_{name}"][span.row] += self_amount
            if all(outer.row != span.row for outer in stack):
                sums[name][span.row] += inclusive - (0 if is_compile else span.in_compilations[tag])
            if stack:
                stack[-1].in_children[tag] += inclusive
            if is_compile:
                for outer in stack:
                    outer.in_compilations[tag] += self_amount

    for kind, _, row, track, amounts in records:
        if kind == fmt.BEGIN:
            stacks[track].append(OpenSpan(row))
        elif stacks[track]:
            end_span(stacks[track], amounts)
    for stack in stacks.values():
        while stack:
            end_span(stack, {})
    return {
        key: [
            max(sums[key][row], 0) if (key.removeprefix("self_"), row) in carried else None
            for row in range(len(LABELS))
        ]
        for key in KEYS
    }


def sums_by_pairer(make_pairer, records, pick):
    """Return the same sums from a pairer, which gets the records in batches of random sizes."""
    tree = CallTree()
    rows = np.array([tree.row(span_label) for span_label in LABELS])
    pairer, aggregator = make_pairer(tree), SpanAggregator(tree)

    def add(batch):
        spans = pairer.pair(batch, rows).spans
        aggregator._add_sums(spans, np.zeros_like(spans.row), None)

    edges = [0, *sorted(pick.sample(range(1, len(records)), 8)), len(records)]
    for start, end in itertools.pairwise(edges):
        kinds, flags, labels, tracks, amounts = zip(*records[start:end], strict=True)
        heads = np.array(kinds) | np.array(flags) << fmt.FLAGS_SHIFT
        heads |= np.array(labels) << fmt.REF_SHIFT
        fields = {
            tag: np.array([record.get(tag, -1) for record in amounts])
            for tag in set().union(*amounts)
        }
        add(Batch(heads, np.arange(start, end), np.array(tracks), fields))
    add(pairer.ends_at(len(records)))
    return {key: aggregator.row_sums()[key] for key in KEYS}


@pytest.mark.parametrize(
    "make_pairer",
    [
        pytest.param(lambda tree: Pairer(tree, counters=(TICKS, MISSES)), id="numpy"),
        pytest.param(lambda tree: fastest_pairer(tree, False), id="c", marks=c_engine_only),
        pytest.param(lambda tree: fastest_pairer(tree, True), id="aggregated", marks=c_engine_only),
    ],
)
def test_each_pairer_agrees_with_a_plain_model(counters, make_pairer):
    for seed in range(15):
        pick = random.Random(seed)
        records = random_records(pick)
        assert sums_by_pairer(make_pairer, records, pick) == sums_by_model(records), seed
