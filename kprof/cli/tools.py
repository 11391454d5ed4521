"""The `--tool` flag: listeners by name, for a program that is run or a trace that is replayed."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kprof.cli.usage import UsageError
from kprof.recording import TOOLS

if TYPE_CHECKING:
    from kprof.events import Event
    from kprof.listeners._loading import Tool


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tool",
        action="append",
        default=[],
        metavar="NAME",
        help="give the events to a listener: one that `kprof doctor` lists, module:attribute "
        "or file.py:attribute (repeatable)",
    )


def variables(options: argparse.Namespace) -> dict[str, str]:
    """Check the tools, and return the environment that starts them in the program."""
    if not options.tool:
        return {}
    words = options.program[:4] if options.module is None else []  # as in `-- python -u main.py`
    scripts = [word for word in words if word.endswith(".py")]
    beside = [os.path.dirname(os.path.realpath(script)) for script in scripts[:1]]
    tools = _locate(options.tool, beside)
    _check(tools)
    return {TOOLS: json.dumps(tools)}


def replay(names: list[str], events: "Iterable[Event]") -> int:
    """Give events to tools in this process, and finalize them. Return 1 if one of them failed."""
    from kprof.core.replay import Replay
    from kprof.listeners._loading import ToolError, build, fetch

    player = Replay(passing=BrokenPipeError)
    for tool in _locate(names, []):
        try:
            player.add(build(tool, fetch(tool, sys.stdout), sys.stdout))
        except (ToolError, TypeError) as error:
            raise UsageError(str(error)) from None
    return 0 if player.play(events) else 1


def _locate(names: list[str], folders: list[str]) -> "list[Tool]":
    from kprof.listeners._loading import ToolError, locate

    try:
        return [locate(name, [*folders, os.path.realpath(".")]) for name in dict.fromkeys(names)]
    except ToolError as error:
        raise UsageError(str(error)) from None


def _check(tools: "list[Tool]") -> None:
    command = [sys.executable, "-P", "-m", "kprof.listeners._check", json.dumps(tools)]
    quiet, name = subprocess.DEVNULL, tools[0].name
    with subprocess.Popen(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet) as process:
        # Not to the pipe's end: a process that a tool has started may hold it open.
        for line in process.stdout or ():
            step, text = json.loads(line) if line.startswith(b'["') else ("", "")
            if step == "trying":
                name = text
            elif step == "done" and text:
                raise UsageError(text)
            elif step == "done":
                return
    raise UsageError(
        f"the tool {name} ended its process as it loaded (status {process.returncode})"
    )
