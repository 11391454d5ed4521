"""Offering libkprof to Kokkos, which loads its tool, once, from a variable."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kprof.core.backend import engine
from kprof.core.notices import notify
from kprof.tracefile.directory import host

if TYPE_CHECKING:
    from kprof.core.sinks import RecordingOptions

TOOLS = "KOKKOS_TOOLS_LIBS"
# Old Kokkos reads only this. New Kokkos warns of it, and aborts if the two differ.
OLD_TOOLS = "KOKKOS_PROFILE_LIBRARY"
#: Tells a child with no Python in it which recordings to join. `standalone.c` reads it.
RECORDINGS = "_KPROF_NATIVE"
#: Set by `kprof run` for a program that chooses its own tool in a way that ours would clash with.
HANDS_OFF = "_KPROF_NO_KOKKOS"
NO_ENGINE = "the Python engine cannot record Kokkos"

_NAME = "libkprof.so"
_HAS_RUN = ("_ZN6Kokkos14is_initializedEv", "_ZN6Kokkos12is_finalizedEv")

_lock = threading.RLock()
_wanted_by: set[str] = set()
_changes: dict[str, tuple[str | None, str]] = {}  # each variable's old value, and ours
_noticed = False


def library() -> str | None:
    """Return the path of the engine's library, if it has one that Kokkos can load."""
    if engine.NAME != "c":
        return None
    path = os.path.join(os.path.dirname(os.path.abspath(engine.__file__)), _NAME)
    return path if os.path.isfile(path) and ";" not in path else None


def is_kprof(tool: str) -> bool:
    return os.path.basename(tool) == _NAME


def other_tools(environment: Mapping[str, str]) -> list[str]:
    listed = (environment.get(TOOLS) or environment.get(OLD_TOOLS, "")).split(";")
    return [tool for tool in listed if tool and not is_kprof(tool)]


def variables(environment: Mapping[str, str], old: bool = False) -> dict[str, str]:
    """Return what makes Kokkos load kprof, before the tools that `environment` names already."""
    if HANDS_OFF in environment or not (path := library()):
        return {}
    names = [TOOLS, OLD_TOOLS] if old or OLD_TOOLS in environment else [TOOLS]
    return dict.fromkeys(names, ";".join([path, *other_tools(environment)]))


def offer(reason: str, wanted: bool) -> None:
    """Keep the variables set for as long as there is any reason to."""
    with _lock:
        if wanted and not _wanted_by:
            # Empty, it still keeps a child from complaining that it has nowhere to record.
            quiet = {} if RECORDINGS in os.environ else {RECORDINGS: ""}
            for name, value in (variables(os.environ) | quiet).items():
                _change(name, value)
        (_wanted_by.add if wanted else _wanted_by.discard)(reason)
        while _changes and not _wanted_by:
            name, (before, ours) = _changes.popitem()
            if os.environ.get(name) != ours:
                continue  # the program has set its own
            if before is None:
                del os.environ[name]
            else:
                os.environ[name] = before


def pass_on(targets: "Sequence[RecordingOptions]", paused: bool) -> None:
    """Make the environment fit the recordings that are open, for Kokkos here and in children."""
    offer("recordings", any(target.auto for target in targets))
    words: list[object] = [int(paused), *host.rank_and_size()]
    for target in (target for target in targets if target.auto):
        paths = (f"{len(os.fsencode(path))}:{path}" for path in (target.folder, target.stage))
        words += [target.max_size, target.claim, target.token, *paths]
    text = " ".join("-1" if word is None else str(word) for word in words)
    with _lock:
        if _wanted_by:
            _change(RECORDINGS, text if "recordings" in _wanted_by else "")


def _change(name: str, value: str) -> None:
    before = _changes[name][0] if name in _changes else os.environ.get(name)
    _changes[name] = before, value
    os.environ[name] = value


def notice_if_missed() -> None:
    """Say, once, if Kokkos has run in this process without kprof."""
    global _noticed
    if _noticed or HANDS_OFF in os.environ or engine.kokkos_connected() or not _has_run():
        return
    _noticed = True
    if path := library():
        notify(
            "Kokkos's kernels are not in this trace: it started before the recording, or with "
            f"another tool. Use `kprof run`, or start Python with {TOOLS}={path} "
            f"({OLD_TOOLS} for an old Kokkos)"
        )
    else:
        notify(f"{NO_ENGINE}, so its kernels are not in this trace; `kprof doctor` says more")


def _has_run() -> bool:
    """Ask the loaded libraries that are named after Kokkos. Others are not worth the time."""
    try:
        with open("/proc/self/maps", "rb") as file:
            maps = file.read()
    except OSError:
        return False
    if b"kokkos" not in maps.lower():
        return False
    paths = {os.fsdecode(line[line.find(b"/") :]) for line in maps.splitlines() if b".so" in line}
    for path in (path for path in paths if "kokkos" in os.path.basename(path).lower()):
        try:
            import ctypes

            loaded = ctypes.CDLL(path, os.RTLD_NOLOAD)
        except (ImportError, OSError):
            continue
        ask = ctypes.CFUNCTYPE(ctypes.c_bool)
        if any(hasattr(loaded, name) and ask((name, loaded))() for name in _HAS_RUN):
            return True
    return False


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
