"""Making a program's Kokkos load kprof as its tool.

Kokkos finds its tool through an environment variable. Old versions read only
`KOKKOS_PROFILE_LIBRARY`. New versions read `KOKKOS_TOOLS_LIBS`, and warn if the old variable is
set. Kokkos can also abort if it is given two different tools. So before the program starts, the
launcher inspects the scripts and binaries that the command names, to choose what to set.
"""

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

from kprof.common.console import print_notice
from kprof.core import kokkos

_OLD_FLAG = "--kokkos-tools-library"
_CODE_FILE = re.compile(r"\.(py|sh|so[.\d]*)$")
_MAX_SCRIPT_BYTES = 1 << 16  # only this much of each script is read
_MAX_FILES = 64  # scripts and binaries that are inspected
_MAX_PATHS = 500  # paths that are tried, whether or not they exist
_LDD_TIMEOUT_SECONDS = 60

_ELF_MAGIC = b"\x7fELF"
_ELF_64_BIT_LITTLE_ENDIAN = b"\2\1"  # the two bytes after the magic
_ELF_HEADER = "<32xQ14xHH"  # e_phoff, e_phentsize, e_phnum
_ELF_SEGMENT = "<8xQ16xQ"  # p_offset, p_filesz


class KokkosUsage(NamedTuple):
    """What a command's files show about the way it uses Kokkos."""

    #: Whether it has an old Kokkos, which needs `KOKKOS_PROFILE_LIBRARY`.
    is_old: bool
    #: The variable or flag with which it chooses a tool of its own, if Kokkos would abort when
    #: kprof is set as well. Otherwise "".
    conflict: str


def environment_for(command: Sequence[str]) -> dict[str, str]:
    """Return the environment variables that make the command's Kokkos load kprof."""
    if not kokkos.library():
        return {}
    usage = inspect_command(command)
    if usage.conflict:
        print_notice(
            f"not adding kprof to Kokkos's tools: the program sets {usage.conflict} itself, and "
            "Kokkos aborts if it is given two tools that way. To use both, set "
            f"{kokkos.TOOLS_VARIABLE} to your tool before `kprof run` instead"
        )
        return {kokkos.DISABLED_VARIABLE: "1"}
    return kokkos.variables(os.environ, usage.is_old)


def inspect_command(command: Sequence[str]) -> KokkosUsage:
    """Find out how a command uses Kokkos, by reading its files. The command is not run."""
    text, binaries = _read_command_files(command)
    is_old = kokkos.OLD_TOOLS_VARIABLE in os.environ or any(map(_has_old_kokkos, binaries))
    settings = (
        [kokkos.OLD_TOOLS_VARIABLE, _OLD_FLAG, kokkos.TOOLS_VARIABLE]
        if is_old
        else [kokkos.OLD_TOOLS_VARIABLE]
    )
    conflict = next((setting for setting in settings if _is_set_in(text, setting)), "")
    return KokkosUsage(is_old, conflict)


def _is_set_in(text: str, setting: str) -> bool:
    """Return whether a script's text uses the flag, or assigns the variable, named `setting`.

    `X=1`, `setenv X 1`, `env["X"] = 1` and `{"X": 1}` are assignments. `$X` and `get("X")` are not.
    """
    if setting not in text:
        return False
    if setting == _OLD_FLAG:
        return True
    assignments = (
        rf"""(?<![\w${{]){setting}(=|["']\]\s*=(?!=)|["']\s*:)""",
        rf"\b(setenv|putenv|setdefault)\W+{setting}",
    )
    return any(re.search(pattern, text) for pattern in assignments)


def _read_command_files(command: Sequence[str]) -> tuple[str, list[str]]:
    """Follow the paths in a command, and in the scripts that those paths name.

    Return the joined text of the command and the scripts, without comment lines, and the paths of
    the ELF binaries.
    """
    texts = [" ".join(command)]
    binaries: list[str] = []
    paths = [shutil.which(word) or word for word in command] + _paths_in(texts[0])
    seen = {sys.executable}
    for path in paths:  # the list grows as scripts are read
        if len(seen) > _MAX_PATHS or len(texts) + len(binaries) > _MAX_FILES:
            break
        if path in seen:
            continue
        seen.add(path)
        # Data files are not opened: one may be on tape, and reading a file in /proc can block.
        is_code = path in command or _CODE_FILE.search(path) or os.access(path, os.X_OK)
        with contextlib.suppress(OSError):
            if not (is_code and os.path.isfile(path) and os.path.getsize(path)):
                continue
            with open(path, "rb") as file:
                head = file.read(_MAX_SCRIPT_BYTES)
            if head.startswith(_ELF_MAGIC):
                binaries.append(path)
            elif head.startswith(b"#!") or path.endswith((".py", ".sh")):
                script = re.sub(r"(?m)^[ \t]*#.*", "", os.fsdecode(head))
                texts.append(script)
                paths += _paths_in(script)
    return "\n".join(texts), binaries


def _paths_in(text: str) -> list[str]:
    return [word for word in re.findall(r"[\w./+-]+", text) if "/" in word]


def _has_old_kokkos(path: str, follow_libraries: bool = True) -> bool:
    """Return whether a binary, or the Kokkos library that it links, knows only the old variable."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            end = _end_of_segments(data)
            if data.find(kokkos.OLD_TOOLS_VARIABLE.encode(), 0, end) >= 0:
                return data.find(kokkos.TOOLS_VARIABLE.encode(), 0, end) < 0
            if not follow_libraries or data.find(b"kokkoscore", 0, end) < 0:
                return False
        listing = subprocess.run(
            ["ldd", os.path.abspath(path)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_LDD_TIMEOUT_SECONDS,
            check=False,
        ).stdout
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return False
    libraries = map(os.fsdecode, re.findall(rb"kokkoscore\S* => (.+) \(0x", listing))
    return any(_has_old_kokkos(library, follow_libraries=False) for library in libraries)


def _end_of_segments(data: mmap.mmap) -> int:
    """Return the offset at which an ELF file's segments end, or its size if that is unknown.

    Debugging data follows the segments. It can take gigabytes, so it is not searched.
    """
    with contextlib.suppress(struct.error, OverflowError, ValueError):
        if data[4:6] == _ELF_64_BIT_LITTLE_ENDIAN:
            table_offset, entry_size, count = struct.unpack_from(_ELF_HEADER, data)
            segments = (
                struct.unpack_from(_ELF_SEGMENT, data, table_offset + index * entry_size)
                for index in range(count)
            )
            return min(max(offset + size for offset, size in segments), len(data))
    return len(data)
