"""How long `kprof report` takes as a whole process, and how much memory."""

import tempfile
from pathlib import Path

from viztracer import VizTracer, log_sparse

import kprof
from benchmarks.harness import Result, fraction, medians, run_python, seconds_of, unhook_viztracer

SPANS = 1_000_000
ROUNDS = 5


def emit(decorate, spans):
    """Emit nested spans: a step that calls nine different functions."""

    def named(name, function):
        function.__name__ = function.__qualname__ = name
        return decorate(function)

    parts = [named(f"part{number}", lambda: None) for number in range(9)]
    step = named("step", lambda: [part() for part in parts])
    for _ in range(spans // 10):
        step()


def viztracer_save(path):
    """Return how long viztracer takes to save SPANS spans, in the format that `path` names."""
    tracer = VizTracer(tracer_entries=SPANS, log_sparse=True, verbose=0)
    emit(log_sparse, SPANS)
    seconds = seconds_of(tracer.save, str(path))
    unhook_viztracer()
    assert len(tracer.data["traceEvents"]) >= SPANS
    return seconds


def run():
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small"), Path(folder, "large")
        for path, spans in ((small, SPANS), (large, 10 * SPANS)):
            with kprof.record(path, auto=False) as recording:
                emit(kprof.kernel, spans)
            assert sum(row["calls"] for row in recording.summary().to_dict()["rows"]) == spans

        peaks = []

        def report(path):
            seconds, peak = run_python("-m", "kprof", "report", path)
            peaks.append(peak)
            return seconds

        seconds = medians(
            {
                "small": lambda: report(small),
                "large": lambda: report(large),
                "peer": lambda: viztracer_save(Path(folder, "viztracer.json")),
            },
            ROUNDS,
        )
    peer = ("viztracer saving as many", seconds["peer"])
    yield fraction("`kprof report`, 1 million spans", seconds["small"], *peer, 8, "s")
    growth, megabytes = seconds["large"] / seconds["small"], max(peaks) / 1e6
    yield Result(
        "`kprof report`, 10 million spans",
        f"{seconds['large']:.2f} s, {megabytes:.0f} MB",
        "itself on 1 million",
        f"{growth:.1f}x",
        "10x, 300 MB",
        growth <= 10 and megabytes < 300,
    )
