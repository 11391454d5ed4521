"""Recording into a staging folder on a local disk, and gathering the files afterwards.

Memory-mapping a file on a network file system is slow or unsafe. So when the trace folder is on
one, each host records into a `StagingFolder` on its own disk. "Gathering" moves those files
into the trace when the program ends.

A pointer file in the trace, `local-TOKEN.json`, names the staging folder. It exists from before the
first file is written until the last is gathered. With it, a reader on the same host finds the
files, and a reader on another host can say what is missing.
"""

import contextlib
import errno
import json
import os
import re
import stat
from typing import NamedTuple

from kprof.common.files import open_private
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory.host import host_name
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import get_typed

# The user's choice of where to stage; see `resolve_local_dir`.
LOCAL_DIR_VARIABLE = "KPROF_LOCAL_DIR"
# `kprof run` sets this to the staging folder that it will gather, or to "".
STAGING_VARIABLE = "_KPROF_STAGE"

DRAFT_PREFIX = ".gathering-"  # starts the name of a file while it is being copied into the trace
_FOLDER_PREFIX = "kprof-local-"
_POINTER_NAME = re.compile(r"local-([0-9a-f]{16})\.json")
_MAX_POINTER_BYTES = 1 << 16

_MOUNT_TABLE = "/proc/self/mountinfo"
_SCRATCH_VARIABLES = ("SLURM_TMPDIR", "TMPDIR")
_SCRATCH_FOLDERS = ("/tmp", "/var/tmp")
_NETWORK_TYPES = re.compile(
    r"nfs4?|lustre|gpfs|cifs|smb3|smbfs|beegfs|ceph|9p|afs|glusterfs|panfs|wekafs|dvs|pvfs2|gfs2"
    r"|ocfs2|virtiofs|vboxsf|fuse|fuse\.(?!fuse-overlayfs$).*"  # fuse-overlayfs is local
)


def network_type(path: str) -> str | None:
    """Return the type of the network file system that holds `path`, or None if it is local."""
    try:
        with open(_MOUNT_TABLE, "rb") as file:
            lines = file.read().splitlines()
    except OSError:
        return None
    # Both paths end with a slash, so that /home does not match /homework.
    real_path = os.path.join(os.fsencode(os.path.realpath(path)), b"")
    fs_type, longest = "", 0
    for line in lines:
        before, _, after = line.partition(b" - ")
        fields = before.split(b" ")
        if len(fields) < 5:
            continue
        # The fifth field is the mount point, with octal escapes such as \040 for a space.
        mount_point = re.sub(
            rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), fields[4]
        )
        mount_point = os.path.join(mount_point, b"")
        # The innermost mount wins. Of two at one point, the later hides the earlier.
        if real_path.startswith(mount_point) and len(mount_point) >= longest:
            fs_type, longest = os.fsdecode(after.partition(b" ")[0]), len(mount_point)
    return fs_type if _NETWORK_TYPES.fullmatch(fs_type) else None


def _local_scratch_folders() -> list[str]:
    """Return the writable folders for scratch files on this host's own disks, the best first."""
    candidates = filter(None, (*map(os.environ.get, _SCRATCH_VARIABLES), *_SCRATCH_FOLDERS))
    usable = (path for path in candidates if os.access(path, os.W_OK | os.X_OK))
    return [os.path.abspath(path) for path in usable if not network_type(path)]


