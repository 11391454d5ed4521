"""The flags that several commands share.

Each group has a function that adds it to a parser, and one that turns the parsed arguments into
the plain values that the launcher or the analysis takes.
"""

import argparse
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kprof.cli import times
from kprof.cli.usage import UsageError
from kprof.common.console import print_notice
from kprof.core import options
from kprof.launcher.options import LaunchOptions, Program
from kprof.tracefile.errors import TraceError

if TYPE_CHECKING:
    from kprof.analysis.schema import Narrowing
    from kprof.tracefile.read.run import Run

# How many words of the program may come before its script, as in `-- python -u main.py`.
_MAX_WORDS_BEFORE_SCRIPT = 3
_PYTHON_OR_SCRIPT = r"python[\d.]*|.*\.py"


def positive_int(text: str) -> int:
    """An argparse `type` for a whole number above 0."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_top(parser: argparse.ArgumentParser) -> None:
    text = "show N rows in each table (text format only)"
    parser.add_argument("--top", type=positive_int, metavar="N", help=text)


def add_text_or_json(parser: argparse.ArgumentParser) -> None:
    text = "the output format (default: text)"
    parser.add_argument("--format", choices=("text", "json"), default="text", help=text)


# The traces to read


def add_traces(parser: argparse.ArgumentParser) -> None:
    text = "a trace folder, or one file in it; several are read as one run"
    parser.add_argument("traces", nargs="+", metavar="TRACE", help=text)


def select_repeats(traces: list[str], following: bool = False) -> list[str]:
    """Replace each trace that holds repeats with one repeat's folder, and tell the user which.

    That is the repeat that reports show. With `following`, a repeat that is still running is
    preferred.
    """
    selected = {trace: _select_repeat(trace, following) for trace in dict.fromkeys(traces)}
    return [selected[trace] for trace in traces]


def open_traces(traces: Sequence[str], shows_findings: bool = False) -> "Run":
    """Open the traces as one run, and say so if any file would have counted twice.

    With `shows_findings`, the copies inside one trace are left to the finding about them.
    """
    from kprof.tracefile.read.duplicates import describe
    from kprof.tracefile.read.run import open_run

    run = open_run(*traces)
    if duplicates := [
        each for each in run.duplicates if not (shows_findings and each.is_in_one_trace)
    ]:
        print_notice(describe(duplicates))
    return run


def _select_repeat(trace: str, following: bool) -> str:
    from kprof.tracefile.read.run import open_run  # `kprof run` starts its program without this

    try:
        series = open_run(trace).series
    except TraceError:
        return trace  # the command reports this error, after it has checked its own flags
    if series is None:
        return trace
    last = series.repeats[-1]
    chosen = last if following and last.wall_ns is None else series.shown
    reason = "the median by wall time" if chosen.exit_status == 0 else "the latest"
    print_notice(
        f"this is repeat {chosen.number} of {series.planned}, {reason}; for another, name its "
        f"folder, as in {shlex.quote(series.repeats[0].path)}"
    )
    return chosen.path


# The filter: --within, --skip-first, --from and --to


def add_filter(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--within", metavar="REGION", help="keep only this region or kernel, and what ran inside it"
    )
    parser.add_argument(
        "--skip-first",
        type=_call_count,
        default=0,
        metavar="N",
        help="leave out the first N calls of REGION, such as warm-up; without --within, the first "
        "N calls of every row",
    )
    times.add_window(
        parser,
        "leave out the time before T, which counts from the run's start, as in 90s or 1h30min",
        "leave out the time from T on",
    )


def filter_of(arguments: argparse.Namespace) -> "Narrowing | None":
    """Return the filter that the flags choose, or None for the whole run."""
    from kprof.analysis.schema import narrowing_of  # `kprof run` starts its program without this

    times.check_window(arguments.from_ns, arguments.to_ns)
    return narrowing_of(arguments.within, arguments.skip_first, arguments.from_ns, arguments.to_ns)


def _call_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of calls")
    return int(text)


# Tools, and the other options for running a program


def add_tools(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tool",
        action="append",
        default=[],
        metavar="NAME",
        help="pass the events to a tool: a name that `kprof doctor` lists, module:attribute, "
        "file.py:attribute, or a Kokkos Tools library such as ./libtool.so (repeatable)",
    )
    parser.add_argument(
        "--tool-args",
        metavar="WORDS",
        help="arguments for Kokkos Tools libraries, as in --tool-args='-v 10'",
    )


def add_recording_options(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each recording option. They are listed in `core/options.py`."""
    options.add_flags(parser, options.CLI, argparse.ArgumentTypeError)


