"""What `kprof run` does for programs that use Kokkos."""

import argparse
import contextlib
import os
import sys
from typing import TYPE_CHECKING

from kprof.cli import tools
from kprof.cli.usage import UsageError, complain
from kprof.core import kokkos
from kprof.launcher.kokkos_detect import survey
from kprof.tracefile.read.run import Run, open_run

if TYPE_CHECKING:
    from kprof.listeners.plugins.find import Tool


def variables(command: list[str], options: argparse.Namespace) -> dict[str, str]:
    """Return the environment that makes the command's Kokkos load kprof."""
    if options.no_auto or not kokkos.library():
        return {}
    found = survey(command)
    if found.clash:
        complain(
            f"not adding kprof to Kokkos's tools: the program gives {found.clash} a value, and "
            f"Kokkos aborts on a second. To use both, set {kokkos.TOOLS} before `kprof run` instead"
        )
        return {kokkos.HANDS_OFF: "1"}
    return kokkos.variables(os.environ, found.is_old)


def after_run(path: str, options: argparse.Namespace) -> None:
    """Give the tools the events of the processes that had no Python to run them in."""
    if kokkos.library() and not options.tool:
        return
    run = open_run(path)
    if not (run.processes or kokkos.library()):
        complain(f"{kokkos.NO_ENGINE} programs; `kprof doctor` says more")
    if any(process.header.meta.get("native") for process in run.processes):
        try:
            with contextlib.redirect_stdout(sys.stderr):  # where tools in a program print too
                _replay(run, options)
        except UsageError as error:  # the report must still come
            complain(str(error))


def _replay(run: Run, options: argparse.Namespace) -> None:
    from kprof.tracefile.read.events import Timeline

    groups: dict[tuple[int, ...], list[Tool]] = {}
    for tool in tools.located(options):
        first = tool.libraries.partition(";")[0]
        missed = (
            index
            for index, process in enumerate(run.processes)
            if process.header.meta.get("native") and process.header.meta.get("next_tool") != first
        )
        groups.setdefault(tuple(missed), []).append(tool)
    for indices, group in groups.items():
        if indices:
            timeline = Timeline(run._replace(processes=[run.processes[at] for at in indices]))
            tools.replay(options, (entry.event for entry in timeline), group)
