"""Telling a network file system, where mapping a file is slow or unsafe, from a local one.

Recording on a host's own disk, and gathering the files into the trace afterwards.

A stage is such a folder. From before its first file until after its last is gathered, a note in the
trace names it. So a reader on that host finds the files, and one elsewhere knows what it lacks.
"""

import contextlib
import errno
import json
import os
import re
import stat
from typing import NamedTuple

from kprof.common.files import private
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import host as origin
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import typed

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


CHOICE = "KPROF_LOCAL_DIR"
STAGE = "_KPROF_STAGE"  # set by `kprof run` to the stage that it will gather, or to ""
PREFIX = "kprof-local-"
DRAFT = ".gathering-"
_NOTE = re.compile(r"local-([0-9a-f]{16})\.json")


class Stage(NamedTuple):
    note: str  # its path, in the trace
    path: str
    host: str
    claim: int | None
    first_note: str  # where the note was made; a copy of the trace has one too

    def files(self) -> list[str]:
        try:
            return self._files() if self.is_in_reach else []
        except OSError:
            return []

    def _files(self) -> list[str]:
        names = sorted(os.listdir(self.path))
        paths = (os.path.join(self.path, name) for name in names if name.endswith(fmt.SUFFIX))
        return [path for path in paths if os.path.isfile(path) and not os.path.islink(path)]

    @property
    def is_in_reach(self) -> bool:
        return is_own(self.path, self.note) and os.access(self.path, os.R_OK | os.X_OK)

    @property
    def loss(self) -> str:
        return f"{self.path} is gone from this host, and its events with it"

    @property
    def remedy(self) -> str:
        import shlex

        trace = shlex.quote(os.path.dirname(self.note))
        return f"run `kprof gather {trace}` on {self.host} once the program has ended"

    def gather(self) -> int:
        """Move the files into the trace, and count them. None goes until all have arrived."""
        folder, copied = os.path.dirname(self.note), set[str]()
        try:
            while fresh := set(self._files()) - copied:  # a worker may make its file meanwhile
                os.stat(self.note)  # without it, this folder is not their trace
                for path in fresh:
                    _copy(path, folder, self._draft_prefix)
                copied |= fresh
        except OSError as error:
            if why := self._explain(error):
                raise TraceError(why) from None
            return 0
        self.discard()
        return len(copied)

    def _explain(self, error: OSError) -> str | None:
        """Return None if another process has gathered the files, or replaced their trace."""
        folder = os.path.dirname(self.note)
        is_missing, is_noted = isinstance(error, FileNotFoundError), os.path.exists(self.note)
        if is_missing and not os.path.lexists(self.path):
            return self.loss if is_noted else None
        if is_missing and not is_noted:
            return (
                f"{folder} was moved, removed or replaced, so the files stay in {self.path}; if it "
                "was moved, run `kprof gather` on it"
            )
        return (
            f"cannot gather the files into {folder}: {error.strerror}. They stay in {self.path}; "
            f"mend that, and {self.remedy}"
        )

    @property
    def _draft_prefix(self) -> str:
        return DRAFT + os.path.basename(self.path).removeprefix(PREFIX)

    def discard(self) -> None:
        import shutil

        folder, is_in_reach = os.path.dirname(self.note), self.is_in_reach
        with contextlib.suppress(OSError):
            os.unlink(self.note)
            for name in os.listdir(folder):
                if name.startswith(self._draft_prefix):  # of a gathering that was killed
                    os.unlink(os.path.join(folder, name))
        if is_in_reach and not os.path.exists(self.first_note):
            shutil.rmtree(self.path, ignore_errors=True)


def choice(given: str | os.PathLike[str] | None) -> str:
    """Return "auto", "off" or an absolute path."""
    text = os.fsdecode(given or os.environ.get(CHOICE) or "auto")
    is_word = text in ("auto", "off") and not isinstance(given, os.PathLike)
    return text if is_word else os.path.abspath(text)


def begin(folder: str, claim: int | None, given: str | os.PathLike[str] | None) -> Stage | None:
    """Make a stage for the trace `folder`, if one is asked for or called for."""
    chosen = choice(given)
    if chosen == "off" or (chosen == "auto" and not network_type(folder)):
        return None
    if chosen != "auto":
        try:
            os.makedirs(chosen, exist_ok=True)
            return _make(folder, claim, chosen)
        except OSError as error:
            raise TraceError(
                f"cannot record under {chosen}: {error.strerror}; choose another local folder"
            ) from None
    for place in scratch_places():
        with contextlib.suppress(OSError):
            return _make(folder, claim, place)
    return None  # the host has no disk, and the trace's own folder is as good as any


def describe(folder: str) -> str:
    """Say where a trace in `folder` would be recorded."""
    chosen, kind = choice(None), network_type(folder)
    places = {"off": [], "auto": scratch_places() if kind else []}.get(chosen, [chosen])
    how = f"under {places[0]}, and gathered" if places else "in place"
    return f"on {kind or 'a local disk'}; traces are recorded {how}"


def is_stage(folder: str) -> bool:
    return os.path.basename(folder).startswith(PREFIX)


def is_own(stage: str, note: str = "") -> bool:
    """Whether it is a folder of this user's, or of the note's.

    On another host, or after a clean-up, anybody can make something of that name in /tmp.
    """
    try:
        found = os.lstat(stage)
        is_mine = not hasattr(os, "geteuid") or found.st_uid == os.geteuid()
        return stat.S_ISDIR(found.st_mode) and (is_mine or found.st_uid == os.stat(note).st_uid)
    except OSError:
        return False


def read(note: str) -> Stage | None:
    """Return the stage that a file in a trace names, if it is such a note."""
    if not ((match := _NOTE.fullmatch(os.path.basename(note))) and os.path.isfile(note)):
        return None
    with contextlib.suppress(OSError, ValueError, RecursionError), open(note, "rb") as file:
        data = json.loads(file.read(1 << 16))
        path = isinstance(data, dict) and typed(data, "path", str)
        # A stage gets removed, so a note may name no folder but one that was made for it.
        if path and os.path.basename(path) == PREFIX + match[1]:
            host, first = (typed(data, key, str) or "" for key in ("host", "note"))
            if os.path.isabs(path) and b"\0" not in os.fsencode(path):  # or it raises ValueError
                return Stage(note, path, host, typed(data, "claim", int), first)
    return None


def _make(folder: str, claim: int | None, place: str) -> Stage:
    token = os.urandom(8).hex()
    note, path = os.path.join(folder, f"local-{token}.json"), os.path.join(place, PREFIX + token)
    stage = Stage(note, path, origin.host_name(), claim, note)
    os.mkdir(path, 0o700)
    try:
        if not is_own(path):
            raise OSError(errno.EPERM, "a folder made there belongs to another user")
        with open(f"{note}.new", "x", opener=private) as file:
            json.dump({"path": path, "host": stage.host, "claim": claim, "note": note}, file)
        os.replace(f"{note}.new", note)
    except OSError:
        os.rmdir(path)
        raise
    return stage


def _copy(path: str, folder: str, prefix: str) -> None:
    """Reading from the start gives a sound file even if a lingering worker still appends to it."""
    import shutil

    draft = os.path.join(folder, prefix + os.urandom(8).hex())
    try:
        with open(path, "rb") as source, open(draft, "xb", opener=private) as copy:
            shutil.copyfileobj(source, copy, 1 << 20)
            copy.flush()
            os.fsync(copy.fileno())  # a full quota may show only now
        os.replace(draft, os.path.join(folder, os.path.basename(path)))
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
