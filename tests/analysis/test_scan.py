"""The analysis's C loops give the same results as their NumPy versions, on any input."""

from types import SimpleNamespace

import numpy as np
import pytest

from kprof.analysis import intervals
from kprof.analysis.aggregate import declared
from kprof.analysis.aggregate.aggregator import ByThread
from kprof.analysis.aggregate.spans import SpanAggregator
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.pairing.nested import Instants, Pairer, fastest_pairer
from kprof.analysis.sums import KeyedSums
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read import chunks, decode
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.batch import EVENT_ID, PARENT, Batch, _merge_with_numpy, merge
from support.helpers import c_engine_only

pytestmark = c_engine_only
LABELS = [Label(fmt.COMPILE if n == 3 else fmt.REGION, 0, f"name {n}", "", 0) for n in range(4)]


def head(kind, flags, label):
    return kind | flags << fmt.FLAGS_SHIFT | 1 << fmt.LENGTH_SHIFT | label << fmt.REF_SHIFT


def random_begins_and_ends(rng, count):
    """Return begins and ends in any order, so with orphans, on tracks that change threads."""
    kinds = rng.choice([fmt.BEGIN, fmt.END], count)
    flags = rng.choice([0, 0, 0, 0, 1, 2, 4, 8], count)
    context = rng.integers(1, 4, count) | rng.integers(1, 3, count) << 32
    context = context[np.arange(count) // 3]  # so that many begins are followed by their ends
    times = (rng.integers(0, 40, count) ** 3).cumsum()
    heads = head(kinds, flags, rng.integers(0, len(LABELS), count))
    return Batch(heads, times, context, {EVENT_ID: np.arange(count)})


def pairing_results(make_pairer, seed):
    """Pair random records in four batches, and return all that can be observed of the results."""
    rng, tree = np.random.default_rng(seed), CallTree()
    totals, threads = SpanAggregator(tree), ByThread(KeyedSums(), KeyedSums())
    rows = np.array([tree.row(label) for label in LABELS])
    launching_node, pairer, observed = tree.node(0, 1), make_pairer(tree), []

    def path(node):
        return (*path(tree.parent_of[node]), tree.row_of[node]) if node > 1 else ()

    file = SimpleNamespace(totals=SimpleNamespace(recent=None), history_from_ns=None)
    records = random_begins_and_ends(rng, 1500)
    for indexes in np.split(
        np.arange(len(records)), np.sort(rng.choice(1499, 3, replace=False) + 1)
    ):
        instants = Instants(rng.integers(1, 5, 20), np.sort(rng.integers(0, len(indexes) + 1, 20)))
        launching_nodes = rng.choice([0, launching_node], len(indexes))
        spans, orphans, enclosing = pairer.pair(records[indexes], rows, launching_nodes, instants)
        totals.accumulate(spans, spans.begin.flags.astype(np.int64), threads, file)
        still_open = [pairer.open.head, pairer.open.time, pairer.open.field(EVENT_ID)]
        observed += [sorted(orphans), list(map(path, enclosing)), np.array(still_open).tolist()]
    for name, sums in totals.by_node.items():
        observed.append({(name, path(node)): sums[node] for node in np.flatnonzero(sums)})
    observed.append({(path(k >> 32), k % 2**32): ns for k, ns in threads.workers.as_dict().items()})
    extremes = [totals.min_ns[:4].tolist(), totals.max_ns[:4].tolist()]
    return [*observed, *extremes, totals.histogram.as_dict(), threads.rows.as_dict()]


@pytest.mark.parametrize("aggregate", [False, True])
def test_pairing_is_the_same(aggregate):
    for seed in range(12):
        assert pairing_results(
            lambda tree: fastest_pairer(tree, aggregate), seed
        ) == pairing_results(Pairer, seed)


def test_decoding_is_the_same_whatever_is_damaged(monkeypatch):
    def decoded(slots):
        decoder = decode.Decoder(with_ids=False)
        labels = [[head(fmt.LABEL, 0, label), 0] for label in range(len(LABELS) - 1)]
        decoder.decode(np.array(labels))
        batch, valid_slots = decoder.decode(slots)
        fields = [batch.field(PARENT).clip(0), *map(batch.field, range(20))]
        columns = np.array([batch.head, batch.time, batch.context, *fields]).tolist()
        return valid_slots, columns, decoder.labels, decoder.metadata

    def record(kind):
        if kind in (fmt.LABEL, fmt.META, fmt.STACKS):  # the last label may come late, or never
            length = int(rng.integers(3))
            first = head(kind, 0, len(LABELS) - 1) + (length << fmt.LENGTH_SHIFT)
            return [[first, 7], *[[fmt.TEXT | 3 << 8, rng.integers(1 << 40)]] * length]
        tags = rng.integers(0, 20, rng.integers(3) * (kind >= fmt.BEGIN)).tolist()
        first = head(kind, 0, int(rng.integers(len(LABELS)))) + (len(tags) << fmt.LENGTH_SHIFT)
        words = [first, *(fmt.FIELD | tag << fmt.REF_SHIFT for tag in tags)]
        return [[word, rng.integers(-5, 1000)] for word in words]

    rng, undamaged = np.random.default_rng(0), 0
    usual = [fmt.BEGIN, fmt.END, fmt.CONTEXT, fmt.NEXT_ID, fmt.LABEL, fmt.META, fmt.STACKS]
    for _ in range(400):
        kinds = [*rng.choice(usual, 7).tolist(), int(rng.integers(fmt.BEGIN, 40))]
        slots = np.array([slot for kind in rng.permutation(kinds) for slot in record(int(kind))])
        slots.flat[rng.integers(slots.size)] ^= np.int64(1) << rng.integers(64)
        monkeypatch.setattr(decode, "scan", scan)
        in_c = decoded(slots)
        monkeypatch.setattr(decode, "scan", None)
        assert in_c == decoded(slots)
        undamaged += in_c[0] == len(slots)
    assert 100 < undamaged < 380


def test_merging_is_the_same_with_ties_and_empty_batches():
    def columns(batch):
        fields = {tag: column.tolist() for tag, column in batch.fields.items()}
        return np.array([batch.head, batch.time, batch.context]).tolist(), fields

    def random_batch(count):
        times = rng.integers(30) + (rng.integers(0, 3, count) ** 3).cumsum()
        head, context, field = rng.integers(1 << 62, size=(3, count))
        return Batch(head, times, context, {int(rng.integers(3)): field} if count % 2 else {})

    rng = np.random.default_rng(0)
    for _ in range(200):
        batches = [random_batch(count) for count in rng.integers(0, 12, rng.integers(2, 12))]
        assert columns(merge(batches)) == columns(_merge_with_numpy(batches))


@pytest.mark.parametrize("lengths, out_size", [((2, 1), 4), ((2, 2), 3), ((2, 2, 2), 8)])
def test_merging_refuses_columns_that_do_not_fit(lengths, out_size):
    with pytest.raises(ValueError, match="differ in length"):
        scan.merge(tuple(np.zeros(n, np.int64) for n in lengths), 2, np.zeros(out_size, np.int64))


def test_declared_sums_are_the_same_and_exact(monkeypatch):
    rng, rows = np.random.default_rng(0), np.array([2, 0, 2, 3])
    batch = random_begins_and_ends(rng, 300)
    batch.fields[fmt.FIELD_BYTES] = amounts = rng.choice([-1, 0, 5, 2**63 - 1], len(batch))
    counts = (batch.kind == fmt.BEGIN) & (amounts >= 0)
    by_row = {row: amounts[counts & (rows[batch.label] == row)].tolist() for row in (0, 2, 3)}
    for engine in (scan, None):
        monkeypatch.setattr(declared, "scan", engine)
        sums = declared.declarations(batch, fmt.FIELD_BYTES, rows, 5)
        assert list(sums) == [
            (row, len(row_amounts), sum(row_amounts)) for row, row_amounts in by_row.items()
        ]
        with pytest.raises(IndexError):
            list(declared.declarations(batch, fmt.FIELD_BYTES, rows, 3))


def test_coverage_is_the_same(monkeypatch):
    def covered(seed):
        rng, cover = np.random.default_rng(seed), intervals.Coverage(50, paused=seed % 2 == 1)
        for start in (0, 900, 1800):  # by_row starts before the last one ended
            kinds = rng.choice(np.arange(fmt.BEGIN, fmt.RESUME + 1, dtype=np.uint8), 40)
            cover.add(kinds, start + np.sort(rng.integers(0, 1000, 40)))
        return vars(cover)

    in_c = [covered(seed) for seed in range(30)]
    monkeypatch.setattr(intervals, "scan", None)
    assert in_c == [covered(seed) for seed in range(30)]


def test_the_hash_is_the_same():
    words = np.random.default_rng(0).integers(-(2**63), 2**63, 11)
    for count in range(len(words) + 1):
        assert scan.hash(words[:count], 2**64 - 3) == chunks._hash(words[:count], 2**64 - 3)
