"""The HTML report: its size, the time to write it, and a frame of its timeline in Chromium."""

import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kprof
from benchmarks.harness import Result, medians, run_python, seconds_of
from benchmarks.report import SPANS, emit, viztracer_save

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.browser import Browser, find_chromium

THREADS = 8
ROUNDS = 3
FRAME_MS = 1000 / 60

# Zooms from the whole run down to a millionth of it. Reading a pixel makes the browser rasterise.
_FRAMES = """(async () => {
  const times = [];
  for (let step = 0; step < 60; step++) {
    await new Promise(requestAnimationFrame);
    const span = view.data.end_ns * 0.8 ** step;
    [view.from, view.to] = [(view.data.end_ns - span) / 2, (view.data.end_ns + span) / 2];
    const start = performance.now();
    view.draw();
    view.canvas.getContext("2d").getImageData(0, 0, 1, 1);
    times.push(performance.now() - start);
  }
  return times;
})()"""


def record(path, spans):
    with kprof.record(path, auto=False), ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(emit, [kprof.kernel] * THREADS, [spans // THREADS] * THREADS))


def run():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for trace, spans in (("tiny", 2000), ("small", SPANS), ("large", 10 * SPANS)):
            record(folder / trace, spans)
        kprof.load(folder / "tiny").write_html(folder / "tiny.html")
        yield from _writing(folder)
        if find_chromium():
            yield from _drawing(folder)
        else:
            yield Result("HTML timeline", "not measured: no Chromium", "", "")


def _writing(folder):
    peaks = []

    def report(trace, ending):
        output = folder / f"{trace}.{ending}"
        seconds, peak = run_python("-m", "kprof", "report", folder / trace, "-o", output)
        peaks.append(peak)
        return seconds

    contenders = {
        "small": lambda: report("small", "html"),
        "peer": lambda: viztracer_save(folder / "peer.html"),
        "large": lambda: report("large", "html"),
        "text": lambda: report("large", "txt"),
    }
    seconds = medians(contenders, ROUNDS)
    size = {
        one: (folder / f"{one}.html").stat().st_size / 1e6 for one in ("small", "large", "peer")
    }
    yield Result(
        "HTML report, 1 million spans",
        f"{seconds['small']:.2f} s, a file of {size['small']:.1f} MB",
        f"viztracer's, unmerged: {seconds['peer']:.2f} s, {size['peer']:.0f} MB",
        f"1/{seconds['peer'] / seconds['small']:.1f}, 1/{size['peer'] / size['small']:.0f}",
    )
    yield Result(
        "HTML report, 10 million spans",
        f"{seconds['large']:.2f} s, {max(peaks) / 1e6:.0f} MB, a file of {size['large']:.1f} MB",
        f"the text report: {seconds['text']:.2f} s",
        f"{seconds['large'] / seconds['text']:.1f}x",
        "a file under 10 MB",
        size["large"] < 10,
    )


def _drawing(folder):
    frames = {"large": [], "tiny": []}
    with Browser() as browser:

        def opening(trace):
            seconds = seconds_of(browser.open, folder / f"{trace}.html", 1600, 1000)
            frames[trace] += browser(_FRAMES)
            return seconds

        seconds = medians({trace: lambda trace=trace: opening(trace) for trace in frames}, ROUNDS)
        browser.open(folder / "large.html")
        assert browser("view.lanes.count.reduce((a, b) => a + b)") == 10 * SPANS
    yield Result(
        "Opening it in Chromium",
        f"{seconds['large']:.2f} s",
        f"2,000 spans: {seconds['tiny']:.2f} s",
        f"{seconds['large'] / seconds['tiny']:.1f}x",
    )
    median, tiny = (statistics.median(frames[trace]) for trace in ("large", "tiny"))
    slow = statistics.quantiles(frames["large"], n=20)[-1]
    yield Result(
        "A frame of its timeline while zooming, with no GPU",
        f"median {median:.1f} ms, p95 {slow:.1f} ms",
        f"2,000 spans: median {tiny:.1f} ms",
        f"{median / tiny:.1f}x",
        f"p95 under {FRAME_MS:.1f} ms",
        slow < FRAME_MS,
    )
