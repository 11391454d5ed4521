"""Reading a trace from Python."""

import copy
import numbers
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kprof.analysis import findings
from kprof.analysis.narrowing import narrowing_of
from kprof.analysis.schema import SummaryData
from kprof.analysis.summary import summarize
from kprof.events import Event
from kprof.tracefile.batch import Column
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.run import open_run
from kprof.tracefile.timeline import Timeline


class Summary:
    """Where a run's time went. `str()` gives the text report."""

    def __init__(self, data: SummaryData) -> None:
        self._data = data

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as plain data, the same as `kprof report --format json`."""
        return dict(copy.deepcopy(self._data))

    def __str__(self) -> str:
        from kprof.report.canvas import Canvas
        from kprof.report.text import draw_report

        return draw_report(self._data, Canvas()).plain()

    def __repr__(self) -> str:
        return f"<kprof.Summary of {len(self._data['rows'])} rows; print() it for the report>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        from kprof.report.cells import with_cell_names

        printer.text(str(Summary(with_cell_names(self._data))))

    def _repr_html_(self) -> str:
        from kprof.report.cells import with_cell_names
        from kprof.report.html.inline import fragment

        return fragment(with_cell_names(self._data))


class Trace:
    """A recorded run. Each method reads the files afresh, in bounded memory."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.fsdecode(path)))
        self._owner: object = None  # a recording whose temporary folder this is
        open_run(os.fsdecode(path))

    def summary(self, *, within: str | None = None, skip_first: int = 0) -> Summary:
        """Analyse the run, or only what ran `within` the region of that name.

        `skip_first` leaves out the first calls of that region, or without one, of each row.
        """
        narrowing = narrowing_of(within, skip_first)
        return Summary(summarize(open_run(str(self.path)), narrowing=narrowing))

    def events(self) -> Iterator[Event]:
        """Yield every event in time order. If any were lost, a RuntimeWarning follows the last."""
        run = open_run(str(self.path))
        timeline = Timeline(run)
        for entry in timeline:
            yield entry.event
        for loss in findings.losses(run, timeline.problems):
            if loss["code"] != "killed":  # that loses nothing that was emitted
                warnings.warn(loss["message"], RuntimeWarning, stacklevel=2)

    def spans(self, *, from_ns: int | None = None, to_ns: int | None = None) -> dict[str, Column]:
        """Return the spans as NumPy columns, which `pandas.DataFrame` takes as they are.

        Times count from the run's start. The result is all in memory, so for a long trace give a
        window: it keeps whole each span that touches it. Lost events cause a RuntimeWarning.
        """
        from kprof.analysis.span_table import read_table
        from kprof.analysis.spans import SpanStream, window_of

        for name, value in (("from_ns", from_ns), ("to_ns", to_ns)):
            if not (value is None or isinstance(value, numbers.Real)):
                raise TypeError(f"{name} must be a number of nanoseconds, not {value!r}")
            if value is not None and not abs(value) < MAX_TIME_NS // 2:
                raise ValueError(f"{name} is {value}, which no run reaches; None means no limit")
        if from_ns is not None and to_ns is not None and to_ns < from_ns:
            raise ValueError(f"to_ns ({to_ns}) is before from_ns ({from_ns})")
        run = open_run(str(self.path))
        stream = SpanStream(run, window_of(run, from_ns and int(from_ns), to_ns and int(to_ns)))
        table = read_table(stream)
        for loss in stream.losses:
            if loss["code"] != "killed":  # the `unfinished` column shows that
                warnings.warn(loss["message"], RuntimeWarning, stacklevel=2)
        return table

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report of `kprof report --format html`: one file, with a timeline."""
        from kprof.report.html.page import write_page

        write_page(self.summary()._data, open_run(str(self.path)), os.fsdecode(path))

    def replay(self, listener: object, *types: type[Event]) -> None:
        """Give the events to a listener, as `kprof.register` would have, then finalize it."""
        from kprof.core.replay import Replay

        player = Replay()
        player.add(listener, types)
        player.play(self.events())

    def __repr__(self) -> str:
        return f"kprof.load({str(self.path)!r})"


def load(path: str | os.PathLike[str]) -> Trace:
    """Open a trace folder, or one process's file in it. Raises `TraceError` if it cannot."""
    return Trace(path)
