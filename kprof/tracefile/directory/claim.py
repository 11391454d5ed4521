"""Claiming a trace folder for a run, without overwriting anything by accident.

A run claims a folder by writing its manifest there. These keys of the manifest belong to the claim:

    claim   the rank that wrote it, or null outside a parallel job
    ranks   the number of ranks in the job
    job     the job's id, if the MPI launcher provides one
    round   how many times `force` has replaced this rank's files within that job id
    fresh   true if this rank found nothing from an earlier run in the folder
"""

import contextlib
import errno
import glob
import json
import os
from typing import Any

from kprof.common.console import print_notice
from kprof.common.files import open_private
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import host, staging
from kprof.tracefile.directory.folder import (
    JOB_MARKER,
    REPEAT_NAME,
    REPORT_MARKER,
    Contents,
    claim_of,
    claims_in,
    create,
    is_manifest,
    output_path_of,
    prepare,
    read_manifest,
    remove,
    remove_markers,
    remove_repeats,
    remove_shared_files,
    scan,
)
from kprof.tracefile.directory.in_use import FolderLock, running_pids
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import get_typed


class Claim:
    """One run's claim on a trace folder. The ranks of a job share a folder, with a claim each."""

    def __init__(
        self, folder: str, force: bool, force_hint: str, repeats: int = 1, trusted: bool = False
    ) -> None:
        """Claim `folder`, creating it if necessary. Raises `TraceError` if it cannot be used.

        With `force`, an earlier trace there is replaced. Without it, the error ends with
        `force_hint`, which tells the user how to ask for that. `repeats` is the number of repeats
        that will be recorded. `trusted` means that the folder is certainly kprof's, so that other
        files in it are no reason to refuse it.

        The trace of a run that is in progress is never replaced. Until `unlock` or `release` is
        called, this run counts as in progress even if none of its processes is recording.
        """
        self.folder = os.path.abspath(folder)
        self.rank, self.size = host.rank_and_size()
        self.stage: staging.StagingFolder | None = None
        name = "run.json" if self.rank is None else f"run-{self.rank}.json"
        self._path = os.path.join(self.folder, name)
        self.manifest: dict[str, Any] = {"kprof_format": fmt.VERSION, "claim": self.rank}
        if self.rank is not None:
            self.manifest |= {"ranks": self.size, "job": host.job_id(), "round": 0}
        create(folder)
        try:
            self._lock = FolderLock(folder, shared=self.rank is not None)
            try:
                if self._peer_found_folder_fresh():
                    self.manifest["fresh"] = True
                    self._write_manifest()
                else:
                    self._take_folder(folder, prepare(folder, trusted), force, repeats)
            except BaseException:
                self.unlock()
                raise
        except BlockingIOError:
            contents = scan(folder)
            raise _in_use_error(
                folder, next(running_pids(contents, claims_in(contents)), None)
            ) from None
        except FileExistsError:
            message = f"{folder} already holds a trace; choose another path, or {force_hint}"
            raise TraceError(message) from None
        except OSError as error:
            message = f"cannot write in {folder}: {error.strerror}; choose another path"
            raise TraceError(message) from None

    def _peer_found_folder_fresh(self) -> bool:
        """Whether another rank of this job has already found no earlier trace in the folder.

        This reads one manifest only. Without it, every rank would read every other rank's files.
        """
        if (self.size or 0) < 2 or os.path.lexists(self._path):
            return False
        with contextlib.suppress(OSError, StopIteration), os.scandir(self.folder) as entries:
            peer = read_manifest(next(entry.path for entry in entries if is_manifest(entry.name)))
            return peer is not None and self._is_fresh(peer)
        return False

    def _is_fresh(self, manifest: dict[str, Any]) -> bool:
        return self.is_same_job(manifest) and bool(manifest.get("fresh"))

    def _take_folder(self, folder: str, contents: Contents, force: bool, repeats: int) -> None:
        """Write the manifest, and remove the files that this run replaces.

        Raises `FileExistsError` if there is something to replace and `force` is not set.
        """
        manifest_name = os.path.basename(self._path)
        manifest_path = os.path.join(folder, manifest_name)
        manifests = contents.manifests.values()
        claims = claims_in(contents)
        # A rank leaves its peers' files alone, because they may already belong to the new run.
        stale = [
            path for path, rank in claims.items() if contents.repeats or not self._is_peer(rank)
        ]
        earlier = [*stale, *self._files_of_other_jobs(contents, claims)]
        if pid := next(running_pids(contents, earlier), None):
            raise _in_use_error(folder, pid)
        if not force and (stale or not all(map(self.is_same_job, manifests))):
            raise FileExistsError
        if self.rank is not None:
            # If jobs have no ids, only the round tells this job's ranks from those it replaces.
            previous = contents.manifests.get(manifest_path)
            if previous and self.is_same_job(previous):
                self.manifest["round"] = (get_typed(previous, "round", int) or 0) + 1
            fresh_ranks = {
                get_typed(peer, "claim", int) for peer in manifests if self._is_fresh(peer)
            }
            self.manifest["fresh"] = not stale and fresh_ranks.issuperset(claims.values())
        if force:
            # Check first, so that a refused run removes nothing.
            _check_names_are_free(folder, contents, manifest_name, repeats if repeats > 1 else 0)
            for stage in contents.stages if not self.rank else ():  # one rank's notice is enough
                if stage.pointer in stale and stage.host != host.host_name():
                    print_notice(
                        f"replacing a trace that {stage.host} has not gathered; kprof cannot check "
                        "whether that run has ended"
                    )
            remove_repeats(contents)
            remove_markers(folder, JOB_MARKER, REPORT_MARKER)
        if manifest_path not in stale and os.path.lexists(manifest_path):
            raise FileExistsError
        # Write before removing, so that a peer never sees a folder that does not look like a trace.
        try:
            self._write_manifest()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not (force and earlier):
                raise
            # The earlier trace may be what fills the disk, so this time remove it first.
            # Other ranks' manifests stay, since this job's ranks may just have replaced them.
            removable = [
                path for path in earlier if path in stale or path not in contents.manifests
            ]
            remove(removable, contents, keep=manifest_path)
            remove_shared_files(self.folder)
            self._write_manifest()
        remove(stale, contents, keep=manifest_path)
        # A rank that only joins its job must leave the files that the ranks share alone.
        if force and (stale or self.rank is None):
            remove_shared_files(self.folder)

    def _files_of_other_jobs(self, contents: Contents, claims: dict[str, int | None]) -> list[str]:
        """Return the paths in `claims` whose rank has a manifest that is not from this job."""
        ranks = {
            get_typed(manifest, "claim", int)
            for manifest in contents.manifests.values()
            if not self.is_same_job(manifest)
        }
        return [path for path, rank in claims.items() if rank in ranks]

    def _is_peer(self, rank: int | None) -> bool:
        """Whether `rank` is one of the other ranks of this job."""
        if rank is None or self.rank is None:
            return False
        return rank != self.rank and (self.size is None or rank < self.size)

    def is_same_job(self, manifest: dict[str, Any]) -> bool:
        """Whether `manifest` has the same job id and number of ranks as this claim."""
        return all(manifest.get(key) == self.manifest.get(key) for key in ("job", "ranks"))

    def reload(self) -> bool:
        """Read the manifest again, since another process may have added to it.

        Returns False if the manifest is gone, or a later run has replaced it.
        """
        stored = read_manifest(self._path)
        if stored is None or any(
            stored.get(key) != self.manifest.get(key) for key in ("job", "round")
        ):
            return False
        self.manifest = stored
        return True

    def count_files(self) -> dict[str, int]:
        """Return the manifest entry that counts the trace files, so that readers notice a lost one.

        A rank counts only its own files, including those that are still in its staging folder.
        """
        if self.rank is None:
            return {"files": len(scan(self.folder).files)}
        pattern = glob.escape(host.file_prefix(self.folder)) + f"-*{fmt.SUFFIX}"
        host_files = glob.glob(pattern) + (self.stage.files() if self.stage else [])
        return {"own_files": sum(claim_of(path) == self.rank for path in host_files)}

    def update(self, **entries: Any) -> None:
        """Add entries to the manifest. If they cannot be stored, it stays as it was."""
        self.manifest |= entries
        try:
            self._write_manifest()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._overwrite_manifest()

    def open_output(self) -> int:
        """Make the file for a copy of the program's output, and return its descriptor."""
        name = f"output-{os.urandom(4).hex()}.log"
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        descriptor = open_private(os.path.join(self.folder, name), flags)
        self.update(output=name)
        return descriptor

    def unlock(self) -> None:
        """Let `force` replace this trace as soon as none of its main processes is running."""
        self._lock.release()

    def release(self) -> None:
        """Remove the manifest, output and staging folder, and then the folder if it is empty."""
        with contextlib.suppress(OSError):
            if self.stage:
                self.stage.discard()
            if output := output_path_of(self._path, self.manifest):
                os.unlink(output)
            os.unlink(self._path)
            if not any(map(is_manifest, os.listdir(self.folder))):
                remove_markers(self.folder, JOB_MARKER, REPORT_MARKER)
                remove_shared_files(self.folder)
            os.rmdir(self.folder)
        self.unlock()

    def _overwrite_manifest(self) -> None:
        """On a full disk: write the manifest in place, if it fits in the blocks that it has."""
        data = json.dumps(self.manifest).encode()
        with contextlib.suppress(OSError), open(self._path, "r+b", buffering=0) as file:
            status = os.fstat(file.fileno())
            if len(data) <= status.st_blocks * 512:
                file.write(data.ljust(status.st_size))

    def _write_manifest(self) -> None:
        """Replace the stored manifest atomically."""
        draft = self._path + ".new"
        with open(draft, "x", opener=open_private) as file:
            try:
                json.dump(self.manifest, file)
                file.close()
                os.replace(draft, self._path)
            except BaseException:
                os.unlink(draft)
                raise


