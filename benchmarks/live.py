"""The live viewer on a pseudo-terminal, beside a program that emits a million events a second."""

import contextlib
import json
import os
import re
import select
import statistics
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

from benchmarks.harness import Result

ROUNDS = int(os.environ.get("KPROF_BENCH_ROUNDS", 9))
BEACONS = 12  # regions, each with a name of its own, whose arrival on the screen is timed

_PROGRAM = """
import json, os, sys, time, kprof
pace, beacons = sys.argv[1], int(sys.argv[2])

@kprof.kernel("work")
def work(n):
    for _ in range(n):
        pass

def spin(calls, n):
    start = time.perf_counter()
    for _ in range(calls):
        work(n)
    return time.perf_counter() - start

while not os.path.exists("go"):
    time.sleep(0.01)
calls, n = json.loads(pace)
opened, seconds = [], 0
for number in range(beacons):
    with kprof.region(f"beacon{number}."):
        opened.append(time.monotonic())
        seconds += spin(calls, n)
json.dump({"opened": opened, "seconds": seconds}, open("result", "w"))
"""


class _Screen:
    def __init__(self, command, folder):
        self.master, slave = os.openpty()
        termios.tcsetwinsize(slave, (2 * BEACONS + 8, 80))  # the tree has two lines for each
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        environment = os.environ | {"TERM": "xterm-256color"}
        self.process = subprocess.Popen(
            command, cwd=folder, env=environment, start_new_session=True, **streams
        )
        os.close(slave)
        self.beacons, self._seen = {}, b""

    def wait_for(self, pattern):
        """Return the time at which the text was drawn, looking back to the last key press."""
        while not re.search(pattern, self._seen):
            if not select.select([self.master], [], [], 120)[0]:
                raise TimeoutError(f"the viewer never showed {pattern}")
            self._seen = self._seen[-20_000:] + os.read(self.master, 1 << 16)
            for number in re.findall(rb"beacon(\d+)\.", self._seen):
                self.beacons.setdefault(int(number), time.monotonic())
        return time.monotonic()

    def press(self, key, pattern):
        """Return how long the key took to show."""
        pressed, self._seen = time.monotonic(), b""
        os.write(self.master, key)
        return self.wait_for(pattern) - pressed

    def viewer_peak_bytes(self):
        pid = self.process.pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            if b"\0view\0" in Path(f"/proc/{child}/cmdline").read_bytes():
                return (
                    int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{child}/status").read_text())[1])
                    * 1024
                )
        raise LookupError("no viewer runs")


def _once(pace, live, beacons=BEACONS):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(_PROGRAM)
        flags = ["--live"] if live else []
        command = [sys.executable, "-m", "kprof", "run", *flags, "program.py"]
        screen = _Screen([*command, json.dumps(pace), str(beacons)], folder)
        metrics = {}
        if live:
            screen.wait_for(b"Kernels")
            screen.press(b"2", b"No region")
        Path(folder, "go").touch()
        if live:
            screen.wait_for(rb"beacon1\.")
            keys = [screen.press(b"s", word) for word in (b"by self", b"by calls", b"by name")]
            screen.wait_for(b"finished")
            screen.press(b"1", f"{pace[0] * beacons:,}".encode())  # no call was missed
            metrics = {"key": statistics.median(keys), "peak": screen.viewer_peak_bytes()}
            os.write(screen.master, b"q")
        screen.wait_for(b"trace is saved")
        screen.process.wait()
        os.close(screen.master)
        result = json.loads(Path(folder, "result").read_text())
    lags = [at - result["opened"][number] for number, at in screen.beacons.items()]
    return metrics | {
        "seconds": result["seconds"],
        "lag": statistics.median(lags),
        "worst": max(lags),
    }


def _start_seconds():
    """Return the times from `kprof run --live` to the viewer's first line, and its first frame."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(_PROGRAM)
        command = [sys.executable, "-m", "kprof", "run", "--live", "program.py", "[0, 0]", "0"]
        started = time.monotonic()
        screen = _Screen(command, folder)
        times = [screen.wait_for(text) - started for text in (b"loading the viewer", b"Kernels")]
        Path(folder, "go").touch()
        screen.wait_for(b"finished")
        os.write(screen.master, b"q")
        screen.wait_for(b" wall")
        screen.process.wait()
        os.close(screen.master)
    return times


@contextlib.contextmanager
def _busy_cores():
    """Keep every core busy with another program."""
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            spinner = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", "while True: pass"])
            )
            stack.callback(spinner.kill)
        yield


def start_results():
    for cores, context in (("free", contextlib.nullcontext), ("busy", _busy_cores)):
        with context():
            rounds = [_start_seconds() for _ in range(ROUNDS)]
        line, frame = map(statistics.median, zip(*rounds, strict=True))
        yield Result(
            f"from `kprof run --live` to its first output, on {cores} cores",
            f"{line:.2f} s",
            f"its first full frame: {frame:.2f} s",
            f"{line / frame:.2f}x",
        )


def _loop_length(seconds):
    """Return the length of an empty loop that takes this long."""
    start = time.perf_counter()
    for _ in range(3_000_000):
        pass
    return round(seconds * 3_000_000 / (time.perf_counter() - start))


def run():
    yield from start_results()
    busy, calm = (165_000, _loop_length(2.4e-6)), (165, _loop_length(2e-3))
    contenders = [("alone", busy, False), ("busy", busy, True), ("calm", calm, True)]
    rounds = [
        {name: _once(*how) for name, *how in contenders[:: 1 if number % 2 else -1]}
        for number in range(ROUNDS)
    ]
    longer = _once(busy, True, beacons=BEACONS * 4)

    def median(name, key):
        return statistics.median(one[name][key] for one in rounds)

    def against_calm(measure, key, value=median):
        ours, peer = value("busy", key) * 1e3, value("calm", key) * 1e3
        peer_text = f"at a thousandth of the rate: {peer:.0f} ms"
        return Result(measure, f"{ours:.0f} ms", peer_text, f"{ours / peer:.1f}x")

    watched, alone = median("busy", "seconds"), median("alone", "seconds")
    rises = [one["busy"]["seconds"] / one["alone"]["seconds"] - 1 for one in rounds]
    yield Result(
        f"a program at {2 * busy[0] * BEACONS / watched / 1e6:.1f} M events/s, under `--live`",
        f"{watched:.2f} s",
        f"`kprof run` alone: {alone:.2f} s",
        f"{statistics.median(rises):+.0%}; rounds from {min(rises):+.0%} to {max(rises):+.0%}",
    )
    yield against_calm("from its event to the screen, median", "lag")
    yield against_calm("the same, worst", "worst", lambda n, k: max(one[n][k] for one in rounds))
    yield against_calm("from a key to the screen", "key")
    peak = median("busy", "peak")
    yield Result(
        "the viewer's memory, after four times the events",
        f"{longer['peak'] / 1e6:.0f} MB",
        f"itself on the shorter run: {peak / 1e6:.0f} MB",
        f"{longer['peak'] / peak:.2f}x",
    )
