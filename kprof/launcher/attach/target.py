"""Inspecting the target of `kprof attach` through /proc and its binaries, without stopping it."""

import contextlib
import os
import re
import shlex
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kprof.launcher.errors import LaunchError
from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import read_header

_SYMBOLS = ("Py_Version", "_PyRuntime", "PyRun_SimpleString")  # the first is new in Python 3.11
_DELETED = " (deleted)"  # /proc adds this to the path of a file that was removed or replaced
_YAMA_SETTING = "/proc/sys/kernel/yama/ptrace_scope"


class Target(NamedTuple):
    """A running Python process that this one has the permission to debug."""

    pid: int
    user: int  # its effective ids
    group: int
    groups: list[int]  # the supplementary ones
    command: list[str]
    executable: str
    version: tuple[int, int]  # of its Python
    symbols: dict[str, int]  # the address of each of `_SYMBOLS`
    padding: range  # unused addresses, from the end of one of Python's segments to its page's end

    @property
    def python(self) -> str:
        """The process's Python, as the start of a command line in a message."""
        named = self.command[0] if self.command else ""
        is_python = re.fullmatch(r".*/python[^/]*", named)  # such a path may be a venv's
        return shlex.quote(named if is_python and os.path.isabs(named) else self.executable)

    @property
    def program_name(self) -> str:
        """The script or module that the process runs, as far as its command line shows."""
        words = iter(self.command[1:])
        for word in words:
            if word == "-m":
                return next(words, "python")
            if word in ("-W", "-X"):
                next(words, None)
            elif word in ("-c", "-"):
                break
            elif not word.startswith("-"):
                return word
        return "python"

    def read(self, address: int, format: str) -> tuple[int, ...]:
        """Unpack the process's memory as `struct` does. Raise OSError if it is not mapped."""
        return _read_memory(self.pid, address, format)

    def status(self) -> dict[str, str]:
        """Return the fields of /proc/PID/status."""
        return _status(self.pid)


def inspect(pid: int) -> Target:
    """Return the process with this pid, or raise LaunchError if it cannot be attached to."""
    if not os.path.exists("/proc/self/maps"):
        raise LaunchError("attaching needs Linux; start the program with `kprof run`")
    try:
        status = _status(pid)
        _check_state(pid, status)
        try:
            os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))  # needs what a debugger needs
        except PermissionError:
            raise permission_error(pid, _effective_id(status, "Uid")) from None
        return _inspect_python(pid, status)
    except (FileNotFoundError, ProcessLookupError):
        raise LaunchError(
            f"there is no process {pid}; `pgrep -af python` lists the Python processes"
        ) from None
    except OSError as error:
        raise LaunchError(
            f"cannot read {error.filename or f'process {pid}'}: {error.strerror}; run "
            "`kprof attach` as the process's user, or with sudo"
        ) from None


def permission_error(pid: int, user: int) -> LaunchError:
    """Return the error for a process of `user`'s that the system does not let this one debug."""
    scope = "0"
    with contextlib.suppress(OSError), open(_YAMA_SETTING) as file:
        scope = file.read().strip()
    if scope == "3":
        cause = "kernel.yama.ptrace_scope is 3; start the program with `kprof run`"
    elif os.geteuid() == 0:
        cause = "the system forbids ptrace; in a container, add the SYS_PTRACE capability"
    elif os.geteuid() != user:
        cause = "it is another user's; run `kprof attach` as that user, or with sudo"
    elif scope != "0":
        cause = (
            f"kernel.yama.ptrace_scope is {scope}; run `kprof attach` with sudo, or first run "
            "`sudo sysctl kernel.yama.ptrace_scope=0`"
        )
    else:
        cause = "the system forbids debugging it; run `kprof attach` with sudo"
    return LaunchError(f"no permission to attach to process {pid}, as {cause}")


def already_recorded_error(pid: int, folder: str) -> LaunchError:
    return LaunchError(
        f"process {pid} is already being recorded; watch it with `kprof view {shlex.quote(folder)}`"
    )


def _status(pid: int) -> dict[str, str]:
    with open(f"/proc/{pid}/status", errors="replace") as file:
        return {key: value.strip() for key, _, value in (line.partition(":") for line in file)}


def _effective_id(status: dict[str, str], key: str) -> int:
    return int(status[key].split()[1])


