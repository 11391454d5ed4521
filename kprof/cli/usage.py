"""Errors in how kprof was called: one line each, and exit status 2."""

import argparse
from typing import Any, NoReturn

from kprof.core.notices import notify


class UsageError(Exception):
    pass


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later version adds a flag.
        super().__init__(**options, allow_abbrev=False)

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        """Refuse a stray word here: argparse would leave it to `kprof`, whose help has no flags."""
        options, strays = super().parse_known_args(*args, **kwargs)
        if strays:
            from difflib import get_close_matches

            near = get_close_matches(
                strays[0].partition("=")[0], self._option_string_actions, 1, 0.75
            )
            hint = f" (did you mean {near[0]}?)" if near else ""
            self.error(f"unrecognized arguments: {' '.join(strays)}{hint}")
        return options, strays

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def add_traces(parser: argparse.ArgumentParser) -> None:
    text = "a trace folder, or one file in it; several are read as one run"
    parser.add_argument("traces", nargs="+", metavar="TRACE", help=text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def complain(message: str) -> None:
    from kprof.common.text import visible

    notify(visible(message))
