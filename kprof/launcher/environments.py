"""Explaining a failure that comes from running the program in the wrong Python environment.

A script runs on the Python that kprof is installed in. If pipx or `uv tool` installed kprof, that
is not the Python of the active virtual or conda environment, which has the program's packages.
"""

import contextlib
import os
import shlex
import subprocess
import sys

from kprof.common.console import print_notice
from kprof.launcher.options import Program

#: The file that each installer of tools leaves in the environment that it makes for one.
_TOOL_INSTALLERS = {"pipx_metadata.json": "pipx", "uv-receipt.toml": "uv tool"}
_PRINT_IMPORTABLE = """
import importlib.util, sys
sys.path = list(filter(None, sys.path))  # without the current folder
print(*filter(importlib.util.find_spec, sys.argv[1:]))
"""
_TIMEOUT_SECONDS = 20
_MAX_LISTED_MODULES = 3


def explain_failure(program: Program) -> None:
    """Print a line of advice if the failed program should have run in the active environment.

    That is so if it imports a module that only that environment has. It is always so if kprof was
    installed as a tool, since the packages beside it are not the ones that the user chose.
    """
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if not active or program.command[0] != sys.executable or program.name == sys.executable:
        return
    python = os.path.join(active, "bin", "python")
    if not os.path.exists(python) or os.path.samefile(active, sys.prefix):
        return
    names = _imported_modules(program) | {"kprof"}
    importable = _importable(python, names)
    missing = sorted(importable - _importable(sys.executable, names))
    installers = (
        installer
        for file, installer in _TOOL_INSTALLERS.items()
        if os.path.exists(os.path.join(sys.prefix, file))
    )
    installer = next(installers, None)
    if not (missing or installer):
        return
    cause = f"the program ran in kprof's own environment, {sys.prefix}"
    if installer:
        cause += f" (made by {installer})"
    if missing:
        listed = ", ".join(missing[:_MAX_LISTED_MODULES])
        cause += f", which lacks {listed}, and not in the active one, {active}"
    else:
        cause += f", and not with the packages of the active one, {active}"
    fix = "Use" if "kprof" in importable else "Install kprof in the active environment, and use"
    print_notice(f"{cause}. {fix} `{shlex.quote(python)} -m kprof`")


def _imported_modules(program: Program) -> set[str]:
    """Return the top-level modules that the program's own files import, without running them."""
    from modulefinder import ModuleFinder

    is_module = program.command[1] == "-m"
    finder = ModuleFinder([os.curdir if is_module else os.path.dirname(program.name) or os.curdir])
    names = {program.name} if is_module else set()
    with contextlib.suppress(Exception):  # it raises whatever reading and compiling a file can
        if is_module:
            finder.import_hook(program.name, None, ["__main__"])
        elif os.path.isfile(program.name):
            finder.run_script(program.name)
    names |= finder.badmodules.keys()  # those that are not among the program's own files
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"", "__main__"}


def _importable(python: str, names: set[str]) -> set[str]:
    """Return those of the top-level modules `names` that the interpreter `python` has."""
    command = [python, "-c", _PRINT_IMPORTABLE, *names]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return set()
    return names.intersection(os.fsdecode(done.stdout).split())
