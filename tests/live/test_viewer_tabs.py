"""What the live viewer's tabs draw on a canvas, without Textual."""

import dataclasses
import re
import threading
from pathlib import Path

import pytest

import kprof
from kprof.live.views import VIEWS
from kprof.live.views.output import OutputView
from kprof.live.views.stream import StreamView
from kprof.live.views.threads import ThreadsView
from kprof.live.views.view import TO_THE_END
from kprof.report.canvas import Canvas
from support.live_viewer import AWKWARD_NAME, ManualFeed, recording_a_solver


@pytest.fixture
def run_kernel(clock):
    with recording_a_solver(clock) as run_kernel:
        yield run_kernel


def test_the_stream_is_coloured_by_kind_and_indented_by_nesting(run_kernel):
    with kprof.region("outer"), kprof.kernel("k"):
        kprof.fence()
    canvas, view = Canvas(), StreamView()
    view.draw(ManualFeed().snapshot, canvas, 6)
    shown = [(len(line[1][0]), *line[2]) for line in canvas.lines]
    assert [(indent - shown[0][0], kind, colour) for indent, kind, colour in shown] == [
        (0, "PushRegion", "cyan"),
        (2, "BeginParallelFor", "green"),
        (4, "BeginFence", "red"),
        (4, "EndFence", "red"),
        (2, "EndParallelFor", "green"),
        (0, "PopRegion", "cyan"),
    ]


def test_a_thread_is_shown_and_found_by_its_name_once_that_is_recorded(run_kernel):
    thread = threading.Thread(target=kprof.mark, args=["m"], name="loader\x1b")
    thread.start()
    thread.join()
    canvas, view = Canvas(), ThreadsView()
    view.filter = "loader"
    view.draw(ManualFeed().snapshot, canvas, 20)
    assert re.findall(r"(?m)^(.*)\(thread \d+\)", canvas.plain()) == ["loader\\x1b "]


@pytest.mark.parametrize("view_class", VIEWS)
def test_a_view_fits_any_size_and_encoding(run_kernel, view_class):
    with kprof.region(AWKWARD_NAME), kprof.kernel(AWKWARD_NAME):
        snapshot = ManualFeed().snapshot
    for width, height in ((20, 1), (33, 4), (80, 20), (250, 70)):
        for lines in (0, TO_THE_END, -3, -TO_THE_END):
            canvas, view = Canvas(width, "ascii"), view_class()
            view.draw(snapshot, Canvas(width), height)
            view.move(lines)
            view.draw(snapshot, canvas, height)
            assert canvas.plain().isascii() and canvas.lines
            assert len(canvas.lines) <= max(height, 10)


def test_all_of_the_output_can_be_paged_through(run_kernel):
    lines = [f"line {number}" for number in range(5000)]
    ending = "\x1b[1mbold\x1b[0m\ttab \x07\n10%\r50%\r" + "x" * 45 + "\nprompt: "
    Path("log").write_bytes(("\n".join(lines) + "\n" + ending).encode() + b"\xff")
    output = ("log", Path("log").stat().st_size)
    snapshot = dataclasses.replace(ManualFeed().snapshot, output=output)
    view = OutputView()

    def page(move=0):
        view.move(move)
        canvas = Canvas(40)
        view.draw(snapshot, canvas, 5)
        return canvas.plain().splitlines()

    last = ["line 4999", "bold    tab \\x07", "x" * 40, "x" * 5, "prompt: \\xff"]
    assert page() == last
    assert page(-1000) == lines[3999:4004]
    assert page(2) == lines[4001:4006]
    assert page(-TO_THE_END) == lines[:5]
    assert (page(9999), view.position) == (last, "")
    view.filter = "e 123"
    assert page() == lines[1235:1240]
