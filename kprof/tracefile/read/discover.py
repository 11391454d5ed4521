"""From the paths that a user gives to headers and manifests, each of them once."""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import folder, ranks, staging
from kprof.tracefile.directory.repeats import Series, read_series
from kprof.tracefile.directory.staging import Stage
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import Header, read_header, typed


class Found(NamedTuple):
    headers: dict[str, Header]  # by path
    manifests: dict[str, dict[str, Any]]
    problems: list[str]
    paths: tuple[str, ...]  # what to read to find the same again
    series: Series | None = None
    stages: tuple[Stage, ...] = ()  # where some of the files are, until they are gathered


def find(paths: Sequence[str]) -> Found:
    """Raises `TraceError` for a path that does not exist, and if nothing can be read."""
    distinct: dict[str, str] = {}
    for path in paths:
        distinct.setdefault(os.path.realpath(path), path)
    if len(distinct) == 1:
        return _find_one(paths[0])
    parts, errors, scan = [], {}, functools.cache(folder.scan)
    for path in distinct.values():
        try:
            parts.append(_find_companion(path, scan) or _find_one(path))
        except TraceError as error:
            if not os.path.lexists(path):
                raise  # more likely a slip of the finger than a loss
            errors[path] = str(error)
    if errors and not any(part.headers for part in parts):
        raise TraceError(next(iter(errors.values())))
    problems = [problem for part in parts for problem in part.problems]
    problems += map(_skipped, errors.values())
    again = [one for part in parts for one in part.paths] + list(errors)
    return Found(
        _each_process_once(parts),
        _each_launch_once(parts),
        list(dict.fromkeys(problems)),
        tuple(again),
        stages=tuple(stage for part in parts for stage in part.stages),
    )


def _find_one(path: str) -> Found:
    if os.path.isdir(path):
        contents = folder.scan(path)
    elif os.path.isfile(path):
        contents = folder.Contents([path], {}, [], {})
    elif os.path.exists(path):
        raise TraceError(f"{path} is not a file or a folder; pass one written by `kprof run -o`")
    else:
        raise TraceError(f"{path} does not exist; record it with `kprof run -o {path} script.py`")
    for name, manifest in contents.manifests.items():
        folder.check_version(name, manifest)
    if series := read_series(contents):
        found = _find_one(series.shown.path)
        strays = [f"{name} is of no repeat, and is left out" for name in contents.files]
        return found._replace(problems=found.problems + strays, series=series)
    if not contents.files and any("repeats" in one for one in contents.manifests.values()):
        raise TraceError(f"{path} holds none of its repeats; wait for the first, or record again")
    if not (contents.files or contents.manifests or contents.stages):
        state = "holds no kprof trace" if contents.others else "is empty"
        raise TraceError(f"{path} {state}; pass a folder written by `kprof run -o`")

    headers, errors = _read_headers(contents.files)
    if not all(os.path.exists(stage.note) for stage in contents.stages):
        return _find_one(path)  # its files have moved meanwhile
    if errors and not headers:
        raise errors[0]
    problems, named = [_skipped(str(error)) for error in errors], len(contents.files)
    for name in contents.others:
        if folder.is_manifest(name):
            problems.append(f"{os.path.join(path, name)} is damaged")
        elif name.endswith(fmt.SUFFIX):  # such as a link to a disk that is not there
            problems.append(f"cannot read {os.path.join(path, name)}: it leads to no file")
            named += 1
    expected = max((typed(m, "files", int) or 0 for m in contents.manifests.values()), default=0)
    problems += ranks.problems(contents)
    if expected > named and all(stage.is_in_reach for stage in contents.stages):
        problems.append(f"{path} has {named} of the {expected} files that were written")
    return Found(headers, contents.manifests, problems, (path,), stages=contents.stages)


def _read_headers(paths: list[str]) -> tuple[dict[str, Header], list[TraceError]]:
    headers, errors = {}, []
    for path in paths:
        try:
            headers[path] = read_header(path)
        except TraceError as error:
            errors.append(error)
    return headers, errors


def _skipped(error: str) -> str:
    """Where other files were read, the user passed the right path, and needs no advice on that."""
    return re.sub("; pass (a folder|one) written by `kprof run -o`$", "", error)


def _find_companion(path: str, scan: Callable[[str], folder.Contents]) -> Found | None:
    """`run.kprof/*` also gives the files that kprof keeps beside those of the processes."""
    parent, name = os.path.split(path)
    if not os.path.isfile(path):
        return None
    if folder.is_manifest(name):
        parent = parent or os.curdir
        if not (manifest := scan(parent).manifests.get(os.path.join(parent, name))):
            raise TraceError(f"{path} is damaged")
        folder.check_version(path, manifest)
        return Found({}, {path: manifest}, [], (path,))
    if stage := staging.read(path):
        raise TraceError(f"{path} stands for files that are not yet gathered; {stage.remedy}")
    is_ours = folder.output_of(path, {"output": name}) or name.endswith(".pyisession")
    return Found({}, {}, [], (path,)) if is_ours else None


def _each_process_once(parts: list[Found]) -> dict[str, Header]:
    """A file can come by several paths, or as copies. The longest has the most."""
    best: dict[object, tuple[tuple[int, int, bool], str, Header]] = {}
    for part in parts:
        seen: Counter[object] = Counter()  # a trace among others counts as it does alone
        for path, header in part.headers.items():
            seen[identity := identity_of(header)] += 1
            merit = (length_of(path), header.ending, bool(part.manifests))
            if (key := (identity, seen[identity])) not in best or merit > best[key][0]:
                best[key] = merit, path, header
    return {path: header for _, path, header in best.values()}


def _each_launch_once(parts: list[Found]) -> dict[str, dict[str, Any]]:
    best: dict[str, tuple[str, dict[str, Any]]] = {}
    for path, manifest in (item for part in parts for item in part.manifests.items()):
        key = repr([manifest.get(name) for name in ("host", "pid", "start_ns", "start_unix_ns")])
        if key not in best or len(manifest) > len(best[key][1]):  # it only ever gains keys
            best[key] = path, manifest
    return dict(best.values())


def identity_of(header: Header) -> tuple[object, ...]:
    """Return what no two recorded processes share, and what stays the same as a file grows."""
    facts = (typed(header.meta, key, str) for key in ("host", "token"))
    return header.pid, header.start_ns, header.start_unix_ns, *facts


def length_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0
