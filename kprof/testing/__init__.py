"""Assertions on what a program launches, copies and allocates. They need no test framework."""

from kprof.testing._budget import assert_budget, budget
from kprof.testing._capture import capture
from kprof.testing._sequence import assert_sequence

__all__ = ["assert_budget", "assert_sequence", "budget", "capture"]