def recording_options_of(arguments: argparse.Namespace) -> options.RecordingOptions:
    return options.from_flags(arguments, options.CLI)


def add_trace_options(parser: argparse.ArgumentParser) -> None:
    """Add the options for saving and watching a new trace: -o, --force and --live."""
    add = parser.add_argument
    add(
        "-o",
        "--output",
        metavar="TRACE",
        help="the folder to save the trace in (default: a new NAME.kprof, named after the program)",
    )
    add("--force", action="store_true", help="replace an earlier trace at TRACE")
    add("--live", action="store_true", help="show the run in the terminal viewer as it happens")


def add_launch_options(parser: argparse.ArgumentParser) -> None:
    """Add all the options of `kprof run`, including the tools and the recording options."""
    add_trace_options(parser)
    parser.add_argument(
        "--repeat",
        type=positive_int,
        default=1,
        metavar="N",
        help="run the program N times, so that `kprof diff` can tell a change from noise",
    )
    add_tools(parser)
    add_recording_options(parser)


def launch_options_of(arguments: argparse.Namespace) -> LaunchOptions:
    return LaunchOptions(
        recording=recording_options_of(arguments),
        output=arguments.output,
        force=arguments.force,
        live=arguments.live,
        repeats=arguments.repeat,
        tools=arguments.tool,
        tool_args=arguments.tool_args,
    )


# The program: script.py, -m module, or -- command


def add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        help="a module to run, as with python -m, followed by its arguments",
    )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="a script, or -- and any command, followed by its arguments",
    )


def program_of(arguments: argparse.Namespace) -> Program:
    """Return the program that the arguments name. Raise `UsageError` if it cannot be run."""
    kprof_command = f"kprof {arguments.command}"
    words: list[str] = arguments.program
    if arguments.module is not None:
        words = arguments.module + words
        if not words or words[0].startswith("-"):
            raise UsageError(f"-m needs a module's name, as in `{kprof_command} -m package.main`")
        return Program([sys.executable, "-m", *words], name=words[0])

    scripts = (word for word in words[: _MAX_WORDS_BEFORE_SCRIPT + 1] if word.endswith(".py"))
    script = next(scripts, None)
    if words[:1] == ["--"] and len(words) > 1:
        words = words[1:]
        if shutil.which(words[0]):
            names = map(os.path.basename, words)
            is_python = any(re.fullmatch(_PYTHON_OR_SCRIPT, name) for name in names)
            return Program(words, words[0], is_python, script)
        if not (words[0].endswith(".py") and os.path.isfile(words[0])):
            raise UsageError(
                f"{words[0]} is not a program that can be run; check its path and permissions"
            )
    if words in ([], ["--"]):
        raise UsageError(f"give a script to run, as in `{kprof_command} script.py`")
    _check_script(words[0], kprof_command)
    return Program([sys.executable, *words], name=words[0], script=script)


def _check_script(path: str, kprof_command: str) -> None:
    """Raise `UsageError` unless `python PATH` is what the user can have meant. "-" is stdin."""
    if path.endswith(".ipynb"):  # Python would run it without an error, as one dict literal
        raise UsageError(f"{path} is a notebook; in it, use `%load_ext kprof` and `%%kprof`")
    if shutil.which(path) and not _python_can_run(path):
        raise UsageError(f"{path} is a program, not a script; use `{kprof_command} -- {path} ...`")
    if path != "-" and not os.path.exists(path):
        raise UsageError(f"{path} does not exist; for a module, use `{kprof_command} -m NAME`")


def _python_can_run(path: str) -> bool:
    """Guess from its first line whether a file is Python source or a zip application."""
    try:
        with open(path, "rb") as file:
            first_line = file.readline(200)
    except OSError:
        return False
    if first_line.startswith(b"#!"):
        return b"python" in first_line
    is_text = b"\0" not in first_line
    return is_text or first_line.startswith(b"PK")


def require_timeline(run: "Run") -> None:
    """Raise UsageError if a run has only totals, for a command that needs its events."""
    from kprof.tracefile.read.missing_timeline import has_only_totals

    if has_only_totals(run):
        raise UsageError(
            "this trace was recorded with --totals-only, so it has no timeline and no events; "
            "use `kprof report`, or record again without that flag"
        )
