"""The `kprof` command.

Each subcommand is a module of this package, listed in `_COMMANDS`. It has:

- a docstring whose first line is `kprof NAME: summary.`, which gives its line in `--help`;
- `configure(parser)`, which adds its flags;
- `execute(arguments)`, which runs it and returns the exit status.

Commands import the analysis inside `execute`, so that `--help` and usage errors are quick.
"""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Collection, Sequence
from importlib import import_module
from typing import TextIO

from kprof._version import __version__
from kprof.cli.usage import ERROR_STATUS, Parser, UsageError
from kprof.common.console import print_notice
from kprof.launcher.errors import LaunchError
from kprof.tracefile.errors import TraceError

_COMMANDS = (
    "run",
    "attach",
    "report",
    "lines",
    "view",
    "pause",
    "resume",
    "events",
    "export",
    "diff",
    "scale",
    "demo",
    "gather",
    "doctor",
)
_EXAMPLES = """\
examples:
  kprof run script.py                        run a script, and print the report
  kprof lines script.kprof                   print its annotated source
  kprof report script.kprof -o report.html   report that run, with a timeline
  kprof COMMAND --help                       list a command's options"""
_INTERRUPTED_STATUS = 128 + signal.SIGINT


def _parser(names: Sequence[str], configured: Collection[str] = _COMMANDS) -> Parser:
    """Return a parser that lists the commands in `names`. Only those in `configured` get flags."""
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
        first_line = (module.__doc__ or "").partition("\n")[0]
        summary = first_line.partition(": ")[2].rstrip(".")
        command = commands.add_parser(name, help=summary, description=summary)
        if name in configured:
            module.configure(command)
        command.set_defaults(execute=module.execute)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. By default the arguments are the process's own."""
    if argv is not None:
        return _run_command(argv, owns_process=False)
    # Python sets a closed stream to None. The descriptor stays closed for the profiled program.
    sys.stdout = sys.stdout or _null_stream(os.O_RDONLY)  # so that writing a result is an error
    sys.stderr = sys.stderr or _null_stream(os.O_WRONLY)
    try:
        return _run_command(sys.argv[1:], owns_process=True)
    finally:
        _flush_or_discard(sys.stdout)
        _flush_or_discard(sys.stderr)
        gc.freeze()  # so that the collections at exit skip everything that the command has loaded


def _null_stream(flags: int) -> TextIO:
    """Open the null device. It takes the lowest free descriptor, and no child inherits it."""
    return open(os.open(os.devnull, flags), "w", errors="backslashreplace")


def _flush_or_discard(stream: TextIO) -> None:
    """Leave nothing for Python to flush at exit, where a failure would make the exit status 120."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run_command(words: Sequence[str], owns_process: bool) -> int:
    first_word = words[0] if words else ""
    if owns_process:
        gc.set_threshold(100_000)  # building a summary makes many objects, and few cycles
    # Each command takes time to load, so load only the one that is asked for.
    parser = _parser([first_word] if first_word in _COMMANDS else _COMMANDS, configured=words)
    try:
        if first_word.endswith(".py") and not first_word.startswith("-"):
            raise UsageError(f"give a command, as in `kprof run {first_word}`")
        arguments = parser.parse_args(words)
        if arguments.command is None:
            raise UsageError("give a command, as in `kprof run script.py`; see `kprof --help`")
        status: int = arguments.execute(arguments)
        sys.stdout.flush()
        return status
    except (UsageError, LaunchError, TraceError) as error:
        print_notice(str(error))
        return ERROR_STATUS
    except MemoryError:
        pass  # reported below: until this clause ends, the traceback keeps the memory in use
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
    except OSError as error:
        if isinstance(error, BrokenPipeError):  # a reader such as `head` has read all it wants
            return 0
        print_notice(f"cannot write the output: {error.strerror}")
        return ERROR_STATUS
    print_notice(
        "out of memory; reading a trace takes a few kilobytes for each distinct name, so keep "
        "counters out of names, or allow more memory"
    )
    return ERROR_STATUS
