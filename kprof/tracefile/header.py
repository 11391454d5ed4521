"""Reading and checking the header of a trace file."""

import errno
import json
import os
import re
import zlib
from typing import Any, NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import ReadError, TraceError, WrongPathError
from kprof.tracefile.usage import Usage, unpack_usage

MAX_TIME_NS = 1 << 62  # all valid times are below this, so adding two cannot overflow an int64
_MAX_META_BYTES = 1 << 24
_COPY_AGAIN = "copy it again, or record again"
_HEARTBEAT_UNIT_NS = 10**6
_HEARTBEAT_BITS = 40  # the rest of its 64 bits are a checksum

# The name of the empty file that a worker leaves if it cannot write a header, with pid and errno.
_FAILURE_MARKER = r".*-(\d{1,10})-[0-9a-f]+\.errno-(\d{1,4})\.kpt"
_WRITE_ERROR_ADVICE = {
    errno.ENOSPC: "free some disk space, or record elsewhere",
    errno.EDQUOT: "free some disk space, or record elsewhere",
    errno.ENOMEM: "raise the limit on the process's address space (ulimit -v)",
    errno.EFBIG: "raise the limit on the size of files (ulimit -f)",
    errno.EMFILE: "raise the limit on open files (ulimit -n)",
}


class NewerFormatError(ReadError):
    """A trace file or a manifest has a format version that this kprof cannot read."""

    def __init__(self, path: str, version: object) -> None:
        problem = f"{path} has trace format {version}, which this kprof cannot read"
        super().__init__(problem, "upgrade kprof")


class Header(NamedTuple):
    """The header of a trace file. Times are on the process's monotonic clock unless noted."""

    header_size: int  # in bytes; the first chunk starts here
    pid: int
    ppid: int
    flags: int  # layout.FILE_*
    start_ns: int
    start_unix_ns: int  # the same moment as `start_ns`, on the wall clock
    # The writer updates the following fields in place.
    size: int  # of the whole file, in bytes
    dropped: int  # the number of events that could not be written
    loss_ns: int  # when the first event did not fit in the file, or else the first sample
    loss_causes: int  # layout.LOSS_*
    ending: int  # layout.RUNNING, STOPPED or EXITED
    end_ns: int
    meta: dict[str, Any]  # the JSON metadata, which never changes
    # The last time at which the launcher saw the process running, or None if it never did.
    heartbeat_ns: int | None = None
    usage: Usage | None = None  # None if it was never measured
    # Whether `kprof pause` has paused the process, or None if that command cannot reach it.
    pause_flag: bool | None = None
    is_folded: bool = False  # the file has format 2; a running process can change this to True

    @property
    def is_totals_only(self) -> bool:
        """Whether the file was folded from its start, and offers no timeline."""
        return self.is_folded and bool(self.flags & fmt.FILE_TOTALS_ONLY)

    @property
    def is_full(self) -> bool:
        """Whether the file has reached its size limit, or could not grow for another reason."""
        return bool(self.loss_causes & (fmt.LOSS_SIZE_LIMIT | fmt.LOSS_WRITE_FAILED))

    @property
    def lost_from_ns(self) -> int | None:
        """The time from which events are missing because the file is full, or None if none are."""
        has_lost_events = self.is_full and not self.loss_causes & fmt.LOSS_ONLY_SAMPLES
        return self.loss_ns if has_lost_events else None


def get_typed(data: dict[str, Any], key: str, expected_type: type) -> Any:
    """Return `data[key]` from untrusted JSON, or None if it is missing or of another type.

    An int must be smaller than `MAX_TIME_NS` in magnitude. A list's items are converted to strings.
    """
    value = data.get(key)
    if expected_type is list:
        return [str(item) for item in value] if isinstance(value, list) else None
    if expected_type is int:
        return value if type(value) is int and abs(value) < MAX_TIME_NS else None
    return value if isinstance(value, expected_type) else None


def describe_incomplete_copy(header: Header) -> str | None:
    """Describe what is missing from the copy of a remote worker's file, or return None.

    The text is written to follow the file's name in a sentence.
    """
    if not header.loss_causes & fmt.LOSS_UNSENT:
        return None
    copy = get_typed(header.meta, "copy", dict) or {}
    worker = get_typed(copy, "of", str) or "its worker"
    if reason := get_typed(copy, "missing", str):
        return f"is a placeholder for {worker}, whose records are missing: {reason}"
    return f"lacks its last seconds, as {worker} was killed, was cut off, or had not ended"


def describe_full_file(loss_causes: int) -> str:
    """Say why a file could take no more records, and what to do about it."""
    if loss_causes & fmt.LOSS_SIZE_LIMIT:
        return "the size limit was reached; raise --max-size, or annotate fewer spans"
    if number := loss_causes >> fmt.LOSS_ERRNO_SHIFT:
        return f"the file could not grow{_describe_write_error(number)}"
    return f"the file could not grow; {_WRITE_ERROR_ADVICE[errno.ENOSPC]}"  # an older writer's


