"""Claiming a trace's folder for a run, without losing anything."""

import contextlib
import json
import os
from typing import Any

from kprof.tracefile import layout as fmt
from kprof.tracefile import local, origin
from kprof.tracefile.errors import TraceError
from kprof.tracefile.folder import (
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
from kprof.tracefile.header import typed


class Claim:
    """One run's right to a folder. Ranks of one job share a folder, each with its own claim."""

    def __init__(
        self, folder: str, force: bool, force_hint: str, repeats: int = 1, known: bool = False
    ) -> None:
        self.folder = os.path.abspath(folder)
        self.rank, self.size = origin.rank_and_size()
        self.stage: local.Stage | None = None
        name = "run.json" if self.rank is None else f"run-{self.rank}.json"
        self._path = os.path.join(self.folder, name)
        self.manifest: dict[str, Any] = {"kprof_format": fmt.VERSION, "claim": self.rank}
        taken = TraceError(f"{folder} already holds a trace; choose another path, or {force_hint}")

        contents = prepare(folder, known)
        if self.rank is not None:
            self.manifest |= {"ranks": self.size, "job": origin.job_id()}
            old = contents.manifests.get(os.path.join(folder, name))
            # Where jobs have no names, this tells the ranks of one from those that it replaces.
            again = old is not None and self.is_of_job(old)
            self.manifest["round"] = (typed(old or {}, "round", int) or 0) + 1 if again else 0
        # Each rank replaces only its own part, since a peer's may be new by now.
        earlier = [
            path
            for path, rank in claims_in(contents).items()
            if contents.repeats or not self._is_peer(rank)
        ]
        if not force and (earlier or not all(map(self.is_of_job, contents.manifests.values()))):
            raise taken
        if force:  # before anything is removed
            _check_room(folder, contents, name, repeats if repeats > 1 else 0)
        own = os.path.join(folder, name)
        try:
            if force:
                remove_repeats(contents)
                remove_marks(folder, JOB_MARK, REPORT_MARK)
            if own not in earlier and os.path.lexists(own):
                raise FileExistsError
            self._store()  # first, so that peers never find a folder without a trace
            remove(earlier, contents, but=own)
        except FileExistsError:
            raise taken from None
        except OSError as error:
            message = f"cannot write in {folder}: {error.strerror}; choose another path"
            raise TraceError(message) from None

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
        files = scan(self.folder).files
        if self.rank is None:
            return {"files": len(files)}
        here = os.path.basename(origin.file_prefix(""))
        near = (path for path in files if os.path.basename(path).startswith(here))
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
        descriptor = os.open(os.path.join(self.folder, name), flags, 0o600)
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
        with open(draft, "x", opener=lambda name, mode: os.open(name, mode, 0o600)) as file:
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
    if os.path.lexists(os.path.join(folder, draft := f"{manifest}.new")):
        held.append(draft)
    if held:
        path = os.path.join(folder, held[0])
        raise TraceError(f"{path} is in the way, and may not be kprof's; move or remove it")
    for number, path in contents.repeats.items():
        if number <= repeats:
            _check_room(path, scan(path), manifest, 0)
