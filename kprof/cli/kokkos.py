"""What `kprof run` does for programs that use Kokkos."""

import argparse
import contextlib
import mmap
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator

from kprof.cli import tools
from kprof.cli.usage import UsageError, complain
from kprof.core import kokkos
from kprof.tracefile.run import open_run

_SCRIPT_BYTES = 1 << 16
_MOST_FILES = 64


def variables(command: list[str], options: argparse.Namespace) -> dict[str, str]:
    """Return the environment that makes the command's Kokkos load kprof."""
    if options.no_auto or not kokkos.library():
        return {}
    old = kokkos.OLD_TOOLS in os.environ or any(map(_has_old_kokkos, _binaries(command)))
    return kokkos.variables(os.environ, old)


def after_run(path: str, options: argparse.Namespace) -> None:
    """Give the tools the events of the processes that had no Python to run them in."""
    if kokkos.library() and not options.tool:
        return
    run = open_run(path)
    if not (run.processes or kokkos.library()):
        complain(f"{kokkos.NO_ENGINE} programs; `kprof doctor` says more")
    native = [process for process in run.processes if process.header.meta.get("native")]
    if native and options.tool:
        from kprof.tracefile.timeline import Timeline

        timeline = Timeline(run._replace(processes=native))
        try:
            with contextlib.redirect_stdout(sys.stderr):  # where tools in a program print too
                tools.replay(options, (entry.event for entry in timeline))
        except UsageError as error:  # the report must still come
            complain(str(error))


def _binaries(command: list[str]) -> Iterator[str]:
    """Yield the compiled files that a command names, itself or in the scripts that it names."""
    words = [shutil.which(word) or word for word in command] + _paths_in(" ".join(command))
    seen: set[str] = set()
    for word in words:
        if word in seen or word == sys.executable or not os.path.isfile(word):
            continue
        seen.add(word)
        if len(seen) > _MOST_FILES:
            return
        with contextlib.suppress(OSError), open(word, "rb") as file:
            start = file.read(_SCRIPT_BYTES)
            if start.startswith(b"\x7fELF"):
                yield word
            elif start.startswith(b"#!") or word.endswith((".py", ".sh")):
                words += _paths_in(os.fsdecode(start))


def _paths_in(text: str) -> list[str]:
    return [word for word in re.findall(r"[\w./+-]+", text) if "/" in word]


def _has_old_kokkos(path: str, linked: bool = False) -> bool:
    """Only such a Kokkos gets the old variable, since it makes a new one warn, or even abort."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if data.find(kokkos.TOOLS.encode()) >= 0:
                return False
            if data.find(kokkos.OLD_TOOLS.encode()) >= 0:
                return True
            if linked or data.find(b"kokkoscore") < 0:
                return False
        command = ["ldd", os.path.abspath(path)]
        listing = subprocess.run(command, capture_output=True, timeout=60, check=False).stdout
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return False
    libraries = re.findall(rb"kokkoscore\S* => (.+) \(0x", listing)
    return any(_has_old_kokkos(os.fsdecode(library), linked=True) for library in libraries)
