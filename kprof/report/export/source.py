"""What every format is written from."""

import itertools
import shlex
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kprof._version import __version__
from kprof.analysis.timeline.batches import Name, Piece, Window
from kprof.analysis.timeline.stream import SpanStream
from kprof.common.text import visible
from kprof.report.export.bulk_encode import ALL, Rows
from kprof.tracefile.header import typed
from kprof.tracefile.read.batch import Column

BEGIN, END, MARK = 0, 1, 2


class Edges(NamedTuple):
    """Begins, ends and marks, in an order in which they nest. Times count from the run's start."""

    time_ns: Column
    step: Column  # BEGIN, END or MARK
    track: Column
    label: Column
    # What is known of a span once it has ended. Other edges have 0, -1 and -1.
    unfinished: Column
    bytes: Column
    flops: Column


def edges_of(piece: Piece, start_ns: int) -> Edges:
    spans, opened, marks = piece.spans, piece.opened, piece.marks
    new = np.flatnonzero(spans.begin_order >= 0)
    order = np.concatenate([spans.end_order, spans.begin_order[new], opened.order, marks.order])
    order = order.argsort(kind="stable")
    counts = [len(spans.track), len(new) + len(opened.track), len(marks.track)]

    def of_ends(column: Column, otherwise: int) -> Column:
        if (column == otherwise).all():
            return np.full(len(order), otherwise)
        return np.append(column, np.full(sum(counts[1:]), otherwise))[order]

    times = [spans.end_ns, spans.start_ns[new], opened.time_ns, marks.time_ns]
    return Edges(
        (np.concatenate(times)[order] - start_ns).clip(0),
        np.repeat([END, BEGIN, MARK], counts)[order],
        np.concatenate([spans.track, spans.track[new], opened.track, marks.track])[order],
        np.concatenate([spans.label, spans.label[new], opened.label, marks.label])[order],
        of_ends(spans.unfinished, 0),
        of_ends(spans.bytes, -1),
        of_ends(spans.flops, -1),
    )


def details_of(edges: Edges) -> Iterator[tuple[Rows, bool, dict[str, Column]]]:
    """Yield the edges in groups: which they are, if they are unfinished, and their figures."""
    figures = {"bytes": edges.bytes, "flops": edges.flops}
    shape = edges.unfinished << 2 | (edges.bytes >= 0) << 1 | (edges.flops >= 0)
    if not shape.any():
        yield ALL, False, {}
        return
    for one in np.flatnonzero(np.bincount(shape)).tolist():
        rows = np.flatnonzero(shape == one)
        known = {name: column[rows] for name, column in figures.items() if column[rows[0]] >= 0}
        yield rows, one >= 4, known


def title_of(label: Name) -> str:
    # A compilation is named like its function, and viewers draw and colour a span by its name.
    return visible(label.name) + " (compiling)" * (label.kind == "compile")


class Source:
    """A stream of spans, and what to call its parts. All text from here has been made visible."""

    def __init__(self, stream: SpanStream, scratch: str | None = None) -> None:
        self.stream = stream
        self.scratch = scratch  # the folder for temporary files
        self.spans = 0  # so far
        self._pieces = self._counted()
        run = stream.run
        self.process_names = [self._process_name(index) for index in range(len(run.processes))]
        # Viewers take processes with one pid for one process, but hosts and exec repeat pids.
        self.pids: list[int] = []
        taken = {process.header.pid for process in run.processes}
        self.spare_pids = (pid for pid in itertools.count(1) if pid not in taken)
        seen = set()
        for pid in (process.header.pid for process in run.processes):
            is_usable = pid not in seen and 0 < pid < 1 << 31
            self.pids.append(pid if is_usable else next(self.spare_pids))
            seen.add(pid)

    def _counted(self) -> Iterator[Piece]:
        for piece in self.stream:
            self.spans += len(piece.spans.track)
            yield piece

    def __iter__(self) -> Iterator[Piece]:
        return self._pieces

    def skip_to(self, is_wanted: Callable[[Piece], bool]) -> bool:
        """Read on to the first piece that is wanted, and say whether there is one."""
        for piece in self._pieces:
            if is_wanted(piece):
                self._pieces = itertools.chain([piece], self._pieces)
                return True
        return False

    @property
    def first_ns(self) -> int:
        """When the window opens, counted from the run's start."""
        return max(self.stream.window.from_ns - self.stream.start_ns, 0)

    @property
    def command(self) -> str:
        run = self.stream.run
        commands = [launch.command for launch in run.launches]
        commands += [typed(process.header.meta, "command", list) or [] for process in run.processes]
        return visible(shlex.join(next(filter(None, commands), [])))

    @property
    def losses(self) -> list[str]:
        """Known only after the last piece."""
        return [visible(loss["message"]) for loss in self.stream.losses]

    def facts(self) -> dict[str, Any]:
        """Return what a reader of the export should know of the run. Ask after the last piece."""
        stream, processes = self.stream, self.stream.run.processes
        window = zip(stream.window, Window(), strict=True)
        from_ns, to_ns = (None if ns == no else ns - stream.start_ns for ns, no in window)
        return {
            "version": __version__,
            "command": self.command,
            "complete": not stream.losses,
            "dropped_events": sum(process.header.dropped for process in processes),
            "losses": self.losses,
            "from_ns": from_ns,
            "to_ns": to_ns,
        }

    def _process_name(self, index: int) -> str:
        processes = self.stream.run.processes
        process = processes[index]
        words = [] if process.rank is None else [f"rank {process.rank}"]
        words += ["worker"] * process.is_worker
        host = f" on {visible(process.host)}" if process.host else ""
        return f"{' '.join(words) or 'main'} (pid {process.header.pid}{host})"
