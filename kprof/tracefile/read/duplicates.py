"""Reading each process once, though its file may be copied, linked to, or named twice."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile.header import Header, get_typed


class Duplicate(NamedTuple):
    """A file or folder that is left out, since `kept` has the same data, or more of it."""

    path: str
    kept: str

    @property
    def is_in_one_trace(self) -> bool:
        """Whether both are in one folder. If not, the user has given overlapping paths."""
        (folder, name), (kept_folder, kept_name) = map(os.path.split, self)
        is_same_folder = os.path.realpath(folder) == os.path.realpath(kept_folder)
        return is_same_folder and name != kept_name and os.path.isfile(self.path)


def describe(duplicates: Sequence[Duplicate]) -> str:
    """Return the notice for one or more duplicates."""
    path, kept = duplicates[0]
    text = f"{path} is given twice" if path == kept else f"{path} has the same data as {kept}"
    more = f" (and likewise {len(duplicates) - 1:,} more)" if len(duplicates) > 1 else ""
    return f"{text}, and is counted once{more}"


def identity_of(header: Header) -> tuple[object, ...]:
    """Return a value that is unique to a recorded process, and is unchanged as its file grows."""
    host_and_token = (get_typed(header.meta, key, str) for key in ("host", "token"))
    return header.pid, header.start_ns, header.start_unix_ns, *host_and_token


def length_of(path: str) -> int:
    """Return the size of a file in bytes, or 0 if it cannot be found."""
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def distinct_in_folder(headers: Mapping[str, Header]) -> tuple[dict[str, Header], list[Duplicate]]:
    """Return one header for each process of one trace, by path, and the files that are left out.

    Different Dask workers' placeholders can share an identity, so the metadata must match too.
    """
    files = [((identity_of(each), repr(each.meta)), path, each) for path, each in headers.items()]
    return _distinct(files, ())


def distinct_in_traces(
    traces: Sequence[Mapping[str, Header]], has_manifest: Collection[str]
) -> tuple[dict[str, Header], list[Duplicate]]:
    """Like `distinct_in_folder`, for the headers that were found under each of several paths.

    `has_manifest` has the files whose manifest was found too.
    """
    files = []
    for headers in traces:
        seen: defaultdict[object, int] = defaultdict(int)
        for path, header in headers.items():
            identity = identity_of(header)
            seen[identity] += 1  # within one trace, they are already known to be different
            files.append(((identity, seen[identity]), path, header))
    return _distinct(files, has_manifest)


def _distinct(
    files: Sequence[tuple[Hashable, str, Header]], has_manifest: Collection[str]
) -> tuple[dict[str, Header], list[Duplicate]]:
    """Of the files that share a key, keep the one with the most records."""

    def preference(file: tuple[str, Header]) -> tuple[int, ...]:
        path, header = file
        # A file that is still growing must win a tie. It has the name that its writer gave it.
        name = os.path.basename(path)
        is_original = f"-{header.pid}-" in name, -len(name)
        progress = length_of(path), header.ending, *_progress(path, header)
        return *progress, path in has_manifest, *is_original

    groups: defaultdict[Hashable, list[tuple[str, Header]]] = defaultdict(list)
    for key, path, header in files:
        groups[key].append((path, header))
    headers, duplicates = {}, []
    for group in groups.values():
        if len(group) > 1:
            group.sort(key=preference, reverse=True)
        (kept, header), *others = group
        headers[kept] = header
        duplicates += [Duplicate(path, kept) for path, _ in others]
    return headers, duplicates


def _progress(path: str, header: Header) -> tuple[int, int]:
    """Return the number of a file's latest chunk, and how many slots the file has.

    Its length does not tell, since it grows a chunk at a time, and not at all once it is folded.
    """
    from kprof.tracefile.read.chunks import list_all_chunks  # this loads NumPy

    number = count = 0
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        for chunk in list_all_chunks(path, header)[0]:
            file.seek(chunk.offset + fmt.COMMIT_OFFSET)
            count += int.from_bytes(file.read(8), "little") & fmt.COUNT_MASK
            number = chunk.number
    return number, count
