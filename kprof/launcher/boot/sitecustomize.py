"""Starts recording in each Python process under `kprof run`, which puts this folder on PYTHONPATH.

Any interpreter may run this, so it keeps to old syntax, and is silent where kprof is missing.
"""

import os
import sys


def _run_the_users_own():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # the import system expects to find one


def _is_another_module(stem, module):  # type: (str, object) -> bool
    """A tool may come from the script's folder, and the script must then share its module."""
    loaded = os.path.realpath(getattr(module, "__file__", None) or os.devnull)
    files = [
        path for path in (os.path.join(stem, "__init__.py"), stem + ".py") if os.path.isfile(path)
    ]
    return bool(files) and os.path.realpath(files[0]) != loaded


def _start_kprof():  # type: () -> None
    before = set(sys.modules)
    try:
        __import__("kprof")

        # The script's folder is not on the path yet. If it has a module named like one that kprof
        # has just loaded, the script must still get its own.
        script = sys.argv[0]
        folder = os.path.dirname(os.path.realpath(script)) if os.path.isfile(script) else "."
        loaded = set(sys.modules) - before
        for top in {name.partition(".")[0] for name in loaded} - before - {"kprof"}:
            stem = os.path.join(script if os.path.isdir(script) else folder, top)
            if _is_another_module(stem, sys.modules.get(top)):
                for name in loaded:
                    if name.partition(".")[0] == top:
                        del sys.modules[name]
    except Exception:
        pass


try:
    _run_the_users_own()
finally:
    _start_kprof()
