"""What the launcher is asked to do: which program to run, and how."""

from collections.abc import Sequence
from typing import NamedTuple

from kprof.core.options import RecordingOptions


class Program(NamedTuple):
    """The program to profile."""

    #: The full command line, including the Python interpreter for a script or a module.
    command: list[str]
    #: The script, module or executable as the user gave it. The default trace is named after it.
    name: str
    #: Whether the command appears to run Python, and not only compiled programs.
    is_python: bool = True
    #: The path of the Python script, if the command has one. Tools may be in its folder.
    script: str | None = None


class LaunchOptions(NamedTuple):
    """The options of `kprof run`."""

    recording: RecordingOptions
    #: The trace's path, or None for a new folder that is named after the program.
    output: str | None = None
    #: Whether to replace an earlier trace.
    force: bool = False
    #: Whether to run the viewer beside the program.
    live: bool = False
    #: How many times to run the program.
    repeats: int = 1
    #: The tools' names, in any of the forms that `--tool` accepts.
    tools: Sequence[str] = ()
    #: The arguments for Kokkos Tools libraries.
    tool_args: str | None = None