def _in_use_error(folder: str, pid: int | None) -> TraceError:
    process = f" (pid {pid})" if pid else ""
    return TraceError(
        f"another run{process} is still using {folder}; wait for it to end, or choose another path"
    )


def _check_names_are_free(
    folder: str, contents: Contents, manifest_name: str, repeats: int
) -> None:
    """Raise `TraceError` if a name that the run needs is taken by a file that may be the user's.

    The run needs its manifest, that manifest's draft, and the folders of `repeats` repeats.
    """

    def is_needed(name: str) -> bool:
        repeat = REPEAT_NAME.fullmatch(name)
        return int(repeat[1]) <= repeats if repeat else name == manifest_name

    taken = list(filter(is_needed, contents.others))
    draft = os.path.join(folder, f"{manifest_name}.new")
    if os.path.lexists(draft):
        if os.path.isfile(draft) and (not os.path.getsize(draft) or read_manifest(draft)):
            os.unlink(draft)  # left by a run that was killed while it wrote its manifest
        else:
            taken.append(f"{manifest_name}.new")
    if taken:
        path = os.path.join(folder, taken[0])
        raise TraceError(f"{path} is in the way, and may not be kprof's; move or remove it")
    for number, path in contents.repeats.items():
        if number <= repeats:
            _check_names_are_free(path, scan(path), manifest_name, 0)
