"""How the ranks of a job agree on one trace folder, and on which rank prints the report.

The ranks communicate only through files in the folder: their manifests, and empty marker files. A
marker is created exclusively, so exactly one rank succeeds in creating it.
"""

import contextlib
import errno
import os
import time
import zlib
from typing import Any, NamedTuple

from kprof.common.files import open_private
from kprof.tracefile.directory import folder, host
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import get_typed

# A rank that has not started this long after the latest one is assumed not to run kprof.
_START_TIMEOUT_NS = 30 * 10**9


class JobState(NamedTuple):
    """The state of a job, as seen by a rank that has just ended."""

    running: bool = True  # whether a rank that has started is still running
    absent: int = 0  # the number of ranks that have not started
    absent_may_start: bool = False  # whether the absent ranks may still start
    key: str = ""  # equal for all ranks that see the same set of ended ranks

    @property
    def is_over(self) -> bool:
        return not (self.running or self.absent_may_start)

    @property
    def is_waiting_for_absent(self) -> bool:
        """Whether every rank that started has ended, but others may still start."""
        return self.absent_may_start and not self.running


def make_or_join(path: str, rank: int, size: int | None, program: str) -> None:
    """Create the folder `path` for this job, unless another of its ranks already has.

    Raises `FileExistsError` if the folder belongs to another job. If the job has no id, `size` and
    `program` help to identify it.
    """
    job_id = host.job_id()
    port = os.environ.get("MASTER_PORT")  # torchrun jobs that run at once have different ports
    marker = folder.JOB_MARKER + (job_id or _digest((size, program, port)))
    if not os.path.lexists(path):
        # The folder is renamed into place with the marker already in it, so two jobs that start
        # together cannot both take it.
        draft = f".{os.path.basename(path)[:100]}-{os.urandom(8).hex()}"
        draft = os.path.join(os.path.dirname(path), draft)
        os.mkdir(draft, 0o700)
        try:
            _create_marker(os.path.join(draft, marker))
            os.rename(draft, path)
        except OSError:
            folder.remove_markers(draft, marker)
            os.rmdir(draft)
            if not os.path.lexists(path):
                raise
    has_run = os.path.lexists(os.path.join(path, f"run-{rank}.json"))
    marker_exists = os.path.exists(os.path.join(path, marker))
    if has_run or not marker_exists or (not job_id and _job_is_over(path)):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)


def _job_is_over(path: str) -> bool:
    """Whether the job in the folder `path` has ended, and none of its ranks started recently.

    If such a job lacked a rank, the same rank of a later job must not take the vacant slot.
    """
    names: list[str] = []
    with contextlib.suppress(OSError):
        names = list(filter(folder.is_manifest, os.listdir(path)))
    manifests = (folder.read_manifest(os.path.join(path, name)) or {} for name in names)
    return bool(names) and all(
        _has_ended(manifest) and not _is_recent(_start_of(manifest)) for manifest in manifests
    )


def job_state(claim: Claim) -> JobState:
    """Return the state of the job that `claim` belongs to.

    Call this only after the rank has written its end to its manifest. Then the last rank to call it
    is certain to see that all have ended.
    """
    try:
        manifest_names = list(filter(folder.is_manifest, os.listdir(claim.folder)))
    except OSError:
        return JobState()  # the reporting rank found the trace empty, and removed it
    peers: list[dict[str, Any]] = []
    for name in manifest_names:
        peer = folder.read_manifest(os.path.join(claim.folder, name))
        if peer and claim.is_same_job(peer) and _round(peer) >= _round(claim.manifest):
            if peer.get("claim") != claim.rank and not _has_ended(peer):
                return JobState()
            peers.append(peer)
    if not any(peer.get("claim") == claim.rank for peer in peers):
        return JobState()
    starts = sorted(map(_start_of, peers))
    absent = max((claim.size or 0) - len(peers), 0)
    # A lone rank waits for no others: either each rank has its own folder, or only one runs kprof.
    absent_may_start = bool(absent) and len(manifest_names) > 1 and _is_recent(starts[-1])
    return JobState(False, absent, absent_may_start, _digest(starts))


def create_marker(claim: Claim, topic: str) -> bool:
    """Return True to exactly one of the ranks that call this with the same `topic`."""
    try:
        _create_marker(_marker_path(claim, topic))
    except (FileExistsError, FileNotFoundError):
        return False
    except OSError:
        pass  # the disk is full, and a repeated message is better than none
    return True


def has_marker(claim: Claim, topic: str) -> bool:
    """Whether a rank has called `create_marker` with this `topic`, or the folder is gone."""
    return os.path.exists(_marker_path(claim, topic)) or not os.path.isdir(claim.folder)


def _marker_path(claim: Claim, topic: str) -> str:
    return os.path.join(claim.folder, folder.REPORT_MARKER + topic)


def claim_report(claim: Claim, state: JobState, force: bool) -> bool:
    """Return True to exactly one of the ranks that saw the job end. That rank prints the report.

    With `force`, it also removes the files of an earlier job that no rank of this job has replaced.
    """
    if not create_marker(claim, state.key):
        return False
    if force and state.absent:
        with contextlib.suppress(OSError, TraceError):
            contents = folder.scan(claim.folder)
            old_ranks = {
                manifest.get("claim")
                for manifest in contents.manifests.values()
                if not claim.is_same_job(manifest)
            }
            claims = folder.claims_in(contents)
            folder.remove([path for path, rank in claims.items() if rank in old_ranks], contents)
    return True


def problems(contents: folder.Contents) -> list[str]:
    """Describe what the manifests and pointer files show to be missing or out of place."""
    messages = [
        f"the files that {stage.host} recorded in {stage.path} are not gathered; "
        f"{stage.gather_advice}"
        for stage in contents.stages
        if not stage.is_accessible and os.path.exists(stage.pointer)
    ]
    rank_manifests = [manifest for manifest in contents.manifests.values() if "job" in manifest]
    if len({repr((manifest["job"], manifest.get("ranks"))) for manifest in rank_manifests}) > 1:
        messages.append(
            "some ranks are from an earlier job, which this job has only partly replaced"
        )
    expected = sum(get_typed(manifest, "own_files", int) or 0 for manifest in rank_manifests)
    if expected > len(contents.files) and not messages:
        messages.append(f"only {len(contents.files)} of the ranks' {expected} files are there")
    return messages


def _has_ended(manifest: dict[str, Any]) -> bool:
    """Whether a rank has ended, and its files have been gathered."""
    return "end_ns" in manifest and not manifest.get("gathering")


def _is_recent(start_unix_ns: int) -> bool:
    return time.time_ns() - start_unix_ns < _START_TIMEOUT_NS


def _start_of(manifest: dict[str, Any]) -> int:
    return get_typed(manifest, "start_unix_ns", int) or 0


def _round(manifest: dict[str, Any]) -> int:
    return get_typed(manifest, "round", int) or 0


def _digest(value: object) -> str:
    return f"{zlib.crc32(ascii(value).encode()):08x}"


def _create_marker(path: str) -> None:
    """Create an empty file. Raises `FileExistsError` if it exists."""
    os.close(open_private(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