class StagingFolder(NamedTuple):
    """A staging folder, as its pointer file describes it."""

    pointer: str  # the path of the pointer file, in the trace
    path: str  # of the staging folder, on `host`
    host: str
    claim: int | None  # the rank that records there
    original_pointer: str  # where the pointer file was created; in a copy of the trace, elsewhere

    def files(self) -> list[str]:
        """Return the paths of its trace files, or none if it cannot be read from here."""
        try:
            return self._list_files() if self.is_accessible else []
        except OSError:
            return []

    def _list_files(self) -> list[str]:
        names = sorted(os.listdir(self.path))
        paths = (os.path.join(self.path, name) for name in names if name.endswith(fmt.SUFFIX))
        return [path for path in paths if os.path.isfile(path) and not os.path.islink(path)]

    @property
    def is_accessible(self) -> bool:
        """Whether the folder exists on this host, can be trusted, and can be read."""
        return is_trusted(self.path, self.pointer) and os.access(self.path, os.R_OK | os.X_OK)

    @property
    def lost_message(self) -> str:
        """The message for a staging folder that has been deleted."""
        return f"{self.path} is gone from this host, and its events with it"

    @property
    def gather_advice(self) -> str:
        """The advice on how to gather the files by hand."""
        import shlex

        trace = shlex.quote(os.path.dirname(self.pointer))
        return f"run `kprof gather {trace}` on {self.host} once the program has ended"

    def gather(self) -> int:
        """Move the files into the trace, and return how many there were.

        No file is deleted until all have been copied. Raises `TraceError` if they cannot be.
        """
        folder = os.path.dirname(self.pointer)
        copied: set[str] = set()
        try:
            # List the files again after each pass, since a worker may create one meanwhile.
            while remaining := set(self._list_files()) - copied:
                os.stat(self.pointer)  # raises if the trace was moved or replaced
                for path in remaining:
                    _copy_atomically(path, folder, self._draft_prefix)
                copied |= remaining
        except OSError as error:
            if message := self._describe_failure(error):
                raise TraceError(message) from None
            return 0
        self.discard()
        return len(copied)

    def _describe_failure(self, error: OSError) -> str | None:
        """Return the message for an error while gathering, or None if nothing is wrong.

        Nothing is wrong if another process has gathered the files, or has replaced their trace.
        """
        folder = os.path.dirname(self.pointer)
        is_missing = isinstance(error, FileNotFoundError)
        has_pointer = os.path.exists(self.pointer)
        if is_missing and not os.path.lexists(self.path):
            return self.lost_message if has_pointer else None
        if is_missing and not has_pointer:
            return (
                f"{folder} was moved, removed or replaced, so the files stay in {self.path}; if it "
                "was moved, run `kprof gather` on it"
            )
        return (
            f"cannot gather the files into {folder}: {error.strerror}. They stay in {self.path}; "
            f"fix that, and {self.gather_advice}"
        )

    @property
    def _draft_prefix(self) -> str:
        return DRAFT_PREFIX + os.path.basename(self.path).removeprefix(_FOLDER_PREFIX)

    def discard(self) -> None:
        """Remove the pointer file, and the staging folder unless the original trace needs it."""
        import shutil

        folder = os.path.dirname(self.pointer)
        is_accessible = self.is_accessible  # this needs the pointer file, which is about to go
        with contextlib.suppress(OSError):
            os.unlink(self.pointer)
            for name in os.listdir(folder):
                if name.startswith(self._draft_prefix):  # left by a process killed while gathering
                    os.unlink(os.path.join(folder, name))
        if is_accessible and not os.path.exists(self.original_pointer):
            shutil.rmtree(self.path, ignore_errors=True)


def resolve_local_dir(given: str | os.PathLike[str] | None) -> str:
    """Return where to stage: "auto", "off", or the absolute path of a folder.

    `given` is the `local_dir` option. Without it, the environment decides. A path object is always
    a folder, even if it is named "auto" or "off".
    """
    text = os.fsdecode(given or os.environ.get(LOCAL_DIR_VARIABLE) or "auto")
    is_keyword = text in ("auto", "off") and not isinstance(given, os.PathLike)
    return text if is_keyword else os.path.abspath(text)


def begin(
    folder: str, claim: int | None, given: str | os.PathLike[str] | None
) -> StagingFolder | None:
    """Create a staging folder for the trace `folder`, or return None to record there directly.

    `claim` is this process's rank, and `given` is as for `resolve_local_dir`. Under "auto",
    only a trace on a network file system is staged.
    """
    chosen = resolve_local_dir(given)
    if chosen == "off" or (chosen == "auto" and not network_type(folder)):
        return None
    if chosen != "auto":
        try:
            os.makedirs(chosen, exist_ok=True)
            return _create_stage(folder, claim, chosen)
        except OSError as error:
            raise TraceError(
                f"cannot record under {chosen}: {error.strerror}; choose another local folder"
            ) from None
    for parent in _local_scratch_folders():
        with contextlib.suppress(OSError):
            return _create_stage(folder, claim, parent)
    return None  # the host has no usable local disk


