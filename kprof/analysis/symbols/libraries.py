"""Resolving the frames that were sampled in libraries to symbols, and saving those in the trace."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kprof.analysis.symbols import elf, saved
from kprof.tracefile.directory.folder import scan
from kprof.tracefile.directory.host import host_name
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import read_header

# auditwheel puts a hash of a library's contents in its name when it copies it into a wheel, as in
# "numpy.libs/libscipy_openblas64_-32a4b2a6.so". That library has no build id.
_HASHED_NAME = re.compile(r"\.libs/[^/]+-[0-9a-f]{8}\.[^/]*$")


class LibraryFrame(NamedTuple):
    """A native frame in a library or an executable, as the sampler recorded it."""

    path: str
    build_id: str  # in hexadecimal; empty if the library has none
    offset: int  # an address in the library's ELF file


def save_symbols(trace_folder: str, symbols: saved.Symbols) -> None:
    """Add `symbols` to those saved in `trace_folder`, unless that cannot be written."""
    with contextlib.suppress(OSError, ValueError):
        saved.add(trace_folder, symbols)


class LibrarySymbols:
    """The symbols of a run's library frames.

    Those saved in the trace come first. For any other frame, the library is read from this
    machine's disk, provided that it is the very build that was sampled.
    """

    def __init__(self, trace_folders: Iterable[str]) -> None:
        """Read the symbols saved in `trace_folders`. A missing or damaged file is ignored."""
        self._folders = list(dict.fromkeys(trace_folders))
        self._known: saved.Symbols = {}
        for folder in self._folders:
            self._known = saved.merge(self._known, saved.read(folder))
        self._asked_for: set[tuple[str, int]] = set()
        self._unavailable: set[tuple[str, str]] = set()  # libraries, by path and build id

    def symbols(self, frames: Iterable[LibraryFrame]) -> dict[LibraryFrame, str | None]:
        """Return each frame's raw (mangled) symbol, or None if it is known only by its library.

        Results are cached, and a call reads each library at most once, so pass many frames at once.
        """
        keys = {frame: (frame.build_id or frame.path, frame.offset) for frame in frames}
        self._asked_for.update(keys.values())
        unknown: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for frame, key in keys.items():
            if key not in self._known and (frame.path, frame.build_id) not in self._unavailable:
                unknown[frame.path, frame.build_id].append(frame.offset)
        for (path, build_id), offsets in unknown.items():
            self._read_library(path, build_id, offsets)
        return {frame: self._known.get(key) for frame, key in keys.items()}

    def needed(self) -> saved.Symbols:
        """Return the symbols that have been asked for, to be saved in the trace.

        A library that could not be read is left out, so that a host that has it can add it later.
        """
        return {key: self._known[key] for key in self._asked_for if key in self._known}

    def _read_library(self, path: str, build_id: str, offsets: list[int]) -> None:
        # With no build id and no hash in its name, the only proof that a file is the one that was
        # sampled is that this host recorded the trace, and that the file has not changed since.
        is_identified = build_id or _HASHED_NAME.search(path)
        unchanged_since_ns = None if is_identified else self._recorded_here_ns
        found = elf.find_symbols(path, build_id, offsets, unchanged_since_ns)
        if found is None:
            self._unavailable.add((path, build_id))
            return
        for offset, symbol in found.items():
            key = (build_id or path, offset)
            self._known[key] = self._known.get(key) or symbol

    @functools.cached_property
    def _recorded_here_ns(self) -> int:
        """The Unix time at which this host began to record the run, or 0 if it took no part."""
        starts = []
        for folder in self._folders:
            with contextlib.suppress(TraceError):
                for path in scan(folder).files:
                    with contextlib.suppress(TraceError):
                        header = read_header(path)
                        if header.meta.get("host") == host_name():
                            starts.append(header.start_unix_ns)
        return min(starts, default=0)
