"""Reading a trace from Python."""

import copy
import numbers
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from kprof.analysis.filter.reader import narrowing_of
from kprof.analysis.findings import data_loss
from kprof.analysis.parallel.choose import readers
from kprof.analysis.schema import SummaryData
from kprof.analysis.summary.build import summarize
from kprof.events import Event
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.read.batch import Column
from kprof.tracefile.read.events import Timeline
from kprof.tracefile.read.run import Run, open_run

_Path = str | os.PathLike[str]


class Summary:
    """Where a run's time went. `str()` gives the text report."""

    def __init__(self, data: SummaryData) -> None:
        self._data = data

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as plain data, the same as `kprof report --format json`."""
        return dict(copy.deepcopy(self._data))

    def __str__(self) -> str:
        from kprof.report.canvas import Canvas
        from kprof.report.text.summary import draw_report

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
    """A recorded run, or several as one. Each method reads the files afresh, in bounded memory."""

    def __init__(self, path: _Path | Iterable[_Path], *more: _Path) -> None:
        first = [path] if isinstance(path, str | bytes | os.PathLike) else path
        if not isinstance(first, Iterable):
            raise TypeError(f"a trace is given by its path, not by {path!r}")
        given = [os.fsdecode(one) for one in [*first, *more]]
        if not given:
            raise TraceError("the list of traces is empty; give at least one path")
        self._paths = [os.path.abspath(one) for one in given]
        self.path = Path(self._paths[0])
        self._owner: object = None  # a recording whose temporary folder this is
        open_run(*given)

    def _open(self) -> Run:
        return open_run(str(self.path), *self._paths[1:])

    def summary(
        self,
        *,
        within: str | None = None,
        skip_first: int = 0,
        jobs: int | None = None,
        scheduler: object = None,
    ) -> Summary:
        """Analyse the run, or only what ran `within` the region of that name.

        `skip_first` leaves out the first calls of that region, or without one, of each row.
        `jobs` processes read the files; by default, as many as pay. With a `scheduler` (an address,
        a scheduler file or a client), a Dask cluster does. The summary is the same in every case.
        """
        narrowing, run = narrowing_of(within, skip_first), self._open()
        with readers(jobs, scheduler) as read:
            return Summary(summarize(run, None, narrowing, read))

    def events(self) -> Iterator[Event]:
        """Yield every event in time order. If any were lost, a RuntimeWarning follows the last."""
        run = self._open()
        timeline = Timeline(run)
        for entry in timeline:
            yield entry.event
        for loss in data_loss.losses(run, timeline.problems):
            if loss["code"] != "killed":  # that loses nothing that was emitted
                warnings.warn(loss["message"], RuntimeWarning, stacklevel=2)

    def spans(self, *, from_ns: int | None = None, to_ns: int | None = None) -> dict[str, Column]:
        """Return the spans as NumPy columns, which `pandas.DataFrame` takes as they are.

        Times count from the run's start. The result is all in memory, so for a long trace give a
        window: it keeps whole each span that touches it. Lost events cause a RuntimeWarning.
        """
        from kprof.analysis.timeline.stream import SpanStream, window_of
        from kprof.analysis.timeline.table import read_table

        for name, value in (("from_ns", from_ns), ("to_ns", to_ns)):
            if not (value is None or isinstance(value, numbers.Real)):
                raise TypeError(f"{name} must be a number of nanoseconds, not {value!r}")
            if value is not None and not abs(value) < MAX_TIME_NS // 2:
                raise ValueError(f"{name} is {value}, which no run reaches; None means no limit")
        if from_ns is not None and to_ns is not None and to_ns < from_ns:
            raise ValueError(f"to_ns ({to_ns}) is before from_ns ({from_ns})")
        run = self._open()
        stream = SpanStream(run, window_of(run, from_ns and int(from_ns), to_ns and int(to_ns)))
        table = read_table(stream)
        for loss in stream.losses:
            if loss["code"] != "killed":  # the `unfinished` column shows that
                warnings.warn(loss["message"], RuntimeWarning, stacklevel=2)
        return table

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report of `kprof report --format html`: one file, with a timeline."""
        from kprof.report.html.page import write_page

        write_page(self.summary()._data, self._open(), os.fsdecode(path))

    def replay(self, listener: object, *types: type[Event]) -> None:
        """Give the events to a listener, as `kprof.register` would have, then finalize it."""
        from kprof.core.replay import Replay

        player = Replay()
        player.add(listener, types)
        player.play(self.events())

    def __repr__(self) -> str:
        paths = [str(self.path), *self._paths[1:]]
        return f"kprof.load({', '.join(map(repr, paths))})"


def load(path: _Path | Iterable[_Path], *more: _Path) -> Trace:
    """Open a trace folder, or one process's file in it. Raises `TraceError` if it cannot.

    Several paths, or a list of them, are read as one run, in which each process counts once.
    """
    return Trace(path, *more)
