"""Setting the environment so that Kokkos loads libkprof.so as its tool.

Kokkos reads the variable once, when it initialises, in this process or in a child.
"""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kprof.common.console import notify
from kprof.common.forks import fork_safe_lock
from kprof.core.backend import engine
from kprof.core.options import RecordingOptions
from kprof.tracefile.directory import host

#: The variable that lists Kokkos's tools, separated by semicolons.
TOOLS_VARIABLE = "KOKKOS_TOOLS_LIBS"
#: Its earlier name. Old Kokkos reads only this; new Kokkos warns, and aborts if the two differ.
OLD_TOOLS_VARIABLE = "KOKKOS_PROFILE_LIBRARY"
#: Lists the recordings for a child without Python. _native/lib/kokkos/standalone.c reads it.
RECORDINGS = "_KPROF_NATIVE"
#: The patterns of `--only` and `--exclude`, for each of those recordings.
PATTERNS = "_KPROF_NATIVE_PATTERNS"
#: Set by `kprof run` if the program's own choice of tool conflicts with `TOOLS_VARIABLE`.
DISABLED_VARIABLE = "_KPROF_NO_KOKKOS"
NO_ENGINE = "the Python engine cannot record Kokkos"

_LIBRARY_NAME = "libkprof.so"
# The mangled names of Kokkos::is_initialized and Kokkos::is_finalized.
_STATE_FUNCTIONS = ("_ZN6Kokkos14is_initializedEv", "_ZN6Kokkos12is_finalizedEv")


class _Override(NamedTuple):
    """An environment variable that kprof has set."""

    original: str | None
    value: str


_lock = fork_safe_lock()
_users: set[str] = set()  # what needs Kokkos's events now: "recordings", "listeners" or both
_overrides: dict[str, _Override] = {}
_has_notified = False


def library() -> str | None:
    """Return the path of the engine's library, if it has one that Kokkos can load."""
    if engine.NAME != "c":
        return None
    path = os.path.join(os.path.dirname(os.path.abspath(engine.__file__)), _LIBRARY_NAME)
    return path if os.path.isfile(path) and ";" not in path else None


def is_kprof(tool: str) -> bool:
    """Return whether the path `tool` names kprof's library, from any installation."""
    return os.path.basename(tool) == _LIBRARY_NAME


def other_tools(environment: Mapping[str, str]) -> list[str]:
    """Return the paths of the tools, other than kprof, that `environment` tells Kokkos to load."""
    tools = (environment.get(TOOLS_VARIABLE) or environment.get(OLD_TOOLS_VARIABLE, "")).split(";")
    return [tool for tool in tools if tool and not is_kprof(tool)]


def variables(environment: Mapping[str, str], old: bool = False) -> dict[str, str]:
    """Return the variables that make Kokkos load kprof, followed by the tools in `environment`.

    `old` says that the program's Kokkos reads only `OLD_TOOLS_VARIABLE`.
    """
    path = library()
    if DISABLED_VARIABLE in environment or not path:
        return {}
    names = (
        [TOOLS_VARIABLE, OLD_TOOLS_VARIABLE]
        if old or OLD_TOOLS_VARIABLE in environment
        else [TOOLS_VARIABLE]
    )
    return dict.fromkeys(names, ";".join([path, *other_tools(environment)]))


def set_wanted(user: str, wanted: bool) -> None:
    """Say whether `user` wants Kokkos's events. The variables stay set while any user does."""
    with _lock:
        if wanted:
            if not _users:
                _set_variables()
            _users.add(user)
        else:
            _users.discard(user)
            if not _users:
                _restore_variables()


def _set_variables() -> None:
    for name, value in variables(os.environ).items():
        _override(name, value)
    if RECORDINGS not in os.environ:
        _override(RECORDINGS, "")  # without it, a child complains that it has nowhere to record


def _override(name: str, value: str) -> None:
    original = _overrides[name].original if name in _overrides else os.environ.get(name)
    _overrides[name] = _Override(original, value)
    os.environ[name] = value


def _restore_variables() -> None:
    while _overrides:
        name, override = _overrides.popitem()
        if os.environ.get(name) != override.value:
            continue  # the program has changed it since, so its value stays
        if override.original is None:
            del os.environ[name]
        else:
            os.environ[name] = override.original


def export_recordings(recordings: Sequence[RecordingOptions], paused: bool) -> None:
    """Update the environment for Kokkos, here and in children, to match the open recordings.

    `RECORDINGS` gets "PAUSED RANK SIZE", and then "MAX_SIZE CLAIM TOKEN FOLDER STAGE" for each
    recording with `auto`. A missing number is -1, and a path is written "BYTES:PATH". Then may come
    the word "rates" and each recording's sampling rate, or 0 if it has no lines, and the word
    "totals" and for each a 1 if it keeps only totals. Older versions stop reading at those words.

    `PATTERNS` gets two texts for each recording, written like the paths: its patterns for `--only`
    and for `--exclude`, one on each line.
    """
    automatic = [options for options in recordings if options.auto]
    set_wanted("recordings", bool(automatic))
    fields: list[object] = [int(paused), *host.rank_and_size()]
    for options in automatic:
        paths = map(_with_length, (options.folder, options.stage))
        fields += [options.max_size, options.claim, options.token, *paths]
    if any(options.lines for options in automatic):
        fields += ["rates", *(options.rate if options.lines else 0 for options in automatic)]
    if any(options.totals_only for options in automatic):
        fields += ["totals", *(int(options.totals_only) for options in automatic)]
    text = " ".join("-1" if field is None else str(field) for field in fields)
    with _lock:
        if _users:
            _override(RECORDINGS, text if "recordings" in _users else "")
            pattern_lists = [each for options in automatic for each in options.selection]
            if any(pattern_lists) or PATTERNS in os.environ:
                _override(PATTERNS, " ".join(_with_length("\n".join(p)) for p in pattern_lists))


def _with_length(text: str) -> str:
    return f"{len(os.fsencode(text))}:{text}"


def notify_if_unrecorded() -> None:
    """Print a notice, once, if Kokkos has run in this process without loading kprof."""
    global _has_notified
    if (
        _has_notified
        or DISABLED_VARIABLE in os.environ
        or engine.kokkos_connected()
        or not _has_run()
    ):
        return
    _has_notified = True
    if path := library():
        notify(
            "Kokkos's kernels are not in this trace: it started before the recording, or with "
            f"another tool. Use `kprof run`, or start Python with {TOOLS_VARIABLE}={path} "
            f"({OLD_TOOLS_VARIABLE} for an old Kokkos)"
        )
    else:
        notify(f"{NO_ENGINE}, so its kernels are not in this trace; `kprof doctor` says more")


def _has_run() -> bool:
    """Return whether Kokkos has been initialised in this process.

    To stay fast, this checks only the loaded libraries that have "kokkos" in their names.
    """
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
        prototype = ctypes.CFUNCTYPE(ctypes.c_bool)
        if any(hasattr(loaded, name) and prototype((name, loaded))() for name in _STATE_FUNCTIONS):
            return True
    return False
