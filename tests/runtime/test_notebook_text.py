"""The parts of notebook support that need no IPython kernel: parsing flags, and plain text."""

import re

import pytest

import kprof
from kprof import notebook
from support.helpers import MS, recorded


def test_paths_and_joined_flags_are_read_as_a_shell_reads_them(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    line, statement = notebook.split(r"-o ~/run#2 --html ~/a\ b.html -qv run f(1) # it's")
    arguments = notebook.parse(f"{line} # it's -o other")
    assert (arguments.output, arguments.html) == ("/home/me/run#2", "/home/me/a b.html")
    assert (arguments.quiet, arguments.var, statement) == (True, "run", "f(1) # it's")


@pytest.mark.parametrize(
    "flags",
    [
        "-o t",
        "-qo t",
        "--output t",
        "--var v",
        "--top 3",
        "--max-size 1M",
        "-q --totals-only",
        "-q --memory",
    ],
)
def test_the_statement_starts_after_the_flags_and_their_values(flags):
    assert notebook.split(f"{flags} f(1) -q") == (flags, "f(1) -q")


def test_repr_stays_short_and_str_is_the_report(clock):
    with recorded() as result, kprof.region("solve"):
        clock.advance(ns=3 * MS)
    summary = result.trace.summary()
    assert repr(summary).startswith("<kprof.Summary of 1 rows")
    assert re.search(r"solve +1 +3.00 ms", str(summary))
