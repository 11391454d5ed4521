"""The `kprof` command. Each subcommand is a module with `configure` and `execute`."""

import os
import signal
import sys
from collections.abc import Sequence

from kprof._version import __version__
from kprof.cli import demo, diff, doctor, events, export, gather, repeat, report, run, scale, view
from kprof.cli.usage import Parser, UsageError, complain
from kprof.tracefile.errors import TraceError

_COMMANDS = {
    "run": run,
    "report": report,
    "view": view,
    "events": events,
    "export": export,
    "diff": diff,
    "scale": scale,
    "demo": demo,
    "gather": gather,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="kprof", description="Show where a numerical Python program spends time.")
    parser.add_argument("--version", action="version", version=f"kprof {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition(": ")[2].rstrip(".")
        module.configure(commands.add_parser(name, help=summary, description=summary))
    try:
        options = parser.parse_args(argv)
        if options.command is None:
            raise UsageError("give a command, as in `kprof run script.py`; see `kprof --help`")
        if options.command in ("view", "events", "export"):  # which show one run
            following = options.command == "view" or getattr(options, "follow", False)
            options.traces = repeat.one_run_each(options.traces, following)
        status: int = _COMMANDS[options.command].execute(options)
        if sys.stdout:
            sys.stdout.flush()
        return status
    except (UsageError, TraceError) as error:
        complain(str(error))
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        # Python flushes stdout once more as it exits, and would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):  # the reader has all it wants, as `head` does
            return 0
        complain(f"cannot write the output: {error.strerror}")
        return 2
