"""Recording on a host's own disk, and gathering the files into the trace afterwards.

A stage is such a folder. From before its first file until after its last is gathered, a note in the
trace names it. So a reader on that host finds the files, and one elsewhere knows what it lacks.
"""

import contextlib
import json
import os
import re
from typing import NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile import mounts, origin
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import typed

CHOICE = "KPROF_LOCAL_DIR"
STAGE = "_KPROF_STAGE"  # set by `kprof run` to the stage that it will gather, or to ""
PREFIX = "kprof-local-"
_NOTE = re.compile(r"local-([0-9a-f]{16})\.json")
_SCRATCH_VARIABLES = ("SLURM_TMPDIR", "TMPDIR")
_SCRATCH = ("/tmp", "/var/tmp")


class Stage(NamedTuple):
    note: str  # its path, in the trace
    path: str
    host: str
    claim: int | None

    def files(self) -> list[str]:
        try:
            names = sorted(os.listdir(self.path))
        except OSError:
            return []
        return [os.path.join(self.path, name) for name in names if name.endswith(fmt.SUFFIX)]

    @property
    def is_in_reach(self) -> bool:
        return os.access(self.path, os.R_OK | os.X_OK)

    @property
    def remedy(self) -> str:
        import shlex

        trace = shlex.quote(os.path.dirname(self.note))
        return f"run `kprof gather {trace}` on {self.host} once the program has ended"

    def gather(self) -> int:
        """Move the files into the trace, and count them. None goes until all have arrived."""
        folder, copied = os.path.dirname(self.note), set[str]()
        try:
            os.stat(self.note)  # without it, the trace has been removed or replaced
        except FileNotFoundError:
            self.discard()
        except OSError:
            pass
        try:
            while fresh := set(self.files()) - copied:  # a worker may make its file meanwhile
                for path in fresh:
                    _copy(path, folder)
                copied |= fresh
        except OSError as error:
            if not os.path.exists(self.note) and not self.is_in_reach:
                return 0  # another process was quicker
            raise TraceError(
                f"cannot gather the files into {folder}: {error.strerror}. They stay in "
                f"{self.path}; mend that, and {self.remedy}"
            ) from None
        self.discard()
        return len(copied)

    def discard(self) -> None:
        import shutil

        with contextlib.suppress(OSError):
            os.unlink(self.note)
        shutil.rmtree(self.path, ignore_errors=True)


def choice(given: str | os.PathLike[str] | None) -> str:
    """Return "auto", "off" or an absolute path."""
    text = os.fsdecode(given or os.environ.get(CHOICE) or "auto")
    is_word = text in ("auto", "off") and not isinstance(given, os.PathLike)
    return text if is_word else os.path.abspath(text)


def begin(folder: str, claim: int | None, given: str | os.PathLike[str] | None) -> Stage | None:
    """Make a stage for the trace `folder`, if one is asked for or called for."""
    chosen = choice(given)
    if chosen == "off" or (chosen == "auto" and not mounts.network_type(folder)):
        return None
    if chosen != "auto":
        try:
            os.makedirs(chosen, exist_ok=True)
            return _make(folder, claim, chosen)
        except OSError as error:
            raise TraceError(
                f"cannot record under {chosen}: {error.strerror}; choose another local folder"
            ) from None
    for place in _local_places():
        with contextlib.suppress(OSError):
            return _make(folder, claim, place)
    return None  # the host has no disk, and the trace's own folder is as good as any


def describe(folder: str) -> str:
    """Say where a trace in `folder` would be recorded."""
    chosen, kind = choice(None), mounts.network_type(folder)
    places = {"off": [], "auto": _local_places() if kind else []}.get(chosen, [chosen])
    how = f"under {places[0]}, and gathered" if places else "in place"
    return f"on {kind or 'a local disk'}; traces are recorded {how}"


def _local_places() -> list[str]:
    places = filter(None, (*map(os.environ.get, _SCRATCH_VARIABLES), *_SCRATCH))
    usable = (place for place in places if os.access(place, os.W_OK | os.X_OK))
    return [os.path.abspath(place) for place in usable if not mounts.network_type(place)]


def is_stage(folder: str) -> bool:
    return os.path.basename(folder).startswith(PREFIX)


def read(note: str) -> Stage | None:
    """Return the stage that a file in a trace names, if it is such a note."""
    if not ((match := _NOTE.fullmatch(os.path.basename(note))) and os.path.isfile(note)):
        return None
    with contextlib.suppress(OSError, ValueError, RecursionError), open(note, "rb") as file:
        data = json.loads(file.read(1 << 16))
        path = isinstance(data, dict) and typed(data, "path", str)
        # A stage gets removed, so a note may name no folder but one that was made for it.
        if path and os.path.basename(path) == PREFIX + match[1] and "\0" not in path:
            return Stage(note, path, typed(data, "host", str) or "", typed(data, "claim", int))
    return None


def _make(folder: str, claim: int | None, place: str) -> Stage:
    token = os.urandom(8).hex()
    note, path = os.path.join(folder, f"local-{token}.json"), os.path.join(place, PREFIX + token)
    stage = Stage(note, path, origin.host_name(), claim)
    os.mkdir(path, 0o700)
    try:
        with open(f"{note}.new", "x", opener=_private) as file:
            json.dump({"path": path, "host": stage.host, "claim": claim}, file)
        os.replace(f"{note}.new", note)
    except OSError:
        os.rmdir(path)
        raise
    return stage


def _copy(path: str, folder: str) -> None:
    """Reading from the start gives a sound file even if a lingering worker still appends to it."""
    import shutil

    draft = os.path.join(folder, f".gathering-{os.urandom(8).hex()}")
    try:
        with open(path, "rb") as source, open(draft, "xb", opener=_private) as copy:
            shutil.copyfileobj(source, copy, 1 << 20)
            copy.flush()
            os.fsync(copy.fileno())  # a full quota may show only now
        os.replace(draft, os.path.join(folder, os.path.basename(path)))
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)
