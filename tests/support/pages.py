"""Traces for the HTML report's tests, and reading a report's data back."""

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


def record_awkward(path, clock):
    with kprof.record(path, auto=False):
        for name in FOR_PAGES:
            with kprof.region(name), kprof.Section(name):
                kprof.mark(name)
                detailed_events.allocated(ev.AllocDescriptor("Host", name, clock.ns, MIB))
                clock.advance(1)
        kprof.push_region("<b>never popped</b>\x1b")


def record_a_bit_of_everything(path, clock):
    """100 ms, with a track of each kind."""

    def pause(name, ms, annotate=kprof.region):
        with annotate(name):
            clock.advance(ms)

    async def fetch():
        pause("fetch", 4)

    with kprof.record(path, auto=False):
        a, b = kprof.Section("A"), kprof.Section("B")
        for step, ms in ((a.start, 3), (b.start, 2), (a.stop, 2), (b.stop, 3)):
            step()
            clock.advance(ms)
        with kprof.region("solve"):  # from 10 to 70 ms
            block = ev.AllocDescriptor("Host", "grid", 4096, 8 * MIB)
            token = detailed_events.allocated(block)
            for ms in (5, 10, 15):
                pause("axpy", ms, lambda name: kprof.kernel(name, bytes=10**7))
            detailed_events.deallocated(block, token)
            pause("dot", 20, kprof.kernel)
            clock.advance(10)
        kprof.mark("converged")
        thread = threading.Thread(target=pause, args=("write", 6))
        thread.start()
        thread.join()
        asyncio.run(fetch())
        span = engine.Span(layout.FOR, "on the device", 2 << 24, "a.py", 1)
        with detailed_events.launching(span) as launch:
            clock.advance(1)
        clock.advance(19)
        launch.device_time(clock.ns - 15 * 10**6, 12 * 10**6)


def _unpacked(text, name):
    return zlib.decompress(base64.b64decode(re.search(f'id="{name}"[^>]*>([^<]*)<', text)[1]))


def read_page(path):
    """Return a report's data. Each lane of a track becomes a list of its pieces."""
    text = Path(path).read_text("ascii")
    data = json.loads(_unpacked(text, "summary-data"))
    timeline = data["timeline"]
    planes = np.frombuffer(_unpacked(text, "timeline-data"), np.uint8).astype(np.int64)
    planes = iter(planes.reshape(-1, timeline["pieces"] or 1))
    zeros = np.zeros(timeline["pieces"], np.int64)
    columns = {
        key: sum((next(planes) << 8 * plane for plane in range(count)), zeros).tolist()
        for key, count in timeline["planes"].items()
    }
    pieces = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    for track in timeline["tracks"]:
        track["lanes"] = [[next(pieces) for _ in range(count)] for count in track["lanes"]]
        for lane in track["lanes"]:
            start = 0
            for piece in lane:
                piece["start"] = start = start + piece["start"]
                piece["name"] = timeline["names"][piece["name"]]["name"]
    return data


def every_piece(data):
    return [one for track in data["timeline"]["tracks"] for lane in track["lanes"] for one in lane]
