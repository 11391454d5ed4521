"""Chrome's Trace Event Format, as JSON.

A span is a begin and an end, not one "complete" event: where times are equal, only the order of
begins and ends says what lies inside what.
"""

import functools
from collections.abc import Iterator

from kprof.analysis.timeline.tracks import KINDS
from kprof.common.text import short_path, visible
from kprof.report.export.bulk_encode import ALL, as_json, beside, decimals, weave
from kprof.report.export.source import BEGIN, END, MARK, Source, details_of, edges_of, title_of
from kprof.tracefile.read.batch import Column

_PHASES = {BEGIN: b'"B"', END: b'"E"', MARK: b'"i","s":"t"'}


def encode(source: Source) -> Iterator[bytes]:
    stream, described = source.stream, 0

    @functools.lru_cache(4096)
    def named(step: int, place: int) -> bytes:
        label = stream.labels[place]
        text = b',\n{"ph":%s,"name":%s' % (_PHASES[step], as_json(title_of(label)))
        if step != END:
            text += b',"cat":%s' % as_json(label.kind)
        if step != END and label.file:
            where = f"{visible(short_path(label.file))}:{label.line}"
            text += b',"args":%s' % as_json({"source": where})
        return text

    def edge(_: int, step: int, track: int, label: int) -> bytes:
        pid = source.pids[stream.tracks[track].process]
        return b'%s,"pid":%d,"tid":%d,"ts":' % (named(step, label), pid, track + 1)

    def counter(_: int, place: int) -> bytes:
        track = stream.tracks[place]
        facts = as_json(visible(track.name)), source.pids[track.process]
        return b',\n{"ph":"C","name":%s,"pid":%d,"args":{"bytes":' % facts

    yield b'{"displayTimeUnit":"ns","traceEvents":[\n' + b",\n".join(
        as_json({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        for pid, name in zip(source.pids, source.process_names, strict=True)
    )
    for piece in source:
        yield from (_describe(source, track) for track in range(described, len(stream.tracks)))
        described = len(stream.tracks)
        edges, levels = edges_of(piece, stream.start_ns), piece.levels
        times = decimals(edges.time_ns, 3)
        tails = [
            (rows, beside(times[rows], *_args(unfinished, figures), b"}"))
            for rows, unfinished, figures in details_of(edges)
        ]
        yield from weave(edge, [edges.step, edges.track, edges.label], tails)
        times = decimals((levels.time_ns - stream.start_ns).clip(0), 3)
        values = beside(decimals(levels.bytes.clip(0)), b'},"ts":', times, b"}")
        yield from weave(counter, [levels.track], [(ALL, values)])
    for index, message in enumerate(source.losses):
        event = {"ph": "i", "s": "g", "name": f"kprof: this trace is incomplete. {message}"}
        place = {"pid": source.pids[0] if source.pids else 0, "ts": source.first_ns / 1000}
        yield b",\n" * bool(index or source.pids) + as_json(event | place)
    yield b'\n],"otherData":%s}\n' % as_json({"kprof": source.facts()})


def _args(unfinished: bool, figures: dict[str, Column]) -> list[Column | bytes]:
    parts: list[Column | bytes] = [b",", b'"unfinished":true'] if unfinished else []
    for name, column in figures.items():
        parts += [b",", as_json(name) + b":", decimals(column)]
    return [b',"args":{', *parts[1:], b"}"] if parts else []


def _describe(source: Source, place: int) -> bytes:
    track = source.stream.tracks[place]
    if track.kind == "memory":
        return b""
    event = {"ph": "M", "pid": source.pids[track.process], "tid": place + 1}
    name = {"name": "thread_name", "args": {"name": visible(track.name)}}
    rank = {"name": "thread_sort_index", "args": {"sort_index": KINDS.index(track.kind)}}
    return b",\n%s,\n%s" % (as_json(event | name), as_json(event | rank))
