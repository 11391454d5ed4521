"""The tools that `--tool` names: Python listeners, and Kokkos Tools libraries.

A Python process loads the tools itself, from an environment variable that this module prepares.
A C++ process cannot, so its events are replayed to the tools after the run. `kprof events --tool`
replays a whole trace in the same way.
"""

import contextlib
import glob
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from kprof.common.console import print_notice
from kprof.launcher import kokkos
from kprof.launcher.errors import LaunchError
from kprof.launcher.options import Program
from kprof.listeners.plugins.find import Tool, ToolError, locate_tool
from kprof.runtime.startup import TOOLS_VARIABLE

if TYPE_CHECKING:
    from kprof.tracefile.read.events import Entry, EventStream
    from kprof.tracefile.read.run import Process, Run


def find_tools(names: Sequence[str], script: str | None = None) -> list[Tool]:
    """Find each named tool without loading it, and drop duplicates.

    Modules are looked for beside `script`, if there is one, and then in the current folder.
    """
    folders = [os.path.realpath(".")]
    if script is not None:
        folders.insert(0, os.path.dirname(os.path.realpath(script)))
    try:
        tools = [locate_tool(name, folders) for name in names]
    except ToolError as error:
        raise LaunchError(str(error)) from None
    return list({tool.libraries or tool.name: tool for tool in tools}.values())


def argument_variables(tools: Sequence[Tool], tool_args: str | None) -> dict[str, str]:
    """Return the environment variables that pass `--tool-args` to Kokkos Tools libraries."""
    if tool_args is None:
        return {}
    if not any(tool.libraries for tool in tools):
        raise LaunchError(
            "--tool-args is for a Kokkos Tools library; add --tool path/to/libtool.so"
        )
    # A tool skips its first argument, as the program's name. Kokkos does not add that name to the
    # words of this variable, so it is added here.
    return {"KOKKOS_TOOLS_ARGS": f"kprof {tool_args}"}


def prepare(names: Sequence[str], tool_args: str | None, program: Program) -> dict[str, str]:
    """Check that the tools load, and return the variables that start them in the program.

    This may also change Kokkos's tool variables in `os.environ`.
    """
    tools = find_tools(names, program.script)
    arguments = argument_variables(tools, tool_args)
    if not tools:
        return {}
    _check(tools, arguments)
    _chain_first_library(tools, tool_args, program)
    return {TOOLS_VARIABLE: json.dumps(tools), **arguments}


def _check(tools: Sequence[Tool], variables: dict[str, str]) -> None:
    """Give the tools a trial start, which leaves no file behind. Raise `LaunchError` if one fails.

    Many tools create their output file as they start, so the trial is in a temporary folder.
    """
    try:
        with tempfile.TemporaryDirectory(
            prefix="kprof-tool-", ignore_cleanup_errors=True
        ) as folder:
            _check_in_subprocess(tools, variables, folder)
    except (LaunchError, OSError):  # a tool may need to read a file in the current folder
        _check_in_subprocess(tools, variables, os.curdir)


def _check_in_subprocess(tools: Sequence[Tool], variables: dict[str, str], folder: str) -> None:
    """Load the tools in another process, since one may crash. It works in `folder`."""
    from kprof.listeners.plugins.check import is_named_after

    command = [sys.executable, "-P", "-m", "kprof.listeners.plugins.check"]
    earlier_files = set(glob.glob("*", root_dir=folder))
    with subprocess.Popen(
        [*command, json.dumps(tools), folder],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | variables,
    ) as checker:
        error = _read_outcome(checker, tools[0].name)
    for name in set(glob.glob("*", root_dir=folder)) - earlier_files:
        if is_named_after(name, checker.pid):  # other new files may be another program's
            with contextlib.suppress(OSError):
                os.remove(os.path.join(folder, name))
    if error:
        raise LaunchError(error)


