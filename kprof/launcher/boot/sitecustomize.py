"""Starts recording in each Python process under `kprof run`, which puts this folder on PYTHONPATH.

Importing kprof is what starts the recording. The program may start any Python interpreter, so this
file uses only old syntax, and does nothing where kprof is not installed.
"""

import os
import sys


def _import_user_sitecustomize():  # type: () -> None
    """Take this folder off `sys.path`, and import the `sitecustomize` that this file hides."""
    boot_folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != boot_folder]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        # The import system expects a module of this name to be there when this file ends.
        sys.modules.setdefault("sitecustomize", this_module)


def _is_shadowed(module, stem):  # type: (object, str) -> bool
    """Return whether `stem.py` or `stem/__init__.py` exists, and is not the file of `module`.

    It is the same file if a tool was loaded from the script's folder. The script must then share
    the tool's module.
    """
    loaded_file = os.path.realpath(getattr(module, "__file__", None) or os.devnull)
    for path in (os.path.join(stem, "__init__.py"), stem + ".py"):
        if os.path.isfile(path):
            return os.path.realpath(path) != loaded_file
    return False


def _unload_shadowed_modules(modules_before):  # type: (set[str]) -> None
    """Forget each module that kprof imported, if the script's folder has one of the same name.

    That folder is not on `sys.path` yet, so kprof got the installed module. The script must still
    get its own, as it would without kprof.
    """
    script = sys.argv[0]
    if os.path.isdir(script):
        script_folder = script
    elif os.path.isfile(script):
        script_folder = os.path.dirname(os.path.realpath(script))
    else:
        script_folder = "."
    new_modules = set(sys.modules) - modules_before
    new_packages = {name.partition(".")[0] for name in new_modules} - modules_before - {"kprof"}
    for package in new_packages:
        if _is_shadowed(sys.modules.get(package), os.path.join(script_folder, package)):
            for name in new_modules:
                if name.partition(".")[0] == package:
                    del sys.modules[name]


def _start_kprof():  # type: () -> None
    modules_before = set(sys.modules)
    try:
        # A subinterpreter runs this file too, but its process is being recorded already.
        if getattr(__import__("_thread"), "_is_main_interpreter", lambda: True)():
            __import__("kprof")
            _unload_shadowed_modules(modules_before)
    except Exception:
        pass


try:
    _import_user_sitecustomize()
finally:
    _start_kprof()
