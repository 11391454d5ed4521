"""Telling the sampler which files are the program's own, and which are libraries.

Each rule has the prefix of a path, and the longest prefix that matches decides. A file that matches
none is the program's own, unless it is in a `site-packages` folder. Set the rules before the
sampler starts, since it classifies each function only once.
"""

import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import FrameType

from kprof.common.files import PACKAGE_DIRECTORY, PICKLED_FILE
from kprof.core.backend import engine

#: The path of the package that `python -m` runs. Workers inherit it, as their commands differ.
_MAIN_PACKAGE_VARIABLE = "_KPROF_MAIN_PACKAGE"
#: Names in angle brackets are those of generated code, except for these, which users type.
_TYPED_CODE = ("<stdin>", "<python-input-", "<ipython-input-")
_RUNNER_PACKAGES = ("IPython", "ipykernel")
_RUNNER_COMMANDS = ("ipython", "ipython3", "dask", "dask-worker", "dask-cuda-worker")


def set_folder_rules(worker: bool) -> None:
    """Set the rules for the standard library, kprof, generated code and `python -m`."""
    is_own = {
        "<": False,
        **dict.fromkeys(_TYPED_CODE, True),
        PICKLED_FILE: True,  # a function that reached a worker by value, through cloudpickle
        "<string>": not worker and sys.argv[:1] == ["-c"],
        os.path.join(os.path.dirname(os.__file__), ""): False,
        os.path.join(PACKAGE_DIRECTORY, ""): False,
        os.path.join(PACKAGE_DIRECTORY, "workloads", ""): True,
    }
    if not worker and (package := _main_package()):
        os.environ[_MAIN_PACKAGE_VARIABLE] = package
    if package := os.environ.get(_MAIN_PACKAGE_VARIABLE):
        is_own[package] = True
    for prefix, value in is_own.items():
        engine.set_own_files(os.fsencode(prefix), value)


def _main_package() -> str | None:
    """Return the folder of the package that `python -m` runs, or the file if it is one module."""
    if sys.argv[:1] == ["-m"]:  # Python is still starting, and has not found the module yet
        name = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    else:
        name = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "")
    top_level = name.partition(".")[0]
    # A notebook's kernel is also run with -m, but it is not the program.
    if top_level in ("", "kprof", "IPython", "ipykernel", "ipykernel_launcher"):
        return None
    spec = PathFinder.find_spec(top_level)
    if spec is None:
        return None
    folders = list(spec.submodule_search_locations or ())
    return os.path.join(folders[0], "") if folders else spec.origin


def set_runner_rules() -> None:
    """Mark the shell or the Dask worker that is running the program, if any, as a library.

    Its script, and sometimes its package, is outside `site-packages`. The script's one line would
    otherwise get all the time of the shell or the worker.
    """
    for prefix in _runner_files():
        engine.set_own_files(os.fsencode(prefix), False)


def _runner_files() -> Iterator[str]:
    """Yield the folders and scripts of the shell or worker that is running the program, if any."""
    for module in filter(None, map(sys.modules.get, _RUNNER_PACKAGES)):
        for folder in getattr(module, "__path__", ()):
            yield os.path.join(folder, "")
    for frame in running_frames():
        if os.path.basename(frame.f_code.co_filename) in _RUNNER_COMMANDS:
            yield frame.f_code.co_filename


def running_frames() -> Iterator[FrameType]:
    """Yield the Python frames of all threads."""
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame is not None:
            yield frame
            frame = frame.f_back
