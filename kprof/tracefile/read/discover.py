"""Finding the headers and manifests under the paths that a user gives, without duplicates."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import folder, ranks, staging
from kprof.tracefile.directory.repeats import Series, read_series
from kprof.tracefile.directory.staging import StagingFolder
from kprof.tracefile.errors import TraceError, WrongPathError
from kprof.tracefile.header import Header, get_typed, read_header
from kprof.tracefile.read.duplicates import Duplicate, distinct_in_folder, distinct_in_traces


class Inputs(NamedTuple):
    """The headers and manifests that were found under one or more paths."""

    headers: dict[str, Header]  # by path
    manifests: dict[str, dict[str, Any]]  # by path
    problems: list[str]  # messages about files that are missing or unreadable
    paths: tuple[str, ...]  # passing these to `find` selects the same files, and the same repeat
    series: Series | None = None
    stages: tuple[StagingFolder, ...] = ()  # the staging folders that are not yet gathered
    duplicates: tuple[Duplicate, ...] = ()


def find(paths: Sequence[str]) -> Inputs:
    """Read the headers and manifests under `paths`, which are trace folders or files.

    Raises `TraceError` if a path does not exist, or if nothing at all can be read. Any other
    unreadable file is listed in `problems`.
    """
    distinct: dict[str, str] = {}
    duplicates = []
    for path in paths:
        if (real_path := os.path.realpath(path)) in distinct:
            duplicates.append(Duplicate(path, distinct[real_path]))
        distinct.setdefault(real_path, path)
    if len(distinct) == 1:
        inputs = _find_in_path(paths[0])
        return inputs._replace(duplicates=(*inputs.duplicates, *duplicates))
    all_inputs = []
    errors: dict[str, TraceError] = {}
    scan = functools.cache(folder.scan)
    for path in distinct.values():
        try:
            all_inputs.append(_find_companion(path, scan) or _find_in_path(path))
        except TraceError as error:
            if not os.path.lexists(path):
                raise  # this is more likely a mistyped path than a lost file
            errors[path] = error
    if errors and not any(inputs.headers for inputs in all_inputs):
        raise next(iter(errors.values()))
    problems = [problem for inputs in all_inputs for problem in inputs.problems]
    problems += map(_describe_skipped, errors.values())
    paths_read = [path for inputs in all_inputs for path in inputs.paths] + list(errors)
    has_manifest = {path for inputs in all_inputs if inputs.manifests for path in inputs.headers}
    headers, copies = distinct_in_traces([inputs.headers for inputs in all_inputs], has_manifest)
    copies += [duplicate for inputs in all_inputs for duplicate in inputs.duplicates]
    return Inputs(
        headers,
        _distinct_manifests(all_inputs),
        list(dict.fromkeys(problems)),
        tuple(paths_read),
        stages=tuple(stage for inputs in all_inputs for stage in inputs.stages),
        duplicates=(*copies, *duplicates),
    )


def _find_in_path(path: str) -> Inputs:
    """Read one trace folder or trace file. Raises `TraceError` if nothing there can be read."""
    if os.path.isdir(path):
        contents = folder.scan(path)
    elif os.path.isfile(path):
        contents = folder.Contents([path], {}, [], {})
    elif os.path.exists(path):
        raise WrongPathError(f"{path} is not a file or a folder")
    else:
        raise TraceError(f"{path} does not exist; record it with `kprof run -o {path} script.py`")
    for name, manifest in contents.manifests.items():
        folder.check_version(name, manifest)
    if series := read_series(contents):
        inputs = _find_in_path(series.shown.path)
        strays = [f"{name} belongs to no repeat, and is left out" for name in contents.files]
        return inputs._replace(problems=inputs.problems + strays, series=series)
    manifests = contents.manifests.values()
    if not contents.files and any("repeats" in manifest for manifest in manifests):
        raise TraceError(f"{path} holds none of its repeats; wait for the first, or record again")
    if not (contents.files or contents.manifests or contents.stages):
        state = "holds no kprof trace" if contents.others else "is empty"
        raise WrongPathError(f"{path} {state}")

    headers, errors = _read_headers(contents.files)
    if not all(os.path.exists(stage.pointer) for stage in contents.stages):
        return _find_in_path(path)  # the files were gathered while they were being read
    if errors and not headers:
        raise errors[0]
    problems = [_describe_skipped(error) for error in errors]
    headers, duplicates = distinct_in_folder(headers)
    if left_out := {duplicate.path for duplicate in duplicates}:  # a copy replaces no lost file
        contents = contents._replace(
            files=[name for name in contents.files if name not in left_out]
        )
    file_count = len(contents.files)
    for name in contents.others:
        if folder.is_manifest(name):
            problems.append(f"{os.path.join(path, name)} is damaged")
        elif name.endswith(fmt.SUFFIX):  # such as a link to a disk that is not there
            problems.append(f"cannot read {os.path.join(path, name)}: it leads to no file")
            file_count += 1
    expected = max((get_typed(manifest, "files", int) or 0 for manifest in manifests), default=0)
    problems += ranks.problems(contents)
    if expected > file_count and all(stage.is_accessible for stage in contents.stages):
        problems.append(f"{path} has {file_count} of the {expected} files that were written")
    return Inputs(
        headers, contents.manifests, problems, (path,), None, contents.stages, tuple(duplicates)
    )


def _read_headers(paths: list[str]) -> tuple[dict[str, Header], list[TraceError]]:
    headers, errors = {}, []
    for path in paths:
        try:
            headers[path] = read_header(path)
        except TraceError as error:
            errors.append(error)
    return headers, errors


def _describe_skipped(error: TraceError) -> str:
    """Return the message for a file that is skipped while others are read.

    The user evidently passed the right path, so leave out the advice to pass another.
    """
    return error.problem if isinstance(error, WrongPathError) else str(error)


def _find_companion(path: str, scan: Callable[[str], folder.Contents]) -> Inputs | None:
    """Handle a manifest, pointer file, or saved output, samples, symbols or pauses, or return None.

    A shell pattern such as `run.kprof/*` passes these along with the trace files.
    """
    parent, name = os.path.split(path)
    if not os.path.isfile(path):
        return None
    if folder.is_manifest(name):
        parent = parent or os.curdir
        if not (manifest := scan(parent).manifests.get(os.path.join(parent, name))):
            raise TraceError(f"{path} is damaged")
        folder.check_version(path, manifest)
        return Inputs({}, {path: manifest}, [], (path,))
    if stage := staging.read_pointer(path):
        raise TraceError(f"{path} refers to files that are not yet gathered; {stage.gather_advice}")
    is_companion = (
        folder.output_path_of(path, {"output": name})
        or name.endswith(".pyisession")
        or folder.is_shared_file(name)
    )
    return Inputs({}, {}, [], (path,)) if is_companion else None


def _distinct_manifests(all_inputs: list[Inputs]) -> dict[str, dict[str, Any]]:
    """Return one manifest for each launch, by path. Of several copies, prefer the latest."""
    best: dict[str, tuple[str, dict[str, Any]]] = {}
    for path, manifest in (item for inputs in all_inputs for item in inputs.manifests.items()):
        key = repr([manifest.get(name) for name in ("host", "pid", "start_ns", "start_unix_ns")])
        if key not in best or len(manifest) > len(best[key][1]):  # a manifest only gains keys
            best[key] = path, manifest
    return dict(best.values())
