"""Listing what a trace folder holds, and removing only the files that kprof wrote.

Whoever starts a run writes a manifest: `run.json`, or `run-RANK.json` for each rank of a job. A
draft is a file that is being written under a temporary name, and will be renamed when complete.
"""

import contextlib
import json
import os
import re
from typing import Any, NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile import pauses
from kprof.tracefile.directory import finished, staging
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import NewerFormatError, describe_failure_marker, get_typed, read_header

_MANIFEST = re.compile(r"run(-\d+)?\.json")
_DRAFT = re.compile(r"(.*\.kpt|run(-\d+)?\.json|local-\w+\.json)\.new")
_OUTPUT = re.compile(r"output-[0-9a-f]{8}\.log")
_TOKEN = re.compile(r"[0-9A-Za-z]{1,64}")
REPEAT_NAME = re.compile(r"repeat-([1-9][0-9]{0,8})")
_MAX_MANIFEST_BYTES = 1 << 24
# Prefixes of the empty files through which ranks coordinate; see ranks.py.
JOB_MARKER = ".job-"
REPORT_MARKER = ".reported-"
_HARMLESS_HIDDEN_PREFIXES = (
    ".DS_Store",
    ".calibration-",
    staging.DRAFT_PREFIX,
    JOB_MARKER,
    REPORT_MARKER,
    fmt.PAUSE_MARKER_PREFIX,
)


class Contents(NamedTuple):
    """What a trace folder holds."""

    files: list[str]  # the paths of the trace files, including those in accessible staging folders
    manifests: dict[str, dict[str, Any]]  # by path
    others: list[str]  # the names of all other entries, except hidden, draft and shared files
    repeats: dict[int, str]  # the paths of the repeats' folders, by number
    stages: tuple[staging.StagingFolder, ...] = ()  # the staging folders that are not yet gathered


def scan(folder: str) -> Contents:
    """List and classify the entries of `folder`. Raises `TraceError` if it cannot be read."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise TraceError(f"cannot read {folder}: {error.strerror}") from None
    contents = Contents([], {}, [], {})
    stages = []
    for name in names:
        path = os.path.join(folder, name)
        if name.startswith(".") or _DRAFT.fullmatch(name) or is_shared_file(name):
            continue
        repeat = REPEAT_NAME.fullmatch(name)
        if repeat and os.path.isdir(path) and not os.path.islink(path):
            contents.repeats[int(repeat[1])] = path
        elif os.path.isfile(path) and is_manifest(name) and (manifest := read_manifest(path)):
            contents.manifests[path] = manifest
        elif name.endswith(fmt.SUFFIX) and os.path.isfile(path):
            contents.files.append(path)
        elif stage := staging.read_pointer(path):
            stages.append(stage)
        elif os.path.lexists(path):  # if not, another rank has just removed it
            contents.others.append(name)
    gathered = set(names)
    for stage in stages:
        contents.files.extend(p for p in stage.files() if os.path.basename(p) not in gathered)
    # A folder that is named like a repeat, but that no manifest accounts for, is the user's.
    planned = planned_repeats(contents)
    for number in [number for number in contents.repeats if number > planned]:
        contents.others.append(os.path.basename(contents.repeats.pop(number)))
    return contents._replace(repeats=dict(sorted(contents.repeats.items())), stages=tuple(stages))


def planned_repeats(contents: Contents) -> int:
    """Return the number of repeats that the manifests announce, or 0 for an ordinary trace."""
    counts = (get_typed(manifest, "repeats", int) or 0 for manifest in contents.manifests.values())
    return max(counts, default=0)


def is_manifest(name: str) -> bool:
    return bool(_MANIFEST.fullmatch(name))


def is_shared_file(name: str) -> bool:
    """Whether a file is for the whole run: one that finishing adds, or one of `kprof pause`."""
    return name in finished.NAMES or bool(re.fullmatch(pauses.FILE_NAME, name))


def output_path_of(path: str, manifest: dict[str, Any]) -> str | None:
    """Return the path of the program's saved output, if the manifest at `path` names one."""
    name = get_typed(manifest, "output", str) or ""
    return os.path.join(os.path.dirname(path), name) if _OUTPUT.fullmatch(name) else None


def check_version(path: str, manifest: dict[str, Any]) -> None:
    """Raise `NewerFormatError` if the manifest at `path` has another format version."""
    if manifest["kprof_format"] != fmt.VERSION:
        raise NewerFormatError(path, manifest["kprof_format"])


def create(folder: str) -> None:
    """Create `folder` unless it exists. Raises `TraceError` if that is not possible."""
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise TraceError(f"{folder} exists and is not a trace folder; choose another path")
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except OSError as error:
        raise TraceError(f"cannot create {folder}: {error.strerror}; choose another path") from None


