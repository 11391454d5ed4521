"""Helpers for tests that run a real program under the line sampler."""

import platform

import pytest

from kprof.core.backend import engine

needs_sampler = pytest.mark.skipif(
    engine.NAME != "c" or platform.machine() != "x86_64",
    reason="the sampler needs the C engine, on x86-64",
)

#: Defines `spin`, whose one marked line uses enough CPU time to be sampled on any machine.
SPIN = """
import time

def spin(seconds=0.2):
    end = time.thread_time() + seconds
    while time.thread_time() < end: sum(range(1000))  # spin
"""


def line_marked(summary, mark):
    """Return the summary's entry for the one line whose source ends with the comment `mark`."""
    lines = [line for line in summary["lines"] if (line["source"] or "").endswith(f"# {mark}")]
    assert len(lines) == 1, [
        (line["file"], line["line"], line["source"]) for line in summary["lines"]
    ]
    return lines[0]


def row_names(entry):
    """Return the names of the rows under which a line or a function ran, the longest first."""
    return [row["name"] for row in entry["rows"]]


def hottest_line_of(summary, function):
    """Return the summary's entry for the line of `function` that has the most self time."""
    return next(line for line in summary["lines"] if line["function"] == function)
