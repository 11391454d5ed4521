"""A trace's folder: what belongs in it, and removing just that.

Whoever starts a run writes a manifest: `run.json`, or `run-RANK.json` for each rank of a job.
"""

import contextlib
import json
import os
import re
from typing import Any, NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import staging
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import NewerFormatError, read_header, typed

_MANIFEST = re.compile(r"run(-\d+)?\.json")
_DRAFT = re.compile(r"(.*\.kpt|run(-\d+)?\.json|local-\w+\.json)\.new")
_OUTPUT = re.compile(r"output-[0-9a-f]{8}\.log")
_TOKEN = re.compile(r"[0-9A-Za-z]{1,64}")
REPEAT = re.compile(r"repeat-([1-9][0-9]{0,8})")
_MAX_MANIFEST_BYTES = 1 << 24
JOB_MARK, REPORT_MARK = ".job-", ".reported-"  # empty files, by which ranks agree
_OWN_HIDDEN = (".DS_Store", ".calibration-", staging.DRAFT, JOB_MARK, REPORT_MARK)


class Contents(NamedTuple):
    files: list[str]  # the paths of the processes' files
    manifests: dict[str, dict[str, Any]]
    others: list[str]  # the names of whatever is not kprof's, hidden files aside
    repeats: dict[int, str]  # the paths of the folders of repeats, by number
    stages: tuple[staging.Stage, ...] = ()  # not yet gathered; those in reach are among `files`


def scan(folder: str) -> Contents:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise TraceError(f"cannot read {folder}: {error.strerror}") from None
    contents, stages = Contents([], {}, [], {}), []
    for name in names:
        path = os.path.join(folder, name)
        if name.startswith(".") or _DRAFT.fullmatch(name):
            continue
        if (repeat := REPEAT.fullmatch(name)) and os.path.isdir(path) and not os.path.islink(path):
            contents.repeats[int(repeat[1])] = path
        elif os.path.isfile(path) and is_manifest(name) and (manifest := read_manifest(path)):
            contents.manifests[path] = manifest
        elif name.endswith(fmt.SUFFIX) and os.path.isfile(path):
            contents.files.append(path)
        elif stage := staging.read(path):
            stages.append(stage)
        elif os.path.lexists(path):  # else another rank has just removed it
            contents.others.append(name)
    gathered = set(names)
    for stage in stages:
        contents.files.extend(p for p in stage.files() if os.path.basename(p) not in gathered)
    planned = planned_repeats(contents)
    for number in [number for number in contents.repeats if number > planned]:
        contents.others.append(os.path.basename(contents.repeats.pop(number)))
    return contents._replace(repeats=dict(sorted(contents.repeats.items())), stages=tuple(stages))


def planned_repeats(contents: Contents) -> int:
    counts = (typed(manifest, "repeats", int) or 0 for manifest in contents.manifests.values())
    return max(counts, default=0)


def is_manifest(name: str) -> bool:
    return bool(_MANIFEST.fullmatch(name))


def output_of(path: str, manifest: dict[str, Any]) -> str | None:
    """Return the path of the program's output that the manifest at `path` names."""
    name = typed(manifest, "output", str) or ""
    return os.path.join(os.path.dirname(path), name) if _OUTPUT.fullmatch(name) else None


def check_version(path: str, manifest: dict[str, Any]) -> None:
    if manifest["kprof_format"] != fmt.VERSION:
        raise NewerFormatError(path, manifest["kprof_format"])


def prepare(folder: str, known: bool = False) -> Contents:
    """Make the folder if need be, and return what it holds. Refuse one that is not a trace.

    A folder that is `known` to be kprof's may hold only what the user put beside an earlier trace.
    """
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise TraceError(f"{folder} exists and is not a trace folder; choose another path")
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except OSError as error:
        raise TraceError(f"cannot create {folder}: {error.strerror}; choose another path") from None
    contents = scan(folder)
    real = [path for path in contents.files if has_magic(path)]
    if not (known or real or contents.manifests or contents.stages):
        foreign = contents.others + contents.files
        hidden = [name for name in os.listdir(folder) if name.startswith(".")]
        if foreign or any(not name.startswith(_OWN_HIDDEN) for name in hidden):
            raise TraceError(f"{folder} has other files and is not a trace; choose another path")
    return contents._replace(files=real)


def remove_repeats(contents: Contents) -> None:
    """Remove what kprof wrote in each repeat's folder, and the folder if that was all."""
    for path in contents.repeats.values():
        with contextlib.suppress(TraceError):  # another rank was quicker
            own = scan(path)
            notes = (stage.note for stage in own.stages)
            remove([*filter(has_magic, own.files), *own.manifests, *notes], own)
        with contextlib.suppress(OSError):
            os.rmdir(path)


def claims_in(contents: Contents) -> dict[str, int | None]:
    """Return, by path, the rank whose run made each thing."""
    claims = {path: claim_of(path) for path in contents.files}
    claims |= {path: typed(data, "claim", int) for path, data in contents.manifests.items()}
    return claims | {stage.note: stage.claim for stage in contents.stages}


def remove(paths: list[str], contents: Contents, but: str = "") -> None:
    outputs = (output_of(path, contents.manifests.get(path, {})) for path in paths)
    staged = {stage.path for stage in contents.stages}  # which a copy of the trace may share
    for path in [*filter(None, outputs), *filter(None, map(_session_of, paths)), *paths]:
        with contextlib.suppress(FileNotFoundError):  # another rank was quicker
            if path != but and os.path.dirname(path) not in staged:
                os.unlink(path)  # never truncate: its writer may still have it mapped
    for stage in contents.stages:
        if stage.note in paths:
            stage.discard()


def remove_marks(folder: str, *prefixes: str) -> None:
    for name in os.listdir(folder):
        if name.startswith(prefixes):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(folder, name))


def _session_of(path: str) -> str | None:
    """Return where the process that wrote this file would have saved its samples."""
    with contextlib.suppress(TraceError):
        if _TOKEN.fullmatch(token := typed(read_header(path).meta, "token", str) or ""):
            return os.path.join(os.path.dirname(path), fmt.SESSION_NAME.format(token))
    return None


def read_manifest(path: str) -> dict[str, Any] | None:
    try:
        with open(path, "rb") as file:
            data = json.loads(file.read(_MAX_MANIFEST_BYTES))
    except (OSError, ValueError, RecursionError):
        return None
    return data if isinstance(data, dict) and "kprof_format" in data else None


def has_magic(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(fmt.MAGIC)) == fmt.MAGIC
    except OSError:
        return False


def claim_of(path: str) -> int | None:
    try:
        rank: int | None = typed(read_header(path).meta, "claim", int)
    except TraceError:
        return None
    return rank
