"""The `kprof` command. Each subcommand is a module with `configure` and `execute`."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from kprof._version import __version__
from kprof.cli.usage import Parser, UsageError, complain
from kprof.tracefile.errors import TraceError

_COMMANDS = (
    "run",
    "report",
    "view",
    "events",
    "export",
    "diff",
    "scale",
    "demo",
    "gather",
    "doctor",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="kprof", description="Show where a numerical Python program spends time.")
    parser.add_argument("--version", action="version", version=f"kprof {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    first = (sys.argv[1:] if argv is None else argv)[:1]
    wanted = [name for name in _COMMANDS if name in first] or _COMMANDS  # each takes time to load
    modules = {name: import_module(f"kprof.cli.{name}") for name in wanted}
    for name, module in modules.items():
        summary = (module.__doc__ or "").partition(": ")[2].rstrip(".")
        module.configure(commands.add_parser(name, help=summary, description=summary))
    try:
        options = parser.parse_args(argv)
        if options.command is None:
            raise UsageError("give a command, as in `kprof run script.py`; see `kprof --help`")
        if options.command in ("view", "events", "export"):  # which show one run
            from kprof.cli import repeat

            following = options.command == "view" or getattr(options, "follow", False)
            options.traces = repeat.one_run_each(options.traces, following)
        status: int = modules[options.command].execute(options)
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