def _read_outcome(checker: "subprocess.Popen[bytes]", current_name: str) -> str:
    """Return the error that the checking process reports, or "" if the tools loaded."""
    assert checker.stdout is not None
    # Stop at "done", because a process that a tool has started may keep the pipe open.
    for line in checker.stdout:
        if not line.startswith(b'["'):  # a tool printed this line
            continue
        step, text = json.loads(line)
        if step == "trying":
            current_name = text
        elif step == "done":
            return str(text)
    return f"the tool {current_name} ended its process as it loaded (status {checker.wait()})"


def _chain_first_library(tools: Sequence[Tool], tool_args: str | None, program: Program) -> None:
    """Make a C++ program call the first Kokkos Tools library directly, after kprof's own.

    That library then measures real times, which a replay cannot give it. Each C++ process saves
    in its trace which library it called, and its events are replayed only to the other tools.
    A Python process passes events to every tool itself, so it removes the library from the chain
    again, for its children too.
    """
    from kprof.listeners.plugins import chain

    libraries = [tool.libraries for tool in tools if tool.libraries]
    chain.remove_from_chain(libraries)
    if not libraries or program.is_python:
        return
    usage = kokkos.inspect_command(program.command)
    if usage.conflict:
        return
    chain.add_to_chain(libraries[0])
    if usage.is_old and tool_args is not None:
        print_notice(
            "an old Kokkos ignores --tool-args; give the program --kokkos-tools-args instead"
        )


def replay(stream: "EventStream", entries: "Iterable[Entry]", tools: Sequence[Tool]) -> bool:
    """Load the tools in this process, pass them the events of `entries`, and finalize them.

    `entries` come from `stream`, which has not started yet. Return False if a tool failed while
    it handled the events.
    """
    from kprof.core.replay import Replay
    from kprof.listeners.plugins.load import build_listener, import_tool

    player = Replay(propagate=BrokenPipeError)
    for tool in tools:
        try:
            player.add(build_listener(tool, import_tool(tool, sys.stdout), sys.stdout))
        except (ToolError, TypeError) as error:
            raise LaunchError(str(error)) from None
    stream.with_edges = player.wants_edges
    return player.play(entry.event for entry in entries)


def _called_library(process: "Process") -> str | None:
    """Return the Kokkos Tools library that a process without Python called directly, if any."""
    from kprof.tracefile.layout import KOKKOS_NEXT_TOOL
    from kprof.tracefile.read.reader import Reader

    if library := process.header.meta.get("next_tool"):
        return str(library)
    # NVTX can start the recording before Kokkos loads the library. A later record then names it.
    reader = Reader(process, samples_apart=True, from_totals=True)
    for _ in reader.batches():
        if KOKKOS_NEXT_TOOL in reader.metadata:
            break
    return reader.metadata.get(KOKKOS_NEXT_TOOL)


def replay_native_processes(run: "Run", names: Sequence[str], tool_args: str | None) -> None:
    """Replay to the tools the events of the processes that had no Python to load them in.

    An error is printed, not raised, because the report must still follow.
    """
    from kprof.tracefile.read.events import EventStream

    # For each such process, by index: the library that it called directly, if any.
    called_library = {
        index: _called_library(process)
        for index, process in enumerate(run.processes)
        if process.header.meta.get("native")
    }
    if not called_library:
        return
    try:
        tools = find_tools(names)
        os.environ.update(argument_variables(tools, tool_args))
        # Tools that missed the same processes share one pass over the events.
        tools_by_missed: dict[tuple[int, ...], list[Tool]] = {}
        for tool in tools:
            library = tool.libraries.partition(";")[0]
            missed = tuple(index for index, called in called_library.items() if called != library)
            if missed:
                tools_by_missed.setdefault(missed, []).append(tool)
        with contextlib.redirect_stdout(sys.stderr):  # tools inside a program print to stderr too
            for missed, group in tools_by_missed.items():
                timeline = EventStream(run._replace(processes=[run.processes[i] for i in missed]))
                replay(timeline, timeline, group)
                for notice in timeline.folding_notices:
                    print_notice(f"--tool missed some events of the C++ program. {notice}")
    except LaunchError as error:
        print_notice(str(error))
