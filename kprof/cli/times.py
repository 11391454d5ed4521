"""Times on the command line: durations, and the window of `--from` and `--to`."""

import argparse
import re

from kprof.cli.usage import UsageError
from kprof.common.units import exact_duration
from kprof.tracefile.header import MAX_TIME_NS

_UNIT_NS = {
    "ns": 1,
    "us": 10**3,
    "µs": 10**3,  # the micro sign
    "μs": 10**3,  # the Greek letter
    "ms": 10**6,
    "s": 10**9,
    "m": 60 * 10**9,
    "min": 60 * 10**9,
    "h": 3600 * 10**9,
    "d": 86_400 * 10**9,
}
_NUMBER = r"[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30}"
_SECONDS = rf"\+?(?:{_NUMBER})(?:[eE][-+]?[0-9]{{1,2}})?"  # as Python writes a float
_TERM = rf"({_NUMBER}) ?({'|'.join(sorted(_UNIT_NS, key=len, reverse=True))}) ?"
_CLOCK = r"(?:([0-9]{1,9}):)?([0-9]{1,9}):([0-5][0-9](?:\.[0-9]{1,9})?)"


def add_window(parser: argparse.ArgumentParser, from_help: str, to_help: str) -> None:
    parser.add_argument("--from", dest="from_ns", type=parse_time, metavar="T", help=from_help)
    parser.add_argument("--to", dest="to_ns", type=parse_time, metavar="T", help=to_help)


def check_window(from_ns: int | None, to_ns: int | None) -> None:
    """Raise `UsageError` if the values of the two flags leave no time between them."""
    if to_ns is not None and to_ns <= (from_ns or 0):
        start = "the run's start" if from_ns is None else f"--from ({exact_duration(from_ns)})"
        raise UsageError(
            f"the window is empty: --to ({exact_duration(to_ns)}) must be later than {start}"
        )


def parse_time(text: str) -> int:
    """Return the nanoseconds in a time such as 1.5s, 1h30m or 1:30:00. A bare number is seconds."""
    stripped = text.strip()
    if re.fullmatch(_SECONDS, stripped):
        terms = [(stripped, "s")]
    elif clock := re.fullmatch(_CLOCK, stripped):
        terms = list(zip(clock.groups("0"), ("h", "min", "s"), strict=True))
    elif re.fullmatch(f"(?:{_TERM})+", stripped):
        terms = re.findall(_TERM, stripped)
    else:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time; give one like 1.5s or 200ms, in ns, us, ms, s, min, h or d"
        )
    from fractions import Fraction

    ns = round(sum(Fraction(number) * _UNIT_NS[unit] for number, unit in terms))
    if ns >= MAX_TIME_NS // 2:
        raise argparse.ArgumentTypeError(f"{text!r} is longer than any run")
    return ns


def parse_seconds(text: str) -> float:
    """Return the seconds in a duration above 0, which is written as for `parse_time`."""
    if not (ns := parse_time(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is too short; give a number of seconds above 0")
    return ns / 1e9
