"""The options of the `%%kprof` and `%kprof` magics. Bad ones raise ValueError."""

import argparse
import keyword
import os
import re
import shlex
from typing import NoReturn

from kprof.core.sizes import DEFAULT_MAX_SIZE

_WORD = re.compile(r"""\s*((?:\\.|[^\s'"\\]|'[^']*'|"[^"]*")+)""")
_TAKES_A_VALUE = re.compile(r"-q*[ov]|--(output|var|html|top|max-size)")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see `%%kprof?`")


def _parser() -> _Parser:
    usage = "%%%%kprof [options]\n       %%kprof [options] statement"
    about = "Record a cell or a statement, and show where its time went."
    parser = _Parser("%kprof", usage, about, add_help=False, allow_abbrev=False)
    add, path = parser.add_argument, os.path.expanduser  # no shell has seen the `~`
    add("-o", "--output", type=path, metavar="TRACE", help="keep the trace in this folder")
    add("--force", action="store_true", help="replace an earlier trace at TRACE")
    add("--memory", action="store_true", help="record the arrays that NumPy and numba allocate")
    add("--sample", action="store_true", help="find the Python functions that spent the time")
    add("--no-auto", action="store_true", help="record annotations only, and leave numba alone")
    add("--max-size", metavar="SIZE", default=DEFAULT_MAX_SIZE, help="the limit for each file")
    add("-v", "--var", metavar="NAME", help="keep the recording in this variable")
    add("--html", type=path, metavar="FILE", help="also write the full report, with its timeline")
    add("--top", type=int, metavar="N", help="rows in each table")
    add("-q", "--quiet", action="store_true", help="show no summary")
    return parser


HELP = _parser().format_help()


def parse(line: str) -> argparse.Namespace:
    options = _parser().parse_args(shlex.split(_without_comment(line)))
    name = options.var
    if name is not None and (keyword.iskeyword(name) or not name.isidentifier()):
        raise ValueError(f"{name!r} cannot be a variable's name; choose another")
    if options.top is not None and options.top < 1:
        raise ValueError(f"--top needs a whole number above 0, not {options.top}")
    return options


def _without_comment(line: str) -> str:
    """shlex would start a comment inside a word too, and so make `run` of `run#2`."""
    place = 0
    while word := _WORD.match(line, place):
        if word[1].startswith("#"):
            return line[:place]
        place = word.end()
    return line


def split(line: str) -> tuple[str, str]:
    """Part the options from the statement, which must reach Python as it was typed."""
    place, is_value = 0, False
    while (word := _WORD.match(line, place)) and (is_value or word[1].startswith("-")):
        if word[1] == "--":
            return line[:place], line[word.end() :].lstrip()
        place, is_value = word.end(), bool(_TAKES_A_VALUE.fullmatch(word[1]))
    return line[:place], line[place:].lstrip()
