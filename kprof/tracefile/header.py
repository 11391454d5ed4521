"""Reading the header of one process's file."""

import json
import zlib
from typing import Any, NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import TraceError

MAX_TIME_NS = 1 << 62
_MAX_META_BYTES = 1 << 24


class NewerFormatError(TraceError):
    def __init__(self, path: str, version: object) -> None:
        super().__init__(
            f"{path} has trace format {version}, but this kprof reads format {fmt.VERSION}; "
            "upgrade kprof"
        )


class Header(NamedTuple):
    header_size: int
    pid: int
    ppid: int
    flags: int
    start_ns: int
    start_unix_ns: int
    size: int
    dropped: int
    loss_ns: int
    loss_causes: int
    ending: int
    end_ns: int
    meta: dict[str, Any]


def typed(data: dict[str, Any], key: str, kind: type) -> Any:
    """Return a value from a file's JSON, or None if it is missing or not of that kind."""
    value = data.get(key)
    if kind is list:
        return [str(item) for item in value] if isinstance(value, list) else None
    if kind is int:
        return value if type(value) is int and abs(value) < MAX_TIME_NS else None
    return value if isinstance(value, kind) else None


def shortfall(header: Header) -> str | None:
    """Return what the copy of a worker's file lacks, worded to follow the file's name."""
    if not header.loss_causes & fmt.LOSS_UNSENT:
        return None
    copy = typed(header.meta, "copy", dict) or {}
    who = typed(copy, "of", str) or "its worker"
    if why := typed(copy, "missing", str):
        return f"stands for {who}, whose records are missing: {why}"
    return f"lacks its last seconds, as {who} was killed, was cut off, or had not ended"


def read_header(path: str) -> Header:
    try:
        with open(path, "rb") as file:
            fixed = file.read(fmt.META_OFFSET)
            _check_preamble(path, fixed)
            header_size, meta_size, *identity = fmt.IDENTITY.unpack_from(fixed, fmt.PREAMBLE.size)
            text = file.read(min(meta_size, _MAX_META_BYTES))
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None

    crc = fmt.PREAMBLE.unpack_from(fixed)[2]
    try:
        meta = json.loads(text)
    except (ValueError, RecursionError):
        meta = None
    pid, ppid, flags, start_ns, start_unix_ns = identity
    if (
        crc != zlib.crc32(fixed[fmt.PREAMBLE.size : fmt.STATE_OFFSET] + text)
        or not isinstance(meta, dict)
        or not (0 <= start_ns < MAX_TIME_NS and 0 <= start_unix_ns < MAX_TIME_NS)
    ):
        raise TraceError(f"{path} has a damaged or cut header; copy it again, or record again")
    size, dropped, loss_ns, causes, ending, end_ns, *negated = fmt.STATE.unpack_from(
        fixed, fmt.STATE_OFFSET
    )
    loss_ns, end_ns = (
        time if time == -check and start_ns <= time < MAX_TIME_NS else start_ns
        for time, check in zip((loss_ns, end_ns), negated, strict=True)
    )
    return Header(
        header_size, pid, ppid, flags, start_ns, start_unix_ns,
        size, dropped, loss_ns, causes, ending, end_ns, meta,
    )  # fmt: skip


def _check_preamble(path: str, fixed: bytes) -> None:
    if not fixed:
        raise TraceError(f"{path} is empty; pass a folder written by `kprof run -o`")
    if not fmt.MAGIC.startswith(fixed[: len(fmt.MAGIC)]):
        raise TraceError(f"{path} is not a kprof trace; pass a folder written by `kprof run -o`")
    if len(fixed) >= fmt.PREAMBLE.size:
        version = fmt.PREAMBLE.unpack_from(fixed)[1]
        if version != fmt.VERSION:
            raise NewerFormatError(path, version)
    if len(fixed) < fmt.META_OFFSET:
        raise TraceError(f"{path} is cut inside its header; copy it again, or record again")
