"""The public API for reading a trace: `load`, `Trace` and `Summary`."""

import copy
import numbers
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from kprof.analysis.filter.reader import make_filter
from kprof.analysis.findings import data_loss
from kprof.analysis.parallel.choose import file_reader
from kprof.analysis.schema import SummaryData
from kprof.analysis.summary.build import summarize
from kprof.analysis.summary.details import Details
from kprof.core.startup_filter import StartupFilter
from kprof.events import Event
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.read.batch import IntArray
from kprof.tracefile.read.events import EventStream
from kprof.tracefile.read.run import Run, open_run

_PathLike = str | os.PathLike[str]
# The findings about an incomplete trace that still has every event that was emitted.
_LOSES_NO_EVENT = ("killed", "still-running")


class Summary:
    """Where a run's time went. `str()` gives the text report."""

    def __init__(self, data: SummaryData, title: str | None = None) -> None:
        self._data = data
        self._title = title  # replaces the command in the report's heading

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as plain data, the same as `kprof report --format json`."""
        return dict(copy.deepcopy(self._data))

    def text(self, *, full: bool = False) -> str:
        """Return the text report: about one screen, or with `full`, every table and finding."""
        from kprof.report.canvas import Canvas
        from kprof.report.notebook_cells import with_cell_names
        from kprof.report.text.summary import SEE_MORE_IN_PYTHON, draw_report

        summary = with_cell_names(self._data)
        canvas = draw_report(
            summary, Canvas(), None, full, title=self._title, how_to_see_more=SEE_MORE_IN_PYTHON
        )
        return canvas.plain()

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<kprof.Summary of {len(self._data['rows'])} rows; print() it for the report>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.text())

    def _repr_html_(self) -> str:
        from kprof.report.html.inline import fragment
        from kprof.report.notebook_cells import with_cell_names

        return fragment(with_cell_names(self._data), title=self._title, brief=True)


class Trace:
    """A recorded run, or several that are read as one.

    Each method reads the files again, so it sees anything that was recorded since the last call.
    Only `spans` holds all of its result in memory.
    """

    def __init__(self, path: _PathLike | Iterable[_PathLike], *more: _PathLike) -> None:
        first = [path] if isinstance(path, str | bytes | os.PathLike) else path
        if not isinstance(first, Iterable):
            raise TypeError(f"expected the path of a trace, or a list of paths, not {path!r}")
        paths = [os.fsdecode(item) for item in [*first, *more]]
        if not paths:
            raise TraceError("the list of traces is empty; give at least one path")
        self._paths = [os.path.abspath(item) for item in paths]
        self.path = Path(self._paths[0])
        # If the trace is a recording's temporary folder, this keeps that recording alive.
        self._owner: object = None
        self._title: str | None = None  # for its summaries
        open_run(*paths)  # raise now if there is nothing to read

    def _open(self) -> Run:
        return open_run(str(self.path), *self._paths[1:])

    def summary(
        self,
        *,
        within: str | None = None,
        skip_first: int = 0,
        from_ns: int | None = None,
        to_ns: int | None = None,
        jobs: int | None = None,
        scheduler: object = None,
    ) -> Summary:
        """Analyse the run, or only what ran `within` the region of that name.

        `skip_first` leaves out that many of the region's first calls. Without `within`, it leaves
        out the first calls of each row.

        `from_ns` and `to_ns` choose a window, in nanoseconds from the start of the run. A span that
        crosses an edge counts as one call, with only its time inside the window.

        `jobs` is the number of processes that read the files. By default it is chosen from the size
        of the trace and the free cores. With a `scheduler` (an address, a scheduler file or a
        client), a Dask cluster reads them instead. The summary is the same in every case.
        """
        narrowing = make_filter(within, skip_first, from_ns, to_ns)
        run = self._open()
        with file_reader(jobs, scheduler) as read:
            return Summary(summarize(run, None, narrowing, read), self._title)

    def events(self) -> Iterator[Event]:
        """Yield every event in time order.

        If any were lost, or folded into totals, a RuntimeWarning follows the last.
        """
        return self._events(with_edges=False, with_startup=False)

    def _events(self, with_edges: bool, with_startup: bool = True) -> Iterator[Any]:
        run = self._open()
        _warn_of_duplicates(run)
        timeline = EventStream(run)
        timeline.with_edges = with_edges
        startups = StartupFilter()
        for entry in timeline:
            if with_startup or not startups.hides(entry.event):
                yield entry.event
        for loss in data_loss.losses(run, timeline.problems):
            if loss["code"] not in _LOSES_NO_EVENT:
                warnings.warn(loss["message"], RuntimeWarning, stacklevel=2)
        for notice in timeline.folding_notices:
            warnings.warn(notice, RuntimeWarning, stacklevel=2)

    def spans(self, *, from_ns: int | None = None, to_ns: int | None = None) -> dict[str, IntArray]:
        """Return the spans as NumPy columns, which `pandas.DataFrame` takes as they are.

        Times are nanoseconds from the start of the run. The whole result is held in memory, so for
        a long trace choose a window with `from_ns` and `to_ns`. A span that overlaps the window is
        returned whole. Events that were lost, or folded into totals, cause a RuntimeWarning.
        """
        from kprof.analysis.timeline.stream import SpanStream, window_of
        from kprof.analysis.timeline.table import read_table

        for name, value in (("from_ns", from_ns), ("to_ns", to_ns)):
            if not (value is None or isinstance(value, numbers.Real)):
                raise TypeError(f"{name} must be a number of nanoseconds, not {value!r}")
            if value is not None and not abs(value) < MAX_TIME_NS // 2:
                raise ValueError(f"{name} is out of range ({value}); None means no limit")
        if from_ns is not None and to_ns is not None and to_ns < from_ns:
            raise ValueError(f"to_ns ({to_ns}) is before from_ns ({from_ns})")
        run = self._open()
        _warn_of_duplicates(run)
        limits = (None if limit is None else int(limit) for limit in (from_ns, to_ns))
        stream = SpanStream(run, window_of(run, *limits))
        table = read_table(stream)
        for loss in stream.losses:
            if loss["code"] not in _LOSES_NO_EVENT:  # the `unfinished` column already shows this
                warnings.warn(loss["message"], RuntimeWarning, stacklevel=2)
        if stream.missing_in_window:
            warnings.warn(f"{stream.missing_in_window.message}.", RuntimeWarning, stacklevel=2)
        return table

    def write_html(self, path: str | os.PathLike[str], *, source: bool = False) -> None:
        """Write the report of `kprof report --format html`: one file that opens offline.

        It holds no source code, unless `source` is true: then it has the annotated source of the
        files that its findings, lines, rows and frames refer to.
        """
        from kprof.report.html.page import write_page

        run, details = self._open(), Details()
        with file_reader(None, None) as read:
            summary = summarize(run, read=read, details=details)
        write_page(summary, details, self._open(), os.fsdecode(path), source)

    def replay(self, listener: object, *types: type[Event]) -> None:
        """Give `listener` the events and spans that `kprof.register` would, then finalize it."""
        from kprof.core.replay import Replay

        player = Replay()
        player.add(listener, types)
        player.play(self._events(player.wants_edges))

    def __repr__(self) -> str:
        paths = [str(self.path), *self._paths[1:]]
        return f"kprof.load({', '.join(map(repr, paths))})"


def _warn_of_duplicates(run: Run) -> None:
    for item in data_loss.duplicate_files(run):
        warnings.warn(item["message"], RuntimeWarning, stacklevel=3)


def load(path: _PathLike | Iterable[_PathLike], *more: _PathLike) -> Trace:
    """Open a trace folder, or one trace file. Raises `TraceError` if it cannot be read.

    Several paths, or a list of paths, are read as one run. A process that is reached through more
    than one path counts once.
    """
    return Trace(path, *more)
