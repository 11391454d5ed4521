"""The flags that choose a part of a run."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kprof.analysis.schema import Narrowing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--within", metavar="REGION", help="only this region or kernel, and what ran inside it")
    add(
        "--skip-first",
        type=_count,
        default=0,
        metavar="N",
        help="leave out the first N calls of REGION, or without --within, of each row",
    )


def of(options: argparse.Namespace) -> "Narrowing | None":
    if options.within is None and not options.skip_first:
        return None
    return {"within": options.within, "skip_first": options.skip_first}


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of calls")
    return int(text)
