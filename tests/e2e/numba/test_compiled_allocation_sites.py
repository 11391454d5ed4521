"""`--memory` charges a compiled function's arrays to its own lines."""

import json
import textwrap

import pytest

from support.helpers import Result
from support.line_helpers import needs_sampler
from support.numba_helpers import NO_SPINNING

pytestmark = needs_sampler

SERIAL = """
import json, kprof, numba, numpy as np

@numba.njit
def helper(n):
    return np.empty(n, np.uint8)  # callee

@numba.njit(nogil=True)
def make(n):
    a = np.empty(n, np.uint8)  # direct
    b = np.concatenate((a, a))  # inside numba
    return a, b, helper(3 * n)

events = []
with kprof.record("t", memory=True, lines=True), kprof.register(events.append):
    a, b, c = make(1_000_000)
    kprof.label(c, "result")
with kprof.record("again", memory=True, lines=True):
    make(1_000_000)
with kprof.record("without lines", memory=True):
    helper(1_000_000)  # Python caller
blocks = [event.alloc for event in events if isinstance(event, kprof.events.AllocateDataEvent)]
print(json.dumps([block.name for block in blocks if block.size >= 1_000_000]))
"""

PARALLEL = """
import numba, numpy as np

@numba.njit(parallel=True)
def scratch(sizes):
    total = 0.0
    for i in numba.prange(sizes.size):
        work = np.sort(np.zeros(sizes[i]))  # worker
        total += work[0]
    return total

scratch(np.full(8, 100_000))
"""

LEAKING = """
import time, numba, numpy as np

@numba.njit
def make(n):
    return np.ones(n)  # leak

kept = [make(100_000)]
for _ in range(300):
    kept.append(make(10_000))
    time.sleep(0.005)
"""


def site(source, mark):
    """Return the name of the allocation site on the line that ends with the comment `mark`."""
    lines = textwrap.dedent(source).lstrip("\n").splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))
    return f"script.py:{number}"


def large(entries):
    """Return the bytes of the sites or blocks that have a megabyte or more, by name."""
    return {entry["name"]: entry["bytes"] for entry in entries if entry["bytes"] >= 1_000_000}


def host_memory(folder):
    (memory,) = Result(folder)["memory"]
    return memory


def test_arrays_are_named_for_their_compiled_lines(script, python):
    done = python(script(SERIAL), env=NO_SPINNING)
    assert (done.returncode, done.stderr) == (0, "")
    direct, inside, callee = (site(SERIAL, mark) for mark in ("direct", "inside numba", "callee"))
    sites = {direct: 1_000_000, inside: 2_000_000, callee: 3_000_000}
    memory = host_memory("t")
    assert large(memory["sites"]) == sites
    assert large(memory["at_peak"]) == {direct: 1_000_000, inside: 2_000_000, "result": 3_000_000}
    assert large(host_memory("again")["sites"]) == sites

    # Only the analysis reads line tables, and only a recording with lines saves them.
    assert json.loads(done.stdout) == ["(numba)"] * 3
    caller = site(SERIAL, "Python caller")
    assert large(host_memory("without lines")["sites"]) == {caller: 1_000_000}


@pytest.mark.slow
def test_a_parallel_loops_arrays_are_named_for_its_line(script, cli):
    cli("run", "--memory", "-o", "t", script(PARALLEL), env=NO_SPINNING)
    assert large(host_memory("t")["sites"]) == {site(PARALLEL, "worker"): 2 * 8 * 800_000}


@pytest.mark.slow
def test_a_leak_names_its_compiled_line(script, cli):
    cli("run", "--memory", "-o", "t", script(LEAKING), env=NO_SPINNING)
    assert Result("t").advice["leak"]["data"]["site"] == site(LEAKING, "leak")
