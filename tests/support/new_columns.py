"""Temporarily adding columns to the table of columns, as a new per-row metric would."""

import contextlib
from unittest import mock

import kprof
from kprof.analysis.columns import COLUMNS, Column, ShownIn, Unit
from kprof.analysis.summary import ranks
from support.helpers import MS

NEW_COLUMNS = [
    Column("new_cpu_ns", "CPU", Unit.TIME, metric="new_cpu", phrase="CPU time"),
    Column("new_cycles", "Cycles", Unit.COUNT, metric="new_cycles"),
    Column("new_read_bytes", "Disk reads", Unit.BYTES, metric="new_reads", exact=True),
    Column("new_unused", "Never recorded", Unit.COUNT, metric="new_unused", hint="use --unused"),
]
#: The values of those columns, by the name of a row. All others are None.
VALUES = {
    "solve": {"new_cpu_ns": 9 * MS, "new_read_bytes": 5_000_000},
    "slow": {"new_cpu_ns": 1 * MS, "new_cycles": 3000},
    "quick": {"new_cpu_ns": 2 * MS, "new_cycles": 45_000_000},
}


def record_for_new_columns(path, clock):
    """Record the region "solve" around the kernels "slow", "quick" and "plain"."""
    with kprof.record(path, auto=False), kprof.region("solve"):
        for name, ms in (("slow", 30), ("quick", 20), ("plain", 10)):
            with kprof.kernel(name):
                clock.advance(ms)


@contextlib.contextmanager
def new_columns():
    """Add `NEW_COLUMNS` to the table, and `VALUES` to the rows of every summary that is built."""
    add_rank_columns = ranks.add_rank_statistics

    def add_values(summary, run):
        add_rank_columns(summary, run)
        for row in summary["rows"]:
            values = VALUES.get(row["name"], {})
            row.update({column.key: values.get(column.key) for column in NEW_COLUMNS})

    real_columns = COLUMNS.copy()
    # The tests expect theirs to be the only extra columns, whatever real ones have been added.
    COLUMNS[:] = [each._replace(views=each.views & ~ShownIn.EXTRA) for each in COLUMNS]
    COLUMNS.extend(NEW_COLUMNS)
    try:
        with mock.patch.object(ranks, "add_rank_statistics", add_values):
            yield
    finally:
        COLUMNS[:] = real_columns
