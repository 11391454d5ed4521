"""`kprof report` on 1,000 process files: time, memory, open files, and the gain from cores."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.harness import Result, medians, run_python
from kprof.tracefile import layout as fmt
from kprof.tracefile.writer import FileWriter, Record

FILES = 1000
SPANS = 2000  # in each file
ROUNDS = 3
USUAL_LIMIT = 1024
NAMED_WORKERS = 10_000

_RECORD = """
import os, sys, kprof
folder, files, spans = sys.argv[1], *map(int, sys.argv[2:])

def work():
    parts = [kprof.kernel(f"part{number}")(lambda: None) for number in range(9)]
    for _ in range(spans // 10):
        with kprof.region("step"):
            for part in parts:
                part()

with kprof.record(folder, auto=False):
    for _ in range(files - 1):
        if not (pid := os.fork()):
            work()
            os._exit(0)
        os.waitpid(pid, 0)
    work()
"""

# Every file is opened through an audited call, so counting at each call finds the true peak.
_COUNT_OPEN = """
import os, sys
from kprof.cli import main
most = opened = 0

def count(event, arguments):
    global most, opened
    if event == "open" and str(arguments[0]).endswith(".kpt"):
        most, opened = max(most, len(os.listdir("/proc/self/fd"))), opened + 1

sys.addaudithook(count)
status = main(sys.argv[1:])
print(most, opened, file=sys.stderr)
sys.exit(status)
"""


def record(folder, files, spans):
    run_python("-c", _RECORD, folder, files, spans)
    return folder


def most_open(*args):
    command = [sys.executable, "-c", _COUNT_OPEN, *map(str, args)]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    most, opened = map(int, done.stderr.split()[-2:])
    assert opened >= FILES
    return most


def forge_named_workers(folder, workers):
    """Write the trace of workers that each run one region, which has a name of its own."""
    os.mkdir(folder)
    for pid in range(1, workers + 1):
        writer = FileWriter(os.fsencode(folder / "node"), b"{}", 1 << 20, fmt.FILE_WORKER, int)
        with mock.patch("os.getpid", return_value=pid):
            writer.create()
        label = fmt.Label(fmt.REGION, 0, f"job {pid}", "jobs.py", 1)
        for kind, ns in ((fmt.BEGIN, 0), (fmt.END, 1000)):
            writer.write(Record(kind, 0, 1, label, ns, 1 << 32 | 1, 0, (), ()))
        writer.close()
    return folder


def named_workers():
    """Compare the memory of a report on twice as many workers, and so twice as many rows."""
    with tempfile.TemporaryDirectory() as scratch:
        half = forge_named_workers(Path(scratch, "half"), NAMED_WORKERS // 2)
        whole = forge_named_workers(Path(scratch, "whole"), NAMED_WORKERS)
        for name, output_format in (("text", "text"), ("JSON", "json")):
            command = (
                "-m",
                "kprof",
                "report",
                "-j",
                1,
                "--format",
                output_format,
                "-o",
                os.devnull,
            )
            (_, half_peak), (_, peak) = (run_python(*command, trace) for trace in (half, whole))
            yield Result(
                f"memory of a {name} report, {NAMED_WORKERS:,} workers with a name each",
                f"{peak / 1e6:.0f} MB",
                f"itself on {NAMED_WORKERS // 2:,}: {half_peak / 1e6:.0f} MB",
                f"{peak / half_peak:.1f}x",
                "2x",
                peak <= 2 * half_peak,
            )


def run():
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        few = record(Path(scratch, "few"), FILES // 10, SPANS)
        many = record(Path(scratch, "many"), FILES, SPANS)
        long = record(Path(scratch, "long"), FILES, 10 * SPANS)
        peaks, summaries = {}, {}

        def report(name, trace, *options):
            output = Path(scratch, "summary.json")
            seconds, peaks[name] = run_python(
                "-m", "kprof", "report", trace, "-o", output, *options
            )
            summaries[name] = json.loads(output.read_text())
            return seconds

        seconds = medians(
            {
                "few": lambda: report("few", few, "--jobs", 1),
                "many": lambda: report("many", many, "--jobs", 1),
                "long": lambda: report("long", long, "--jobs", 1),
                "parallel": lambda: report("parallel", long),
            },
            ROUNDS,
        )
        assert summaries["parallel"] == summaries["long"]
        assert sum(row["calls"] for row in summaries["long"]["rows"]) == FILES * 10 * SPANS
        brief = record(Path(scratch, "brief"), FILES, 20)
        commands = (
            ["report"],
            ["report", "-o", Path(scratch, "page.html")],
            ["events"],
            ["events", "--tool", "timer"],
            ["export", "-o", Path(scratch, "trace.pftrace")],
            ["view", "--plain"],
        )
        descriptors = max(most_open(*command, brief) for command in commands)

    growth = seconds["many"] / seconds["few"]
    yield Result(
        f"`kprof report`, {FILES:,} files of {SPANS:,} spans, one core",
        f"{seconds['many']:.2f} s",
        f"itself on {FILES // 10:,} files: {seconds['few']:.2f} s",
        f"{growth:.1f}x",
        "10x",
        growth <= 10,
    )
    growth = peaks["long"] / peaks["many"]
    yield Result(
        f"its memory, with {10 * SPANS:,} spans in each file",
        f"{peaks['long'] / 1e6:.0f} MB",
        f"itself with {SPANS:,}: {peaks['many'] / 1e6:.0f} MB",
        f"{growth:.2f}x",
        "1.25x",
        growth <= 1.25,
    )
    speedup = seconds["long"] / seconds["parallel"]
    yield Result(
        f"the same by default, on {cores} cores",
        f"{seconds['parallel']:.2f} s",
        f"`--jobs 1`: {seconds['long']:.2f} s",
        f"1/{speedup:.1f}",
        "faster" if cores > 1 else "",
        speedup > 1 if cores > 1 else None,
    )
    yield Result(
        f"most open files in report, HTML, events, replay, export and view of {FILES:,} files",
        f"{descriptors}",
        f"the usual limit: {USUAL_LIMIT:,}",
        f"1/{USUAL_LIMIT / descriptors:.0f}",
        "within it",
        descriptors <= USUAL_LIMIT,
    )
    yield from named_workers()
