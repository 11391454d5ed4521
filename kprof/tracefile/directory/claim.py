"""Claiming a trace's folder for a run, without losing anything."""

import contextlib
import glob
import json
import os
from typing import Any

from kprof.common.files import private
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import host, staging
from kprof.tracefile.directory.folder import (
    JOB_MARK,
    REPEAT,
    REPORT_MARK,
    Contents,
    claim_of,
    claims_in,
    is_manifest,
    output_of,
    prepare,
    read_manifest,
    remove,
    remove_marks,
    remove_repeats,
    scan,
)
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import typed


class Claim:
    """One run's right to a folder. Ranks of one job share a folder, each with its own claim."""

    def __init__(
        self, folder: str, force: bool, force_hint: str, repeats: int = 1, known: bool = False
    ) -> None:
        self.folder = os.path.abspath(folder)
        self.rank, self.size = host.rank_and_size()
        self.stage: staging.Stage | None = None
        name = "run.json" if self.rank is None else f"run-{self.rank}.json"
        self._path = os.path.join(self.folder, name)
        self.manifest: dict[str, Any] = {"kprof_format": fmt.VERSION, "claim": self.rank}
        if self.rank is not None:
            self.manifest |= {"ranks": self.size, "job": host.job_id(), "round": 0}
        try:
            if self._follows_a_peer():
                self.manifest["fresh"] = True
                self._store()
            else:
                self._take(folder, prepare(folder, known), force, repeats)
        except FileExistsError:
            message = f"{folder} already holds a trace; choose another path, or {force_hint}"
            raise TraceError(message) from None
        except OSError as error:
            message = f"cannot write in {folder}: {error.strerror}; choose another path"
            raise TraceError(message) from None

    def _follows_a_peer(self) -> bool:
        """Whether a peer found nothing old here. That saves each rank reading every other's."""
        if (self.size or 0) < 2 or os.path.lexists(self._path):
            return False
        with contextlib.suppress(OSError, StopIteration), os.scandir(self.folder) as entries:
            peer = read_manifest(next(one.path for one in entries if is_manifest(one.name)))
            return peer is not None and self._is_fresh(peer)
        return False

    def _is_fresh(self, manifest: dict[str, Any]) -> bool:
        return self.is_of_job(manifest) and bool(manifest.get("fresh"))

    def _take(self, folder: str, contents: Contents, force: bool, repeats: int) -> None:
        """Raise `FileExistsError` if that needs `force`."""
        name, manifests = os.path.basename(self._path), contents.manifests.values()
        own, claims = os.path.join(folder, name), claims_in(contents)
        # Each rank replaces only its own part, since a peer's may be new by now.
        earlier = [
            path for path, rank in claims.items() if contents.repeats or not self._is_peer(rank)
        ]
        if not force and (earlier or not all(map(self.is_of_job, manifests))):
            raise FileExistsError
        if self.rank is not None:
            # Where jobs have no names, this tells the ranks of one from those that it replaces.
            if (old := contents.manifests.get(own)) and self.is_of_job(old):
                self.manifest["round"] = (typed(old, "round", int) or 0) + 1
            fresh = {typed(one, "claim", int) for one in manifests if self._is_fresh(one)}
            self.manifest["fresh"] = not earlier and fresh.issuperset(claims.values())
        if force:
            _check_room(folder, contents, name, repeats if repeats > 1 else 0)  # before any removal
            remove_repeats(contents)
            remove_marks(folder, JOB_MARK, REPORT_MARK)
        if own not in earlier and os.path.lexists(own):
            raise FileExistsError
        self._store()  # first, so that peers never find a folder without a trace
        remove(earlier, contents, but=own)

    def _is_peer(self, rank: int | None) -> bool:
        if rank is None or self.rank is None:
            return False
        return rank != self.rank and (self.size is None or rank < self.size)

    def is_of_job(self, manifest: dict[str, Any]) -> bool:
        return all(manifest.get(key) == self.manifest.get(key) for key in ("job", "ranks"))

    def reload(self) -> bool:
        """Take up what another process has noted. Return whether the claim still stands."""
        found = read_manifest(self._path)
        if found is None or any(found.get(k) != self.manifest.get(k) for k in ("job", "round")):
            return False
        self.manifest = found
        return True

    def count_files(self) -> dict[str, int]:
        """Return what lets a reader notice a missing file. A rank answers for its own only."""
        if self.rank is None:
            return {"files": len(scan(self.folder).files)}
        pattern = glob.escape(host.file_prefix(self.folder)) + f"-*{fmt.SUFFIX}"
        near = glob.glob(pattern) + (self.stage.files() if self.stage else [])
        return {"own_files": sum(claim_of(path) == self.rank for path in near)}

    def update(self, **facts: Any) -> None:
        """Add to the manifest. If the disk is full, it stays as it was."""
        self.manifest |= facts
        with contextlib.suppress(OSError):
            self._store()

    def open_output(self) -> int:
        """Make the file for a copy of the program's output, and return its descriptor."""
        name = f"output-{os.urandom(4).hex()}.log"
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        descriptor = private(os.path.join(self.folder, name), flags)
        self.update(output=name)
        return descriptor

    def release(self) -> None:
        """Give the folder up, and remove it if nothing else is in it."""
        with contextlib.suppress(OSError):
            if self.stage:
                self.stage.discard()
            if output := output_of(self._path, self.manifest):
                os.unlink(output)
            os.unlink(self._path)
            if not any(map(is_manifest, os.listdir(self.folder))):
                remove_marks(self.folder, JOB_MARK, REPORT_MARK)
            os.rmdir(self.folder)

    def _store(self) -> None:
        draft = self._path + ".new"
        with open(draft, "x", opener=private) as file:
            try:
                json.dump(self.manifest, file)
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
        if name == manifest or ((repeat := REPEAT.fullmatch(name)) and int(repeat[1]) <= repeats)
    ]
    if os.path.lexists(draft := os.path.join(folder, f"{manifest}.new")):
        if os.path.isfile(draft) and (not os.path.getsize(draft) or read_manifest(draft)):
            os.unlink(draft)  # a run was killed as it wrote this
        else:
            held.append(f"{manifest}.new")
    if held:
        path = os.path.join(folder, held[0])
        raise TraceError(f"{path} is in the way, and may not be kprof's; move or remove it")
    for number, path in contents.repeats.items():
        if number <= repeats:
            _check_room(path, scan(path), manifest, 0)
