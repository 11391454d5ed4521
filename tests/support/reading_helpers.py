"""Short ways to read a trace's events, and a snapshot of a live analysis."""

import functools
import operator
import warnings
from pathlib import Path

import attrs

import kprof


@functools.cache
def _values_getter(event_type):
    """Return a much faster `attrs.astuple` for one type of event."""
    return operator.attrgetter(*(field.name for field in attrs.fields(event_type)))


def events_and_warnings(path):
    """Return a trace's events as (type, values of all attributes), and its warnings' messages."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        events = [
            (type(event), _values_getter(type(event))(event)) for event in kprof.load(path).events()
        ]
    return events, [str(warning.message) for warning in caught]


def count_trace_files(folder):
    return len(list(Path(folder).rglob("*.kpt")))


def read_snapshot(analysis):
    """Bring a `LiveAnalysis` up to date, and return its snapshot."""
    analysis.read()
    return analysis.snapshot()


def row_of(snapshot, name):
    (row,) = [row for row in snapshot.summary["rows"] if row["name"] == name]
    return row