def _describe_write_error(number: int) -> str:
    """Return an errno's text in parentheses, followed by advice."""
    return f" ({os.strerror(number)}); {_WRITE_ERROR_ADVICE.get(number, 'record elsewhere')}"


def describe_failure_marker(path: str) -> str | None:
    """If `path` stands for a worker that could not create its file, say so. Else return None."""
    if not (match := re.fullmatch(_FAILURE_MARKER, os.path.basename(path))):
        return None
    return (
        f"All events of process {match[1]} are missing: it could not create its trace file"
        + _describe_write_error(int(match[2]))
    )


def pack_heartbeat(start_ns: int, time_ns: int) -> bytes:
    """Return the heartbeat for the time `time_ns`, in a header whose start time is `start_ns`."""
    elapsed = ((time_ns - start_ns) // _HEARTBEAT_UNIT_NS).to_bytes(_HEARTBEAT_BITS // 8, "little")
    return (elapsed + zlib.crc32(elapsed).to_bytes(4, "little"))[:8]


def _unpack_heartbeat(start_ns: int, data: bytes) -> int | None:
    """Return the time in a heartbeat, or None if it is absent or damaged."""
    elapsed = int.from_bytes(data[: _HEARTBEAT_BITS // 8], "little")
    time_ns = start_ns + elapsed * _HEARTBEAT_UNIT_NS
    return time_ns if time_ns < MAX_TIME_NS and data == pack_heartbeat(start_ns, time_ns) else None


def read_header(path: str) -> Header:
    """Read the header of the trace file at `path`. Raises `TraceError` if it is not valid."""
    try:
        with open(path, "rb") as file:
            fixed = file.read(fmt.META_OFFSET)
            _check_preamble(path, fixed)
            header_size, meta_size, *identity = fmt.IDENTITY.unpack_from(fixed, fmt.PREAMBLE.size)
            meta_json = file.read(min(meta_size, _MAX_META_BYTES))
            file.seek(max(header_size - fmt.USAGE_SIZE - fmt.PAUSE_FLAG_SIZE, 0))
            pause_flag = any(file.read(fmt.PAUSE_FLAG_SIZE)[:1])
            usage = unpack_usage(file.read(fmt.USAGE_SIZE))
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None

    _, version, crc = fmt.PREAMBLE.unpack_from(fixed)
    try:
        meta = json.loads(meta_json)
    except (ValueError, RecursionError):
        meta = None
    pid, ppid, flags, start_ns, start_unix_ns = identity
    if (
        crc != zlib.crc32(fixed[fmt.PREAMBLE.size : fmt.STATE_OFFSET] + meta_json)
        or not isinstance(meta, dict)
        or not (0 <= start_ns < MAX_TIME_NS and 0 <= start_unix_ns < MAX_TIME_NS)
    ):
        raise ReadError(f"{path} has a damaged or cut header", _COPY_AGAIN)
    size, dropped, loss_ns, causes, ending, end_ns, *negated = fmt.STATE.unpack_from(
        fixed, fmt.STATE_OFFSET
    )
    # No checksum covers these two times, so each is also stored negated. Ignore one that differs.
    loss_ns, end_ns = (
        time if time == -check and start_ns <= time < MAX_TIME_NS else start_ns
        for time, check in zip((loss_ns, end_ns), negated, strict=True)
    )
    return Header(
        header_size, pid, ppid, flags, start_ns, start_unix_ns,
        size, dropped, loss_ns, causes, ending, end_ns, meta,
        _unpack_heartbeat(start_ns, fixed[fmt.HEARTBEAT_OFFSET :]),
        usage,
        pause_flag if meta.get("pausable") is True and "copy" not in meta else None,
        version == fmt.FOLDED_VERSION,
    )  # fmt: skip


def _check_preamble(path: str, fixed: bytes) -> None:
    """Raise `ReadError` unless `fixed` is the whole fixed-size part of a header in this format."""
    if not fixed:
        if problem := describe_failure_marker(path):
            raise TraceError(problem)
        raise WrongPathError(f"{path} is empty")
    if not fmt.MAGIC.startswith(fixed[: len(fmt.MAGIC)]):
        raise WrongPathError(f"{path} is not a kprof trace")
    if len(fixed) >= fmt.PREAMBLE.size:
        version = fmt.PREAMBLE.unpack_from(fixed)[1]
        if version not in (fmt.VERSION, fmt.FOLDED_VERSION):
            raise NewerFormatError(path, version)
    if len(fixed) < fmt.META_OFFSET:
        raise ReadError(f"{path} is cut inside its header", _COPY_AGAIN)
