"""Writing a file whole or not at all, and never over a trace."""

import contextlib
import errno
import fnmatch
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import folder
from kprof.tracefile.errors import TraceError


def belongs_to_a_trace(path: str) -> bool:
    """Whether it is a trace's file, or would be taken for one."""
    path = os.path.realpath(path)
    parent, name = os.path.split(path)
    if os.path.isfile(path) and folder.has_magic(path):
        return True
    is_session = fnmatch.fnmatchcase(name, fmt.SESSION_NAME.format("*"))
    if not (folder.is_manifest(name) or is_session or name.endswith((fmt.SUFFIX, ".log"))):
        return False
    try:
        contents = folder.scan(parent)
    except TraceError:
        return False
    if name.endswith(".log"):
        return any(path == folder.output_of(*manifest) for manifest in contents.manifests.items())
    return bool(contents.manifests) or any(map(folder.has_magic, contents.files))


@contextlib.contextmanager
def whole_file(path: str) -> Iterator[BinaryIO]:
    """Yield a draft, which takes the place of `path` if the block ends well.

    A file that can be written but not replaced is filled from the finished draft. A device or a
    pipe is written directly.
    """
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    if not os.path.basename(path) or (old and not stat.S_ISREG(old.st_mode)):
        with open(path, "wb") as stream:
            yield stream
        return
    if old and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    real = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(real), f".kprof-{os.urandom(4).hex()}.partial")
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, draft)
        try:
            file: BinaryIO = stack.enter_context(open(draft, "xb"))
            can_replace = old is None or _take_after(old, draft)
        except OSError as error:
            if old is None or error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise OSError(error.errno, error.strerror, path) from None
            descriptor, draft = tempfile.mkstemp(".partial", "kprof-")
            stack.callback(_remove, draft)
            file, can_replace = stack.enter_context(open(descriptor, "wb")), False
        yield file
        file.close()  # which is when a network's file system says that it is full
        if not (can_replace and _replaced(draft, real)):
            shutil.copyfile(draft, real)


def _take_after(old: os.stat_result, draft: str) -> bool:
    """Give the draft the old file's owner and mode, and say if it can stand in for it."""
    with contextlib.suppress(OSError):  # some file systems have no modes
        os.chmod(draft, stat.S_IMODE(old.st_mode))
    new = os.stat(draft)
    try:
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.chown(draft, old.st_uid, old.st_gid)
    except OSError:
        return False
    return old.st_nlink <= 1


def _replaced(draft: str, path: str) -> bool:
    try:
        os.replace(draft, path)
    except OSError as error:
        if error.errno != errno.EBUSY:  # the file is a mount point, as it can be in a container
            raise
        return False
    return True


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
