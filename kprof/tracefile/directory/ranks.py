"""How the ranks of a job agree on one folder and one reporter, with only files to talk by."""

import contextlib
import errno
import os
import time
import zlib
from typing import Any, NamedTuple

from kprof.common.files import private
from kprof.tracefile.directory import folder, host
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import typed

_LATE_NS = 30 * 10**9  # a rank that has not started this long after the last one runs no kprof


class Standing(NamedTuple):
    """A job, as one of its ranks finds it when that rank has ended."""

    running: bool = True
    absent: int = 0  # ranks that have not started
    awaited: bool = False  # whether those may yet come
    key: str = ""  # the same for all who find the same ranks ended

    @property
    def is_over(self) -> bool:
        return not (self.running or self.awaited)

    @property
    def is_early(self) -> bool:
        return self.awaited and not self.running


def make_or_join(path: str, rank: int, size: int | None, program: str) -> None:
    """Make a folder for this job, unless a peer has. Raise `FileExistsError` if it is another's."""
    name, port = host.job_id(), os.environ.get("MASTER_PORT")  # torchrun's jobs differ by that
    mark = folder.JOB_MARK + (name or _digest((size, program, port)))
    if not os.path.lexists(path):
        # It appears with its mark in it, so two jobs that start together cannot both take it.
        draft = f".{os.path.basename(path)[:100]}-{os.urandom(8).hex()}"
        draft = os.path.join(os.path.dirname(path), draft)
        os.mkdir(draft, 0o700)
        try:
            _touch(os.path.join(draft, mark))
            os.rename(draft, path)
        except OSError:
            folder.remove_marks(draft, mark)
            os.rmdir(draft)
            if not os.path.lexists(path):
                raise
    has_run = os.path.lexists(os.path.join(path, f"run-{rank}.json"))
    if has_run or not os.path.exists(os.path.join(path, mark)) or (not name and _is_past(path)):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)


def _is_past(path: str) -> bool:
    """Whether the job there is over. If it lacked a rank, the next job's must not fill the gap."""
    names: list[str] = []
    with contextlib.suppress(OSError):
        names = list(filter(folder.is_manifest, os.listdir(path)))
    found = (folder.read_manifest(os.path.join(path, name)) or {} for name in names)
    return bool(names) and all(_has_ended(one) and not _is_recent(_start_of(one)) for one in found)


def standing(claim: Claim) -> Standing:
    """Ask only once the rank's own end is noted: then the last to ask is sure to find all ended."""
    try:
        manifests = list(filter(folder.is_manifest, os.listdir(claim.folder)))
    except OSError:
        return Standing()  # the reporter found the trace empty, and removed it
    peers: list[dict[str, Any]] = []
    for name in manifests:
        one = folder.read_manifest(os.path.join(claim.folder, name))
        if one and claim.is_of_job(one) and _round(one) >= _round(claim.manifest):
            if one.get("claim") != claim.rank and not _has_ended(one):
                return Standing()
            peers.append(one)
    if not any(one.get("claim") == claim.rank for one in peers):
        return Standing()
    starts = sorted(map(_start_of, peers))
    absent = max((claim.size or 0) - len(peers), 0)
    # A rank that is alone has a path of its own, or is the only one to run kprof.
    awaited = bool(absent) and len(manifests) > 1 and _is_recent(starts[-1])
    return Standing(False, absent, awaited, _digest(starts))


def is_first(claim: Claim, what: str) -> bool:
    """Return True to just one of the ranks that ask about `what`."""
    try:
        _touch(_mark(claim, what))
    except (FileExistsError, FileNotFoundError):
        return False
    except OSError:
        pass  # the disk is full, and saying a thing twice is better than never
    return True


def has_happened(claim: Claim, what: str) -> bool:
    return os.path.exists(_mark(claim, what)) or not os.path.isdir(claim.folder)


def _mark(claim: Claim, what: str) -> str:
    return os.path.join(claim.folder, folder.REPORT_MARK + what)


def take_report(claim: Claim, found: Standing, force: bool) -> bool:
    """Return True to just one of the ranks that found the job over."""
    if not is_first(claim, found.key):
        return False
    if force and found.absent:  # nobody came to replace these
        with contextlib.suppress(OSError, TraceError):
            contents = folder.scan(claim.folder)
            old = {m.get("claim") for m in contents.manifests.values() if not claim.is_of_job(m)}
            claims = folder.claims_in(contents)
            folder.remove([path for path, rank in claims.items() if rank in old], contents)
    return True


def problems(contents: folder.Contents) -> list[str]:
    """Return what the notes in a trace say is missing from it, or does not belong."""
    found = [
        f"the files that {stage.host} recorded in {stage.path} are not gathered; {stage.remedy}"
        for stage in contents.stages
        if not stage.is_in_reach and os.path.exists(stage.note)
    ]
    ranks = [one for one in contents.manifests.values() if "job" in one]
    if len({repr((one["job"], one.get("ranks"))) for one in ranks}) > 1:
        found.append("some ranks are of an earlier job, which this one has not wholly replaced")
    expected = sum(typed(one, "own_files", int) or 0 for one in ranks)
    if expected > len(contents.files) and not found:
        found.append(f"only {len(contents.files)} of the ranks' {expected} files are there")
    return found


def _has_ended(manifest: dict[str, Any]) -> bool:
    return "end_ns" in manifest and not manifest.get("gathering")


def _is_recent(start_unix_ns: int) -> bool:
    return time.time_ns() - start_unix_ns < _LATE_NS


def _start_of(manifest: dict[str, Any]) -> int:
    return typed(manifest, "start_unix_ns", int) or 0


def _round(manifest: dict[str, Any]) -> int:
    return typed(manifest, "round", int) or 0


def _digest(facts: object) -> str:
    return f"{zlib.crc32(ascii(facts).encode()):08x}"


def _touch(path: str) -> None:
    os.close(private(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