def describe(folder: str) -> str:
    """Say where a trace in `folder` would be recorded, for `kprof doctor`."""
    chosen = resolve_local_dir(None)
    fs_type = network_type(folder)
    if chosen == "auto":
        parents = _local_scratch_folders() if fs_type else []
    else:
        parents = [] if chosen == "off" else [chosen]
    where = f"under {parents[0]}, and gathered" if parents else "in place"
    return f"on {fs_type or 'a local disk'}; traces are recorded {where}"


def is_staging_folder(folder: str) -> bool:
    """Whether `folder` is named like a staging folder."""
    return os.path.basename(folder).startswith(_FOLDER_PREFIX)


def is_trusted(stage: str, pointer: str = "") -> bool:
    """Whether `stage` is a real folder that belongs to this user, or to the owner of `pointer`.

    The name alone proves nothing: on another host, or after a clean-up, anybody can create
    something with that name in /tmp.
    """
    try:
        status = os.lstat(stage)
        is_mine = not hasattr(os, "geteuid") or status.st_uid == os.geteuid()
        return stat.S_ISDIR(status.st_mode) and (
            is_mine or status.st_uid == os.stat(pointer).st_uid
        )
    except OSError:
        return False


def read_pointer(pointer: str) -> StagingFolder | None:
    """Return the staging folder that the file `pointer` names, if it is a valid pointer file."""
    match = _POINTER_NAME.fullmatch(os.path.basename(pointer))
    if not (match and os.path.isfile(pointer)):
        return None
    with contextlib.suppress(OSError, ValueError, RecursionError), open(pointer, "rb") as file:
        data = json.loads(file.read(_MAX_POINTER_BYTES))
        path = get_typed(data, "path", str) if isinstance(data, dict) else None
        # Gathering deletes the folder, so accept only one whose name has this pointer's token.
        if not path or os.path.basename(path) != _FOLDER_PREFIX + match[1]:
            return None
        # A null byte would make every later use of the path raise ValueError.
        if os.path.isabs(path) and b"\0" not in os.fsencode(path):
            host = get_typed(data, "host", str) or ""
            original_pointer = get_typed(data, "note", str) or ""
            return StagingFolder(
                pointer, path, host, get_typed(data, "claim", int), original_pointer
            )
    return None


def _create_stage(folder: str, claim: int | None, parent: str) -> StagingFolder:
    """Create a staging folder under `parent`, and its pointer file in the trace `folder`."""
    token = os.urandom(8).hex()
    pointer = os.path.join(folder, f"local-{token}.json")
    path = os.path.join(parent, _FOLDER_PREFIX + token)
    stage = StagingFolder(pointer, path, host_name(), claim, pointer)
    os.mkdir(path, 0o700)
    try:
        if not is_trusted(path):
            raise OSError(errno.EPERM, "a folder made there belongs to another user")
        with open(f"{pointer}.new", "x", opener=open_private) as file:
            json.dump({"path": path, "host": stage.host, "claim": claim, "note": pointer}, file)
        os.replace(f"{pointer}.new", pointer)
    except OSError:
        os.rmdir(path)
        raise
    return stage


def _copy_atomically(path: str, folder: str, prefix: str) -> None:
    """Copy a trace file into `folder`, through a temporary name that starts with `prefix`.

    The file is read from its start, so the copy is valid even if a worker is still appending to it.
    """
    import shutil

    draft = os.path.join(folder, prefix + os.urandom(8).hex())
    try:
        with open(path, "rb") as source, open(draft, "xb", opener=open_private) as copy:
            shutil.copyfileobj(source, copy, 1 << 20)
            copy.flush()
            os.fsync(copy.fileno())  # an exceeded quota may be reported only now
        os.replace(draft, os.path.join(folder, os.path.basename(path)))
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