def _check_state(pid: int, status: dict[str, str]) -> None:
    if status["Tgid"] != str(pid):
        raise LaunchError(f"{pid} is a thread; give the pid of its process, {status['Tgid']}")
    if status["State"][0] in "ZX":
        raise ProcessLookupError
    if status["State"][0] == "T":
        raise LaunchError(f"process {pid} is stopped; continue it first, with `kill -CONT {pid}`")
    if len(status.get("NSpid", "").split()) > 1:
        raise LaunchError(f"process {pid} is in a container; run `kprof attach` inside that")


def _inspect_python(pid: int, status: dict[str, str]) -> Target:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        command = os.fsdecode(file.read()).split("\0")[:-1]
    files = _mapped_files(pid)
    if folder := next(_open_traces(pid, files), None):
        raise already_recorded_error(pid, folder)
    # The executable comes first, as it does for the dynamic loader. A kernel thread has none.
    executable = os.readlink(f"/proc/{pid}/exe") if files else ""
    binaries = {f"/proc/{pid}/exe": files[executable]} if executable in files else {}
    for path, address in files.items():
        if os.path.basename(path).startswith("libpython"):
            if path.endswith(_DELETED):
                raise LaunchError(
                    f"the Python of process {pid} was replaced on disk after it started; start the "
                    "program again"
                )
            binaries[f"/proc/{pid}/root{path}"] = address
    symbols: dict[str, int] = {}
    padding = range(0)
    for path, address in binaries.items():
        found, paddings = _read_binary(path, address)
        symbols = found | symbols
        padding = max([padding, *paddings], key=len)
    if "PyRun_SimpleString" not in symbols:
        name = status["Name"]
        raise LaunchError(
            f"process {pid} ({name}) is not a Python process; `pgrep -af python` lists those"
        )
    if len(symbols) < len(_SYMBOLS):
        raise LaunchError(f"process {pid} runs an old Python; kprof needs Python 3.11 or later")
    (version,) = _read_memory(pid, symbols["Py_Version"], "L")
    return Target(
        pid,
        _effective_id(status, "Uid"),
        _effective_id(status, "Gid"),
        [int(group) for group in status["Groups"].split()],
        command,
        executable,
        (version >> 24, version >> 16 & 0xFF),
        symbols,
        padding,
    )


def _mapped_files(pid: int) -> dict[str, int]:
    """Return the lowest address of each file that the process has mapped, by path."""
    files: dict[str, int] = {}
    with open(f"/proc/{pid}/maps", "rb") as maps:
        for line in maps:
            addresses, *_, path = os.fsdecode(line).rstrip("\n").split(maxsplit=5)
            if path.startswith("/"):
                files.setdefault(path, int(addresses.partition("-")[0], 16))
    return files


def _open_traces(pid: int, files: dict[str, int]) -> Iterator[str]:
    """Yield the folders that the process is recording to. A file can stay mapped after its end."""
    for path in files:
        if path.endswith(fmt.SUFFIX):
            with contextlib.suppress(TraceError):
                header = read_header(path)
                if header.pid == pid and header.ending == fmt.RUNNING:
                    yield os.path.dirname(path)


def _read_binary(path: str, lowest_address: int) -> tuple[dict[str, int], list[range]]:
    """Return the addresses of the `_SYMBOLS` that a loaded ELF file defines, and of its padding."""
    from elftools.elf.elffile import ELFFile
    from elftools.elf.hash import ELFHashSection, GNUHashSection

    hash_sections = (GNUHashSection, ELFHashSection)
    page_size = os.sysconf("SC_PAGESIZE")
    with open(path, "rb") as file:
        elf = ELFFile(file)
        segments = list(elf.iter_segments("PT_LOAD"))
        bias = lowest_address - segments[0]["p_vaddr"] // page_size * page_size
        tables = [each for each in elf.iter_sections() if isinstance(each, hash_sections)]
        found = [table.get_symbol(name) for table in tables for name in _SYMBOLS]
    symbols = {
        symbol.name: bias + symbol["st_value"]
        for symbol in found
        if symbol and symbol["st_shndx"] != "SHN_UNDEF"
    }
    starts = [bias + segment["p_vaddr"] for segment in segments]
    ends = [start + segment["p_memsz"] for start, segment in zip(starts, segments, strict=True)]
    paddings = [range(end, end + -end % page_size) for end in ends]
    return symbols, [each for each in paddings if not any(start in each for start in starts)]


def _read_memory(pid: int, address: int, format: str) -> tuple[int, ...]:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        try:
            return struct.unpack(
                format, os.pread(memory.fileno(), struct.calcsize(format), address)
            )
        except (struct.error, OverflowError):
            raise OSError(f"address {address:#x} is not mapped") from None
