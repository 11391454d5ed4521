"""A run's spans as NumPy columns, a piece at a time, in bounded memory.

    stream = SpanStream(open_run(path))
    for piece in stream:  # pieces.py describes every column
        spans = piece.spans
        spans.start_ns - stream.start_ns, spans.end_ns - spans.start_ns, spans.depth
        stream.tracks[spans.track[0]]  # Track(process=0, kind="thread", name="thread 1", number=1)
        stream.labels[spans.label[0]]  # Name(name, kind, space, file, line)
        piece.marks, piece.levels      # marks, and the bytes alive in each memory space
    stream.end_ns, stream.losses       # known once the pass is over

Processes come one after another. A span comes once, in the piece in which it ends, so on one
track and at one depth a later piece's spans follow an earlier one's. Sections, parallel loops and
work on a device lie at depth 0 on tracks of their own, with a further track wherever they overlap.
A GPU kernel is thus two spans with one label: its launch on a thread, and its run on a stream.
"""

from collections.abc import Iterator

from kprof.analysis.findings import data_loss
from kprof.analysis.parallel.map_reduce import exit_times, keep_freed_memory
from kprof.analysis.schema import Finding
from kprof.analysis.timeline.batches import Name, Piece, Window
from kprof.analysis.timeline.builder import TimelineBuilder
from kprof.analysis.timeline.tracks import Track, Tracks
from kprof.tracefile.read.reader import Advance, Reader
from kprof.tracefile.read.run import Run


def window_of(run: Run, from_ns: int | None, to_ns: int | None) -> Window:
    """Return the window between two times that count from the run's start."""
    limits = {"from_ns": from_ns, "to_ns": to_ns}
    return Window(**{key: run.start_ns + ns for key, ns in limits.items() if ns is not None})


class SpanStream:
    """One pass over a run. With a window, it gives whole each span that touches the window."""

    def __init__(
        self, run: Run, window: Window | None = None, advance: Advance | None = None
    ) -> None:
        self.run, self.window, self._advance = run, window or Window(), advance
        #: These grow, and are complete for the pieces so far.
        self.tracks: list[Track] = []
        self.labels: list[Name] = []
        #: When the first process began, which is 0 in `kprof events`; and when the last ended.
        self.start_ns = self.end_ns = run.start_ns
        self.losses: list[Finding] = []

    def __iter__(self) -> Iterator[Piece]:
        keep_freed_memory()
        run, exits = self.run, exit_times(self.run)
        damage, interrupted = [], []
        places: dict[Name, int] = {}

        def place_of(name: Name) -> int:
            if places.setdefault(name, len(places)) == len(self.labels):
                self.labels.append(name)
            return places[name]

        for index, process in enumerate(run.processes):
            reader = Reader(process)
            slicer = TimelineBuilder(
                index, reader, Tracks(self.tracks, index), place_of, self.window
            )
            for batch in reader.batches(advance=self._advance):
                yield slicer.add(batch)
            piece, ending = slicer.finish(exits.get(process.path))
            self.end_ns = max(self.end_ns, ending.end_ns + process.shift_ns)
            yield piece
            if reader.damage:
                damage.append(f"{process.path} {reader.damage}")
            elif ending.interrupted:
                interrupted.append(process)
        self.losses = data_loss.losses(run, run.problems + damage, interrupted)
