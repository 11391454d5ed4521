"""What can be told of a command's Kokkos before it runs, from the files that it names."""

import contextlib
import mmap
import os
import re
import shutil
import struct
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from kprof.core.kokkos import OLD_TOOLS, TOOLS

_SCRIPT_BYTES = 1 << 16
_MOST_FILES = 64
_MOST_PATHS = 500
_CODE = re.compile(r"\.(py|sh|so[.\d]*)$")
_OLD_FLAG = "--kokkos-tools-library"


class Survey(NamedTuple):
    is_old: bool  # it needs the old variable, which makes a new Kokkos warn
    clash: str  # how it chooses its own tool, if Kokkos would abort on a second choice


def survey(command: Sequence[str]) -> Survey:
    text, binaries = _read(command)
    is_old = OLD_TOOLS in os.environ or any(map(_has_old_kokkos, binaries))
    risky = [OLD_TOOLS, _OLD_FLAG, TOOLS] if is_old else [OLD_TOOLS]
    return Survey(is_old, next((word for word in risky if _gives_value(word, text)), ""))


def _gives_value(word: str, text: str) -> bool:
    """As in `X=1`, `setenv X 1`, `env["X"] = 1` and `{"X": 1}`, and not in `$X` or `get("X")`."""
    if word not in text or word == _OLD_FLAG:
        return word in text
    forms = (
        rf"""(?<![\w${{]){word}(=|["']\]\s*=(?!=)|["']\s*:)""",
        rf"\b(setenv|putenv|setdefault)\W+{word}",
    )
    return any(re.search(form, text) for form in forms)


def _read(command: Sequence[str]) -> tuple[str, list[str]]:
    """Return the text of a command and of the scripts that it leads to, and the compiled files."""
    texts = [" ".join(command)]
    binaries: list[str] = []
    paths = [shutil.which(word) or word for word in command] + _paths_in(texts[0])
    seen = {sys.executable}
    for path in paths:
        if len(seen) > _MOST_PATHS or len(texts) + len(binaries) > _MOST_FILES:
            break
        if path in seen:
            continue
        seen.add(path)
        # Opening a data file can wait for a tape, and reading one of /proc can block.
        is_code = path in command or _CODE.search(path) or os.access(path, os.X_OK)
        with contextlib.suppress(OSError):
            if not (is_code and os.path.isfile(path) and os.path.getsize(path)):
                continue
            with open(path, "rb") as file:
                start = file.read(_SCRIPT_BYTES)
            if start.startswith(b"\x7fELF"):
                binaries.append(path)
            elif start.startswith(b"#!") or path.endswith((".py", ".sh")):
                texts.append(re.sub(r"(?m)^[ \t]*#.*", "", os.fsdecode(start)))
                paths += _paths_in(texts[-1])
    return "\n".join(texts), binaries


def _paths_in(text: str) -> list[str]:
    return [word for word in re.findall(r"[\w./+-]+", text) if "/" in word]


def _has_old_kokkos(path: str, linked: bool = False) -> bool:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            end = _loaded_bytes(data)
            if data.find(OLD_TOOLS.encode(), 0, end) >= 0:
                return data.find(TOOLS.encode(), 0, end) < 0
            if linked or data.find(b"kokkoscore", 0, end) < 0:
                return False
        command = ["ldd", os.path.abspath(path)]
        listing = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=False
        ).stdout
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return False
    libraries = re.findall(rb"kokkoscore\S* => (.+) \(0x", listing)
    return any(_has_old_kokkos(os.fsdecode(library), linked=True) for library in libraries)


def _loaded_bytes(data: mmap.mmap) -> int:
    """Return where an ELF file's segments end. Its debugging data can add gigabytes."""
    with contextlib.suppress(struct.error, OverflowError, ValueError):
        if data[4:6] == b"\2\1":  # 64 bits, little-endian
            table, step, count = struct.unpack_from("<32xQ14xHH", data)
            places = (struct.unpack_from("<8xQ16xQ", data, table + n * step) for n in range(count))
            return min(max(map(sum, places)), len(data))
    return len(data)
