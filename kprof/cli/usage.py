"""Errors in how kprof was called. `main` prints each as one line, and exits with status 2."""

import argparse
from typing import Any, NoReturn

ERROR_STATUS = 2

_MIN_SIMILARITY = 0.75  # of a mistyped flag to the one that is suggested, from 0 to 1


class UsageError(Exception):
    """A mistake in the command line, or in what it names. The message gives the cause and a fix."""


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `UsageError`, where argparse would print usage and exit."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later version adds a flag.
        super().__init__(**options, allow_abbrev=False)

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        """Reject unknown arguments in the subcommand's own parser, and suggest a similar flag.

        argparse would leave them to the top-level parser, whose `--help` does not list the flags.
        """
        arguments, unknown = super().parse_known_args(*args, **kwargs)
        if unknown:
            from difflib import get_close_matches

            flag = unknown[0].partition("=")[0]
            similar = get_close_matches(flag, self._option_string_actions, 1, _MIN_SIMILARITY)
            hint = f" (did you mean {similar[0]}?)" if similar else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return arguments, unknown

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")
