"""The `kprof` command. Each subcommand is a module with `configure` and `execute`."""

import argparse
import gc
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
_EXAMPLES = """\
to begin:
  kprof run script.py                        run it, and print the report
  kprof report script.kprof -o report.html   the same run, with a timeline
  kprof COMMAND --help                       that command's options"""


def _parser(names: Sequence[str]) -> Parser:
    parser = Parser(
        prog="kprof",
        description="Show where a numerical Python program spends its time and memory.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"kprof {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in names:
        module = import_module(f"kprof.cli.{name}")
        summary = (module.__doc__ or "").partition(": ")[2].rstrip(".")
        command = commands.add_parser(name, help=summary, description=summary)
        module.configure(command)
        command.set_defaults(execute=module.execute)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours; a summary makes many objects, and few cycles
        gc.set_threshold(100_000)
    first = (sys.argv[1:] if argv is None else argv)[:1]
    # Each command takes time to load.
    parser = _parser([name for name in _COMMANDS if name in first] or _COMMANDS)
    if argv is None:
        gc.freeze()  # so that Python's exit need not search all that is loaded
    try:
        if first and first[0].endswith(".py") and not first[0].startswith("-"):
            raise UsageError(f"give a command, as in `kprof run {first[0]}`")
        options = parser.parse_args(argv)
        if options.command is None:
            raise UsageError("give a command, as in `kprof run script.py`; see `kprof --help`")
        if options.command in ("view", "events", "export"):  # which show one run
            from kprof.cli import series

            following = options.command == "view" or getattr(options, "follow", False)
            options.traces = series.one_run_each(options.traces, following)
        status: int = options.execute(options)
        if sys.stdout:
            sys.stdout.flush()
        return status
    except (UsageError, TraceError) as error:
        complain(str(error))
        return 2
    except MemoryError:
        pass  # its traceback holds what filled the memory, until this clause ends
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        # Python flushes stdout once more as it exits, and would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):  # the reader has all it wants, as `head` does
            return 0
        complain(f"cannot write the output: {error.strerror}")
        return 2
    complain(
        "out of memory; reading takes some kilobytes for each different name, so keep counters "
        "out of names, or allow more memory"
    )
    return 2
