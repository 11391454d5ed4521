"""Programs and tools for the tests of kprof as a Kokkos tool."""

import subprocess
import sys
import textwrap
from pathlib import Path

from support.helpers import SUPPORT, TESTS

#: The first lines of a program that uses `fake_kokkos`.
IMPORT_FAKE_KOKKOS = (
    f"import os, sys; sys.path.append({str(TESTS)!r})\nfrom support.fake_kokkos import *\n"
)


def native_command(source):
    """Return a command that simulates a C++ program: with -S, Python does not import kprof.

    In `source`, `app` is a `fake_kokkos.Kokkos` that has been initialized.
    """
    source = f"{IMPORT_FAKE_KOKKOS}app = Kokkos().initialize()\n{textwrap.dedent(source)}"
    return [sys.executable, "-S", "-c", source]


def build_counter(folder, *flags):
    """Compile `counting_tool.c` into `folder`, and return the library's path."""
    path = Path(folder, f"libcount{len(flags)}.so").absolute()
    source = SUPPORT / "counting_tool.c"
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", path], check=True)
    return str(path)


def counts_in(output):
    """Return what the counting tool printed, as {(kind, name): count}."""
    lines = (line.split(" ", 3) for line in output.splitlines() if line.startswith("count "))
    return {(kind, name): int(count) for _, count, kind, name in lines}
