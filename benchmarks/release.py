"""This checkout against the last release: recording, analysis and start-up. It needs git."""

import contextlib
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import kprof
from benchmarks.analysis import TRACES
from benchmarks.harness import Result, in_turns, seconds_of

RELEASE = "bb8f7b4"
REPOSITORY = Path(__file__).parent.parent
ROUNDS = 41
TOLERANCE = 1.05

# One of these runs for each version. It evaluates each line of its input, and prints the result.
SERVER = """
import os, sys, time
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # the same core for both versions
import numba, kprof

CALLS = 200_000
decorated = kprof.kernel(lambda: None)

def calls():
    for _ in range(CALLS):
        decorated()

def blocks():
    for _ in range(CALLS):
        with kprof.region("x"):
            pass

@numba.njit("void()")
def compiled_blocks():
    for _ in range(CALLS):
        with kprof.region("x"):
            pass

@numba.njit("void()")
def empty():
    pass

def numba_calls():
    for _ in range(CALLS):
        empty()

def ns_per_call(loop, context):
    with context:
        start = time.perf_counter_ns()
        loop()
        return (time.perf_counter_ns() - start) / CALLS

def summary_ms(path):
    start = time.perf_counter()
    kprof.load(path).summary()
    return 1e3 * (time.perf_counter() - start)

print(kprof.__file__, kprof.core.backend.engine.NAME, flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
"""
RECORDING = {
    "decorated call, recording": "ns_per_call(calls, kprof.record(auto=False))",
    "`with kprof.region`, recording": "ns_per_call(blocks, kprof.record(auto=False))",
    "region in `@njit`, recording": "ns_per_call(compiled_blocks, kprof.record(auto=False))",
    "call into numba, recording": "ns_per_call(numba_calls, kprof.record())",
    "decorated call, one listener": "ns_per_call(calls, kprof.register(lambda event: None))",
}
COMMANDS = {
    "`import kprof`": ["-c", "import kprof"],
    "`kprof run` on an empty script": ["-m", "kprof", "run", "--force", "empty.py"],
    "`kprof run` on a script with one region": ["-m", "kprof", "run", "--force", "region.py"],
}


def build_release(folder):
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=REPOSITORY)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)


def environment_for(checkout):
    return os.environ | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": ""}


@contextlib.contextmanager
def server(checkout):
    """Yield a function that evaluates an expression in a process with that checkout's kprof."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(command, env=environment_for(checkout), **pipes) as process:
        assert process.stdout.readline() == f"{checkout}/kprof/__init__.py c\n"

        def evaluate(expression):
            print(expression, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield evaluate


def command_ms(checkout, arguments):
    options = {"env": environment_for(checkout), "capture_output": True, "check": True}
    return 1e3 * seconds_of(lambda: subprocess.run([sys.executable, *arguments], **options))


def compare(name, unit, measure, argument, versions):
    """Interleave `measure(version, argument)`. The ratio is the median of each round's ratio."""
    turns = {version: lambda version=version: measure(version, argument) for version in versions}
    in_turns(turns, 1)  # warm up
    ours, released = in_turns(turns, ROUNDS).values()
    ratio = statistics.median(new / old for new, old in zip(ours, released, strict=True))
    return Result(
        name,
        f"{statistics.median(ours):,.0f} {unit}",
        f"{RELEASE}: {statistics.median(released):,.0f} {unit}",
        f"{ratio:.2f}",
        f"{TOLERANCE}",
        ratio <= TOLERANCE,
    )


def run():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        release = Path(folder, "release")
        release.mkdir()
        build_release(release)

        with server(REPOSITORY) as ours, server(release) as released:
            servers = [ours, released]
            for name, expression in RECORDING.items():
                yield compare(name, "ns", operator.call, expression, servers)
            for name, program in TRACES.items():
                with kprof.record("trace", auto=False, force=True):
                    program()
                expression = "summary_ms('trace')"
                yield compare(f"analysis, {name}", "ms", operator.call, expression, servers)

        Path("empty.py").write_text("")
        Path("region.py").write_text("import kprof\nwith kprof.region('x'):\n    pass\n")
        for name, arguments in COMMANDS.items():
            yield compare(name, "ms", command_ms, arguments, [REPOSITORY, release])
