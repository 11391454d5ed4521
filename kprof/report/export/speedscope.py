"""speedscope's format: an "evented" profile for each track.

A profile's events must lie together, but a trace has its tracks mixed. So events go first to one
temporary file, as numbers, and are then read back track by track.
"""

import tempfile
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import IO

import numpy as np

from kprof._version import __version__
from kprof.analysis.timeline.batches import Name
from kprof.analysis.timeline.tracks import KINDS
from kprof.common.text import visible
from kprof.report.export.bulk_encode import ALL, as_json, beside, decimals, weave
from kprof.report.export.source import END, MARK, Source, edges_of, title_of
from kprof.tracefile.read.batch import Column

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"
_EVENT = np.dtype([("time_ns", "i8"), ("code", "i4")])  # twice the frame, and 1 more for an end
_LOT = 1 << 16  # events
_FEW = 256  # for which NumPy is the slower, as it is for each of many short tasks


class _Spill:
    """Each track's events, in stretches of one file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0
        self.stretches: dict[int, array[int]] = {}  # by track: first event, count, first event ...

    def add(self, tracks: Column, events: Column) -> None:
        self._file.write(events[tracks.argsort(kind="stable")].data)
        found, counts = np.unique(tracks, return_counts=True)
        for track, count in zip(found.tolist(), counts.tolist(), strict=True):
            self.stretches.setdefault(track, array("q")).extend((self._count, count))
            self._count += count

    def read(self, track: int) -> Iterator[Column]:
        stretches, lot = self.stretches[track], bytearray()
        for first, count in zip(stretches[::2], stretches[1::2], strict=True):
            self._file.seek(first * _EVENT.itemsize)
            lot += self._file.read(count * _EVENT.itemsize)
            if len(lot) >= _LOT * _EVENT.itemsize or first == stretches[-2]:
                yield np.frombuffer(lot, _EVENT)
                lot = bytearray()


def encode(source: Source) -> Iterator[bytes]:
    stream, unfinished = source.stream, Counter[int]()
    frames: dict[Name, int] = {}
    first_ns, last_ns = source.first_ns, source.first_ns
    with tempfile.TemporaryFile(dir=source.scratch) as file:
        spill = _Spill(file)
        for piece in source:
            edges = edges_of(piece, stream.start_ns)
            if not (kept := edges.step != MARK).any():
                continue
            labels, index = np.unique(edges.label[kept], return_inverse=True)
            found = [frames.setdefault(stream.labels[one], len(frames)) for one in labels.tolist()]
            events = np.empty(len(index), _EVENT)
            events["time_ns"] = times = edges.time_ns[kept]
            events["code"] = 2 * np.array(found)[index] + (edges.step[kept] == END)
            spill.add(edges.track[kept], events)
            first_ns, last_ns = min(first_ns, int(times.min())), max(last_ns, int(times.max()))
            unfinished.update(piece.spans.track[piece.spans.unfinished].tolist())

        # The viewer shows the file's name in its title, and a profile's above the chart.
        warning = "INCOMPLETE: " * bool(source.losses)
        name = warning + " ".join([*source.losses, source.command or "kprof"])
        facts = {"$schema": _SCHEMA, "exporter": f"kprof@{__version__}", "name": name}
        facts_and_frames = facts | {"shared": {"frames": list(map(_frame, frames))}}
        yield as_json(facts_and_frames)[:-1] + b',"profiles":['
        profile = {"type": "evented", "unit": "nanoseconds"}
        limits = {"startValue": first_ns, "endValue": last_ns}
        for number, track in enumerate(sorted(spill.stretches, key=lambda t: _rank(source, t))):
            title = {"name": warning + _profile_name(source, track, unfinished[track])}
            yield b"," * bool(number) + b"\n" + as_json(profile | title | limits)[:-1]
            lots = (lot for events in spill.read(track) for lot in _events(events))
            yield b',"events":[' + next(filter(None, lots))[1:]
            yield from lots
            yield b"]}"
        if not spill.stretches:  # the viewer opens no file without a profile
            yield as_json(profile | limits | {"name": warning + "no spans", "events": []})
        yield b"]}\n"


def _events(events: Column) -> Iterator[bytes]:
    if len(events) < _FEW:
        yield b"".join([b"%s%d}" % (_head(0, code), ns) for ns, code in events.tolist()])
    else:
        tails = beside(decimals(events["time_ns"]), b"}")
        yield from weave(_head, [events["code"].astype(np.int64)], [(ALL, tails)])


def _head(_: int, code: int) -> bytes:
    return b',\n{"type":"%c","frame":%d,"at":' % (b"OC"[code & 1], code >> 1)


def _frame(label: Name) -> dict[str, object]:
    place = {"file": visible(label.file), "line": label.line} if label.file else {}
    return {"name": title_of(label)} | place


def _rank(source: Source, place: int) -> tuple[int, ...]:
    track = source.stream.tracks[place]
    return track.process, KINDS.index(track.kind), track.number, place


def _profile_name(source: Source, place: int, unfinished: int) -> str:
    track = source.stream.tracks[place]
    process = f"{source.process_names[track.process]}: " * (len(source.process_names) > 1)
    return process + visible(track.name) + f" ({unfinished:,} unfinished)" * bool(unfinished)
