"""The slowest calls that the timeline finds are those that the summary counts."""

import pytest

from kprof.analysis.filter.reader import make_filter
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.summary.build import summarize
from kprof.analysis.timeline.downsample import Overview
from kprof.tracefile.read.run import open_run
from support import forged
from support.helpers import MS


def key_of(item):
    return RowKey(item["name"], item["kind"], item["space"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "arguments", [(None, 0), ("a", 0), (None, 1), (None, 0, 20 * MS, 150 * MS), ("a", 1, MS)]
)
def test_every_row_and_node_has_its_slowest_call(seed, arguments):
    forged.varied("t", seed, processes=3, steps=40)
    run, narrowing = open_run("t"), make_filter(*arguments)
    summary = summarize(run, narrowing=narrowing)
    slowest = Overview(run, narrowing=narrowing).slowest_calls
    by_row = slowest.by_row()
    finished = [row for row in summary["rows"] if row["calls"] and not row["unfinished"]]
    on_host = [row for row in finished if row["device_ns"] is None]
    assert on_host
    assert [by_row[key_of(row)].duration_ns for row in on_host] == [r["max_ns"] for r in on_host]

    pending = [(node, slowest.by_node()) for node in summary["tree"]]
    while pending:
        node, parent = pending.pop()
        entry = parent.children[key_of(node)]
        if node["calls"] == 1 and not node["unfinished"]:
            assert entry.call.duration_ns == node["total_ns"]
        pending += [(child, entry) for child in node["children"]]
