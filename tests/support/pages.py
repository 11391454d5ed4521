"""Traces for the tests of the HTML report, and functions that decode a report's data."""

import asyncio
import base64
import json
import re
import threading
import zlib
from pathlib import Path

import numpy as np

import kprof
from kprof import events as ev
from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.tracefile import layout
from support.awkward import FOR_PAGES

MIB = 1 << 20


def record_awkward_names(path, clock):
    """Record names that need escaping. The caller must pop the region that is left open."""
    with kprof.record(path, auto=False):
        for name in FOR_PAGES:
            with kprof.region(name), kprof.Section(name):
                kprof.mark(name)
                detailed_events.emit_allocation(ev.AllocDescriptor("Host", name, clock.ns, MIB))
                clock.advance(1)
        kprof.push_region("<b>never popped</b>\x1b")


def record_every_kind_of_track(path, clock):
    """Record 100 ms with threads, a task, a device, sections, a mark and an allocation."""

    def spend(name, ms, annotate=kprof.region):
        with annotate(name):
            clock.advance(ms)

    async def fetch():
        spend("fetch", 4)

    with kprof.record(path, auto=False):
        a, b = kprof.Section("A"), kprof.Section("B")
        for step, ms in ((a.start, 3), (b.start, 2), (a.stop, 2), (b.stop, 3)):
            step()
            clock.advance(ms)
        with kprof.region("solve"):  # from 10 to 70 ms
            block = ev.AllocDescriptor("Host", "grid", 4096, 8 * MIB)
            token = detailed_events.emit_allocation(block)
            for ms in (5, 10, 15):
                spend("axpy", ms, lambda name: kprof.kernel(name, bytes=10**7))
            detailed_events.emit_deallocation(block, token)
            spend("dot", 20, kprof.kernel)
            clock.advance(10)
        kprof.mark("converged")
        thread = threading.Thread(target=spend, args=("write", 6))
        thread.start()
        thread.join()
        asyncio.run(fetch())
        span = engine.Span(layout.FOR, "on the device", 2 << 24, "a.py", 1)
        with detailed_events.launching(span) as launch:
            clock.advance(1)
        clock.advance(19)
        launch.device_time(clock.ns - 15 * 10**6, 12 * 10**6)


def page_data(trace="t"):
    """Write a trace's report to r.html, and return the data in it."""
    kprof.load(trace).write_html("r.html")
    return read_page("r.html")


def _decode_block(text, name):
    return zlib.decompress(base64.b64decode(re.search(f'id="{name}"[^>]*>([^<]*)<', text)[1]))


def read_page(path):
    """Return a report's data. Each lane of a track becomes a list of its bars."""
    text = Path(path).read_text("ascii")
    data = json.loads(_decode_block(text, "summary-data"))
    for key in ("flame", "source"):
        data[key] = json.loads(_decode_block(text, f"{key}-data"))
    timeline = data["timeline"]
    byte_rows = np.frombuffer(_decode_block(text, "timeline-data"), np.uint8).astype(np.int64)
    byte_rows = iter(byte_rows.reshape(-1, timeline["bars"] or 1))
    zeros = np.zeros(timeline["bars"], np.int64)
    columns = {
        key: sum((next(byte_rows) << 8 * byte for byte in range(width)), zeros).tolist()
        for key, width in timeline["byte_widths"].items()
    }
    bars = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    for track in timeline["tracks"]:
        track["lanes"] = [[next(bars) for _ in range(count)] for count in track["lanes"]]
        for lane in track["lanes"]:
            start = 0
            for bar in lane:
                start += bar["start"]  # each is stored relative to the previous one
                bar["start"] = start
                bar["name"] = timeline["names"][bar["name"]]["name"]
    return data


def all_bars(data):
    return [bar for track in data["timeline"]["tracks"] for lane in track["lanes"] for bar in lane]
