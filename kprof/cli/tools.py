"""The `--tool` flag: listeners by name, for a program that is run or a trace that is replayed."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kprof.cli.usage import UsageError, complain
from kprof.launcher.kokkos_detect import survey
from kprof.runtime.startup import TOOLS

if TYPE_CHECKING:
    from kprof.events import Event
    from kprof.listeners.plugins.find import Tool


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tool",
        action="append",
        default=[],
        metavar="NAME",
        help="give the events to a listener: one that `kprof doctor` lists, module:attribute, "
        "file.py:attribute, or a Kokkos Tools library such as ./libtool.so (repeatable)",
    )
    parser.add_argument(
        "--tool-args",
        metavar="WORDS",
        help="arguments for Kokkos Tools libraries, as in --tool-args='-v 10'",
    )


def variables(options: argparse.Namespace) -> dict[str, str]:
    """Check the tools, and return the environment that starts them in the program."""
    words = options.program[:4] if options.module is None else []  # as in `-- python -u main.py`
    scripts = [word for word in words if word.endswith(".py")]
    beside = [os.path.dirname(os.path.realpath(script)) for script in scripts[:1]]
    tools = _locate(options.tool, beside) if options.tool else []
    arguments = _arguments(options, tools)
    if not tools:
        return {}
    _check(tools, arguments)
    _chain_first(tools, options)
    return {TOOLS: json.dumps(tools), **arguments}


def located(options: argparse.Namespace) -> "list[Tool]":
    return _locate(options.tool, []) if options.tool else []


def replay(
    options: argparse.Namespace, events: "Iterable[Event]", only: "list[Tool] | None" = None
) -> int:
    """Give events to tools in this process, and finalize them. Return 1 if one of them failed."""
    from kprof.core.replay import Replay
    from kprof.listeners.plugins.find import ToolError
    from kprof.listeners.plugins.load import build, fetch

    player = Replay(passing=BrokenPipeError)
    tools = located(options)
    os.environ.update(_arguments(options, tools))
    for tool in only or tools:
        try:
            player.add(build(tool, fetch(tool, sys.stdout), sys.stdout))
        except (ToolError, TypeError) as error:
            raise UsageError(str(error)) from None
    return 0 if player.play(events) else 1


def _chain_first(tools: "list[Tool]", options: argparse.Namespace) -> None:
    """Let a C++ program's Kokkos call the first library, whose times are then true.

    A Python process takes it out of the chain again, for its children too. Each C++ process
    notes the tool that it called, and the others are replayed to the library afterwards.
    """
    from kprof.listeners.plugins import chain

    libraries = [tool for tool in tools if tool.libraries]
    chain.leave([tool.libraries for tool in libraries])
    words = [os.path.basename(word) for word in options.program]
    is_python = options.module is not None or words[:1] != ["--"]
    is_python |= any(re.fullmatch(r"python[\d.]*|.*\.py", word) for word in words)
    if not libraries or is_python or (found := survey(options.program[1:])).clash:
        return
    chain.join(libraries[0].libraries)
    if found.is_old and options.tool_args is not None:
        complain("an old Kokkos ignores --tool-args; give the program --kokkos-tools-args instead")


def _locate(names: list[str], folders: list[str]) -> "list[Tool]":
    from kprof.listeners.plugins.find import ToolError, locate

    try:
        tools = [locate(name, [*folders, os.path.realpath(".")]) for name in names]
    except ToolError as error:
        raise UsageError(str(error)) from None
    return list({tool.libraries or tool.name: tool for tool in tools}.values())


def _arguments(options: argparse.Namespace, tools: "list[Tool]") -> dict[str, str]:
    if options.tool_args is None:
        return {}
    if not any(tool.libraries for tool in tools):
        raise UsageError("--tool-args is for a Kokkos Tools library; add --tool path/to/libtool.so")
    # Tools skip the first word as the program's name, and Kokkos puts none before this variable.
    return {"KOKKOS_TOOLS_ARGS": f"kprof {options.tool_args}"}


def _check(tools: "list[Tool]", variables: dict[str, str]) -> None:
    command = [sys.executable, "-P", "-m", "kprof.listeners.plugins.check", json.dumps(tools)]
    quiet, name = subprocess.DEVNULL, tools[0].name
    with subprocess.Popen(
        command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, env=os.environ | variables
    ) as process:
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
