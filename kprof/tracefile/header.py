"""Reading and checking the header of a trace file."""

import json
import zlib
from typing import Any, NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import ReadError, TraceError, WrongPathError

MAX_TIME_NS = 1 << 62  # all valid times are below this, so adding two cannot overflow an int64
_MAX_META_BYTES = 1 << 24
_COPY_AGAIN = "copy it again, or record again"


class NewerFormatError(ReadError):
    """A trace file or a manifest has a format version that this kprof cannot read."""

    def __init__(self, path: str, version: object) -> None:
        problem = f"{path} has trace format {version}, but this kprof reads format {fmt.VERSION}"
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
    loss_ns: int  # when the file could grow no further, if that happened
    loss_causes: int  # layout.LOSS_*
    ending: int  # layout.RUNNING, STOPPED or EXITED
    end_ns: int
    meta: dict[str, Any]  # the JSON metadata, which never changes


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


def read_header(path: str) -> Header:
    """Read the header of the trace file at `path`. Raises `TraceError` if it is not valid."""
    try:
        with open(path, "rb") as file:
            fixed = file.read(fmt.META_OFFSET)
            _check_preamble(path, fixed)
            header_size, meta_size, *identity = fmt.IDENTITY.unpack_from(fixed, fmt.PREAMBLE.size)
            meta_json = file.read(min(meta_size, _MAX_META_BYTES))
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None

    crc = fmt.PREAMBLE.unpack_from(fixed)[2]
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
    )  # fmt: skip


def _check_preamble(path: str, fixed: bytes) -> None:
    """Raise `ReadError` unless `fixed` is the whole fixed-size part of a header in this format."""
    if not fixed:
        raise WrongPathError(f"{path} is empty")
    if not fmt.MAGIC.startswith(fixed[: len(fmt.MAGIC)]):
        raise WrongPathError(f"{path} is not a kprof trace")
    if len(fixed) >= fmt.PREAMBLE.size:
        version = fmt.PREAMBLE.unpack_from(fixed)[1]
        if version != fmt.VERSION:
            raise NewerFormatError(path, version)
    if len(fixed) < fmt.META_OFFSET:
        raise ReadError(f"{path} is cut inside its header", _COPY_AGAIN)
