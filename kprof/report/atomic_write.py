"""Writing an output file atomically, and checking that it would not overwrite a trace."""

import contextlib
import errno
import fnmatch
import os
import shutil
import stat
from collections.abc import Iterator
from typing import BinaryIO

from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import folder
from kprof.tracefile.errors import TraceError


def belongs_to_a_trace(path: str) -> bool:
    """Whether `path` is one of a trace's files, or would be mistaken for one if it were written."""
    path = os.path.realpath(path)
    parent, name = os.path.split(path)
    if os.path.isfile(path) and folder.has_magic(path):
        return True
    is_session = fnmatch.fnmatchcase(name, fmt.SESSION_NAME.format("*"))
    is_companion = is_session or folder.is_shared_file(name)
    if not (folder.is_manifest(name) or is_companion or name.endswith((fmt.SUFFIX, ".log"))):
        return False
    try:
        contents = folder.scan(parent)
    except TraceError:
        return False
    if name.endswith(".log"):
        return any(
            path == folder.output_path_of(*manifest) for manifest in contents.manifests.items()
        )
    return bool(contents.manifests) or any(map(folder.has_magic, contents.files))


@contextlib.contextmanager
def atomic_file(path: str) -> Iterator[BinaryIO]:
    """Yield a temporary file, which replaces `path` if the block ends without an exception.

    If `path` can be written but not replaced, the finished temporary file is copied into it. If it
    is a device or a pipe, it is written directly.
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
    real_path = os.path.realpath(path)
    temp_path = os.path.join(os.path.dirname(real_path), f".kprof-{os.urandom(4).hex()}.partial")
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, temp_path)
        try:
            file: BinaryIO = stack.enter_context(open(temp_path, "xb"))
            can_replace = old is None or _copy_owner_and_mode(old, temp_path)
        except OSError as error:
            if old is None or error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise OSError(error.errno, error.strerror, path) from None
            # The file is writable but its folder is not, so use the system's temporary folder.
            import tempfile

            descriptor, temp_path = tempfile.mkstemp(".partial", "kprof-")
            stack.callback(_remove, temp_path)
            file = stack.enter_context(open(descriptor, "wb"))
            can_replace = False
        yield file
        file.close()  # a network file system may only report a full disk now
        if not (can_replace and _try_replace(temp_path, real_path)):
            shutil.copyfile(temp_path, real_path)


def _copy_owner_and_mode(old: os.stat_result, temp_path: str) -> bool:
    """Give the temporary file the old file's owner and mode. Return whether it may replace it.

    It may not if the owner cannot be set, or if the old file has other hard links.
    """
    with contextlib.suppress(OSError):  # some file systems have no modes
        os.chmod(temp_path, stat.S_IMODE(old.st_mode))
    new = os.stat(temp_path)
    try:
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.chown(temp_path, old.st_uid, old.st_gid)
    except OSError:
        return False
    return old.st_nlink <= 1


def _try_replace(temp_path: str, path: str) -> bool:
    """Rename the temporary file to `path`. Return False if `path` is a mount point."""
    try:
        os.replace(temp_path, path)
    except OSError as error:
        if error.errno != errno.EBUSY:  # containers often mount single files
            raise
        return False
    return True


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
