"""Telling a network file system, where mapping a file is slow or unsafe, from a local one."""

import os
import re

_TABLE = "/proc/self/mountinfo"
_SCRATCH_VARIABLES = ("SLURM_TMPDIR", "TMPDIR")
_SCRATCH = ("/tmp", "/var/tmp")
_NETWORK = re.compile(
    r"nfs4?|lustre|gpfs|cifs|smb3|smbfs|beegfs|ceph|9p|afs|glusterfs|panfs|wekafs|dvs|pvfs2|gfs2"
    r"|ocfs2|virtiofs|vboxsf|fuse|fuse\.(?!fuse-overlayfs$).*"  # that one is a container's own disk
)


def network_type(path: str) -> str | None:
    """Return the type of the file system that holds `path`, if it is not a local one."""
    try:
        with open(_TABLE, "rb") as file:
            lines = file.read().splitlines()
    except OSError:
        return None
    inside, kind, longest = os.path.join(os.fsencode(os.path.realpath(path)), b""), b"", 0
    for line in lines:
        before, _, after = line.partition(b" - ")
        if len(fields := before.split(b" ")) < 5:
            continue
        point = re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), fields[4])
        point = os.path.join(point, b"")
        if inside.startswith(point) and len(point) >= longest:  # a later mount covers an earlier
            kind, longest = after.partition(b" ")[0], len(point)
    return os.fsdecode(kind) if _NETWORK.fullmatch(os.fsdecode(kind)) else None


def scratch_places() -> list[str]:
    """Return the writable folders for scratch files on this host's own disks, the best first."""
    places = filter(None, (*map(os.environ.get, _SCRATCH_VARIABLES), *_SCRATCH))
    usable = (place for place in places if os.access(place, os.W_OK | os.X_OK))
    return [os.path.abspath(place) for place in usable if not network_type(place)]
