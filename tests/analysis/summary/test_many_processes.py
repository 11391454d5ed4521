"""With a name for each process, a summary does not grow with the square of their number."""

import io
import json
import pickle
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof
from kprof.analysis.sparse import SparseList, nonzero
from kprof.analysis.summary.build import summarize
from kprof.report.json_csv import write_json
from kprof.tracefile.read.run import open_run
from support.forged import MS, File, label

COUNT = 40
LISTS = ("per_process_ns", "per_rank_ns")


@pytest.fixture
def named_ranks():
    for rank in range(COUNT):
        file = File("t", 100 + rank, rank, rank=rank)
        file.span(label(f"job {rank}"), (COUNT - rank) * 20 * MS)
        file.end()


@given(st.lists(st.sampled_from([0, 0, 0, 1, 7])))
def test_a_sparse_list_reads_like_the_list(values):
    sparse = SparseList(len(values), dict(enumerate(values)))
    assert (
        sparse == values == list(sparse) == sparse.to_list() == pickle.loads(pickle.dumps(sparse))
    )
    assert [sparse[index] for index in range(-len(values), len(values))] == values * 2
    assert (sparse[1:], nonzero(sparse)) == (values[1:], nonzero(values))
    assert sparse != [*values, 0]
    with pytest.raises(IndexError):
        sparse[len(values)]


@pytest.mark.parametrize(
    "command",
    ["report t", "report t -o r.csv", "report t -o r.html", "diff t t", "view --plain t"],
)
def test_only_json_visits_the_zeros(command, named_ranks, run_main, monkeypatch):
    monkeypatch.setattr("os.nice", lambda _: 0)
    expanded = []
    to_list = SparseList.to_list
    monkeypatch.setattr(SparseList, "to_list", lambda self: expanded.append(self) or to_list(self))
    monkeypatch.setattr(SparseList, "__iter__", lambda self: iter(self.to_list()))
    assert run_main(*command.split()).returncode == 0
    assert len(expanded) < COUNT / 2  # a few findings look at one row each


def test_rows_store_no_zeros_but_json_and_to_dict_have_them(named_ranks, run_main):
    rows = summarize(open_run("t"))["rows"]
    assert all(type(row[key]) is SparseList for row in rows for key in LISTS)
    data = kprof.load("t").summary().to_dict()
    assert json.loads(run_main("report", "t", "--format", "json").stdout) == data
    for key in LISTS:
        times = data["rows"][1][key]
        assert type(times) is list and times == [0, (COUNT - 1) * 20 * MS] + [0] * (COUNT - 2)


def test_json_is_written_a_row_at_a_time():
    class Counter(io.TextIOBase):
        length = 0

        def write(self, text):
            self.length += len(text)

    rows = [{"per_process_ns": SparseList(200, {index: 1})} for index in range(200)]
    output = Counter()
    tracemalloc.start()
    write_json({"rows": rows}, output)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < output.length / 4
