"""Interleaved rounds, medians, and the table of results."""

import statistics
import subprocess
import sys
import threading
import time
from typing import NamedTuple


class Result(NamedTuple):
    measure: str
    ours: str
    peer: str
    ratio: str
    goal: str = ""
    met: bool | None = None


def in_turns(contenders, rounds):
    """Call each contender once a round, in turn, and return the list of what each returned."""
    names = list(contenders)
    samples = {name: [] for name in names}
    for number in range(rounds):
        start = number % len(names)  # rotate, so that the order favours no contender
        for name in names[start:] + names[:start]:
            samples[name].append(contenders[name]())
    return samples


def medians(contenders, rounds):
    return {name: statistics.median(all_) for name, all_ in in_turns(contenders, rounds).items()}


def fraction(measure, ours, peer_name, peer, denominator, unit="ns"):
    """Compare with the goal of costing at most 1/denominator of a peer."""
    digits = 0 if unit == "ns" and ours >= 10 else 2
    return Result(
        measure,
        f"{ours:,.{digits}f} {unit}",
        f"{peer_name}: {peer:,.{0 if unit == 'ns' else 2}f} {unit}",
        f"1/{peer / ours:.1f}" if ours > 0 else "0",
        f"1/{denominator}",
        ours * denominator <= peer,
    )


# A child's peak memory starts from its parent's, so a small intermediate process measures it.
_TIMER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, sys.argv[1:]), 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024, file=sys.stderr)
sys.exit(status != 0)
"""


def run_python(*args):
    """Run a whole Python process. Return its seconds and its peak memory in bytes."""
    command = [sys.executable, "-S", "-c", _TIMER, sys.executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds, peak = done.stderr.split()[-2:]
    return float(seconds), int(peak)


def seconds_of(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def unhook_viztracer():
    """A tracer leaves a hook that slows every Python call, the other contenders' too."""
    sys.setprofile(None)
    threading.setprofile(None)
