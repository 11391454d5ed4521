"""A trace's folder: what belongs in it, and claiming it for a run without losing anything.

Whoever starts a run writes a manifest: `run.json`, or `run-RANK.json` for each rank of a job.
"""

import contextlib
import json
import os
import re
from typing import Any, NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import NewerFormatError, read_header, typed
from kprof.tracefile.origin import rank_and_size

_MANIFEST = re.compile(r"run(-\d+)?\.json")
_DRAFT = re.compile(r"(.*\.kpt|run(-\d+)?\.json)\.new")
_OUTPUT = re.compile(r"output-[0-9a-f]{8}\.log")
_REPEAT = re.compile(r"repeat-([1-9][0-9]{0,8})")
_MAX_MANIFEST_BYTES = 1 << 24


class Contents(NamedTuple):
    files: list[str]  # the paths of the processes' files
    manifests: dict[str, dict[str, Any]]
    others: list[str]  # the names of whatever is not kprof's, hidden files aside
    repeats: dict[int, str]  # the paths of the folders of repeats, by number


def scan(folder: str) -> Contents:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise TraceError(f"cannot read {folder}: {error.strerror}") from None
    contents = Contents([], {}, [], {})
    for name in names:
        path = os.path.join(folder, name)
        if name.startswith(".") or _DRAFT.fullmatch(name):
            continue
        if (repeat := _REPEAT.fullmatch(name)) and os.path.isdir(path) and not os.path.islink(path):
            contents.repeats[int(repeat[1])] = path
        elif not os.path.isfile(path):
            contents.others.append(name)
        elif is_manifest(name) and (manifest := _read_manifest(path)):
            contents.manifests[path] = manifest
        elif name.endswith(fmt.SUFFIX):
            contents.files.append(path)
        else:
            contents.others.append(name)
    planned = planned_repeats(contents)
    for number in [number for number in contents.repeats if number > planned]:
        contents.others.append(os.path.basename(contents.repeats.pop(number)))
    return contents._replace(repeats=dict(sorted(contents.repeats.items())))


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
    if not (known or real or contents.manifests):
        foreign = contents.others + contents.files
        hidden = [name for name in os.listdir(folder) if name.startswith(".")]
        if foreign or any(not name.startswith((".DS_Store", ".calibration-")) for name in hidden):
            raise TraceError(f"{folder} has other files and is not a trace; choose another path")
    return contents._replace(files=real)


class Claim:
    """One run's right to a folder. Ranks of one job share a folder, each with its own claim."""

    def __init__(
        self, folder: str, force: bool, force_hint: str, repeats: int = 1, known: bool = False
    ) -> None:
        self.folder = os.path.abspath(folder)
        self.rank, size = rank_and_size()
        name = "run.json" if self.rank is None else f"run-{self.rank}.json"
        self._path = os.path.join(self.folder, name)
        self._manifest: dict[str, Any] = {"kprof_format": fmt.VERSION, "claim": self.rank}
        taken = TraceError(f"{folder} already holds a trace; choose another path, or {force_hint}")

        contents = prepare(folder, known)
        claims = {path: _claim_of(path) for path in contents.files}
        claims |= {path: typed(data, "claim", int) for path, data in contents.manifests.items()}
        earlier = [
            path
            for path, rank in claims.items()
            if contents.repeats or not self._is_peer(rank, size)
        ]
        if earlier and not force:
            raise taken
        if force:  # before anything is removed
            _check_room(folder, contents, name, repeats if repeats > 1 else 0)
        try:
            if force:
                remove_repeats(contents)
            _remove(earlier, contents)
            if os.path.lexists(self._path):
                raise FileExistsError
            self._store()
        except FileExistsError:
            raise taken from None
        except OSError as error:
            message = f"cannot write in {folder}: {error.strerror}; choose another path"
            raise TraceError(message) from None

    def _is_peer(self, rank: int | None, size: int | None) -> bool:
        if rank is None or self.rank is None:
            return False
        return rank != self.rank and (size is None or rank < size)

    def update(self, **facts: Any) -> None:
        """Add to the manifest. If the disk is full, it stays as it was."""
        self._manifest |= facts
        with contextlib.suppress(OSError):
            self._store()

    def open_output(self) -> int:
        """Make the file for a copy of the program's output, and return its descriptor."""
        name = f"output-{os.urandom(4).hex()}.log"
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        descriptor = os.open(os.path.join(self.folder, name), flags, 0o600)
        self.update(output=name)
        return descriptor

    def release(self) -> None:
        """Give the folder up, and remove it if nothing else is in it."""
        with contextlib.suppress(OSError):
            if output := output_of(self._path, self._manifest):
                os.unlink(output)
            os.unlink(self._path)
            os.rmdir(self.folder)

    def _store(self) -> None:
        draft = self._path + ".new"
        with open(draft, "x", opener=lambda name, mode: os.open(name, mode, 0o600)) as file:
            try:
                json.dump(self._manifest, file)
                file.close()
                os.replace(draft, self._path)
            except BaseException:
                os.unlink(draft)
                raise


def _check_room(folder: str, contents: Contents, manifest: str, repeats: int) -> None:
    """Refuse a run that would need a name which is held by something that may not be kprof's."""
    held = [
        name
        for name in contents.others
        if name == manifest or ((repeat := _REPEAT.fullmatch(name)) and int(repeat[1]) <= repeats)
    ]
    if os.path.lexists(os.path.join(folder, draft := f"{manifest}.new")):
        held.append(draft)
    if held:
        path = os.path.join(folder, held[0])
        raise TraceError(f"{path} is in the way, and may not be kprof's; move or remove it")
    for number, path in contents.repeats.items():
        if number <= repeats:
            _check_room(path, scan(path), manifest, 0)


def remove_repeats(contents: Contents) -> None:
    """Remove what kprof wrote in each repeat's folder, and the folder if that was all."""
    for path in contents.repeats.values():
        with contextlib.suppress(TraceError):  # another rank was quicker
            own = scan(path)
            _remove([*filter(has_magic, own.files), *own.manifests], own)
        with contextlib.suppress(OSError):
            os.rmdir(path)


def _remove(paths: list[str], contents: Contents) -> None:
    outputs = (output_of(path, contents.manifests.get(path, {})) for path in paths)
    for path in [*filter(None, outputs), *filter(None, map(_session_of, paths)), *paths]:
        with contextlib.suppress(FileNotFoundError):  # another rank was quicker
            os.unlink(path)  # never truncate: its writer may still have it mapped


def _session_of(path: str) -> str | None:
    """Return where the process that wrote this file would have saved its samples."""
    with contextlib.suppress(TraceError):
        if (token := typed(read_header(path).meta, "token", str) or "").isalnum():
            return os.path.join(os.path.dirname(path), fmt.SESSION_NAME.format(token))
    return None


def _read_manifest(path: str) -> dict[str, Any] | None:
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


def _claim_of(path: str) -> int | None:
    try:
        rank: int | None = typed(read_header(path).meta, "claim", int)
    except TraceError:
        return None
    return rank