def prepare(folder: str, trusted: bool = False) -> Contents:
    """Create `folder` if necessary, and return its contents.

    Raises `TraceError` if the folder holds other files and no trace. `trusted` skips that check,
    for a folder that is certainly kprof's, where such files are what the user put beside an earlier
    trace.
    """
    create(folder)
    contents = scan(folder)
    trace_files = [path for path in contents.files if has_magic(path)]
    if not (trusted or trace_files or contents.manifests or contents.stages):
        foreign = contents.others + contents.files
        hidden = [name for name in os.listdir(folder) if name.startswith(".")]
        if foreign or any(not name.startswith(_HARMLESS_HIDDEN_PREFIXES) for name in hidden):
            raise TraceError(f"{folder} has other files and is not a trace; choose another path")
    return contents._replace(files=trace_files)


def remove_repeats(contents: Contents) -> None:
    """Remove what kprof wrote in each repeat's folder, and the folder if that was all."""
    for path in contents.repeats.values():
        with contextlib.suppress(TraceError):  # another rank removed it first
            repeat = scan(path)
            pointers = (stage.pointer for stage in repeat.stages)
            remove([*filter(has_magic, repeat.files), *repeat.manifests, *pointers], repeat)
        remove_shared_files(path)
        with contextlib.suppress(OSError):
            os.rmdir(path)


def remove_shared_files(folder: str) -> None:
    """Remove from `folder` the files that finishing and `kprof pause` added."""
    names: list[str] = []
    with contextlib.suppress(OSError):
        names = os.listdir(folder)
    for name in filter(is_shared_file, names):
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, name))


def claims_in(contents: Contents) -> dict[str, int | None]:
    """Return the rank that created each trace file, manifest and pointer file, by path."""
    claims = {path: claim_of(path) for path in contents.files}
    claims |= {path: get_typed(data, "claim", int) for path, data in contents.manifests.items()}
    return claims | {stage.pointer: stage.claim for stage in contents.stages}


def remove(paths: list[str], contents: Contents, keep: str = "") -> None:
    """Remove trace files, manifests and pointer files, except for the path `keep`.

    This also removes their saved output, their saved samples and their staging folders.
    """
    outputs = (output_path_of(path, contents.manifests.get(path, {})) for path in paths)
    # A copy of the trace may share these folders, so only `StagingFolder.discard` removes files
    # in them.
    staging_folders = {stage.path for stage in contents.stages}
    for path in [*filter(None, outputs), *filter(None, map(_samples_path_of, paths)), *paths]:
        with contextlib.suppress(FileNotFoundError):  # another rank removed it first
            if path != keep and os.path.dirname(path) not in staging_folders:
                os.unlink(path)  # never truncate: its writer may still have it mapped
    for stage in contents.stages:
        if stage.pointer in paths:
            stage.discard()


def remove_markers(folder: str, *prefixes: str) -> None:
    """Remove the files in `folder` whose names start with any of `prefixes`."""
    for name in os.listdir(folder):
        if name.startswith(prefixes):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(folder, name))


def _samples_path_of(path: str) -> str | None:
    """Return where the process that wrote this file would have saved its samples."""
    with contextlib.suppress(TraceError):
        return session_path(os.path.dirname(path), get_typed(read_header(path).meta, "token", str))
    return None


def session_path(folder: str, token: str | None) -> str | None:
    """Return the path of a recording's pyinstrument session, or None if `token` is not valid."""
    is_valid = _TOKEN.fullmatch(token or "")
    return os.path.join(folder, fmt.SESSION_NAME.format(token)) if is_valid else None


def read_manifest(path: str) -> dict[str, Any] | None:
    """Return the manifest at `path`, or None if the file is unreadable or is not a manifest."""
    try:
        with open(path, "rb") as file:
            data = json.loads(file.read(_MAX_MANIFEST_BYTES))
    except (OSError, ValueError, RecursionError):
        return None
    return data if isinstance(data, dict) and "kprof_format" in data else None


def has_magic(path: str) -> bool:
    """Whether the file starts with a trace file's magic number, or stands for one not created."""
    try:
        with open(path, "rb") as file:
            start = file.read(len(fmt.MAGIC))
        return start == fmt.MAGIC if start else bool(describe_failure_marker(path))
    except OSError:
        return False


def claim_of(path: str) -> int | None:
    """Return the rank under whose claim a trace file was written, or None if there is none."""
    try:
        rank: int | None = get_typed(read_header(path).meta, "claim", int)
    except TraceError:
        return None
    return rank
