"""What a header says of its process: host, rank and clock."""

import contextlib
import os
import re
import zlib

# The variables of the rank, of the number of ranks, and of what tells one job from the next: for
# Open MPI, MPICH, PMIx, torchrun and Slurm. Slurm is last, as the others can run in its tasks.
_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_TORCHRUN = ("RANK", ("WORLD_SIZE",), ("TORCHELASTIC_RUN_ID",))
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",), ("PMIX_NAMESPACE",)),
    ("PMI_RANK", ("PMI_SIZE",), _STEP),
    ("PMIX_RANK", ("SLURM_STEP_NUM_TASKS",), ("PMIX_NAMESPACE",)),
    _TORCHRUN,
    ("SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), _STEP),
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's numbers for a batch script or an interactive shell


def rank_and_size() -> tuple[int | None, int | None]:
    """Return this process's rank and the number of ranks, as far as its launcher says."""
    rank, sizes, _ = _launcher()
    return _number(rank), next(filter(None, map(_number, sizes)), None)


def job_id() -> str | None:
    """Return a name that the ranks of one launch share, if their launcher gives the means."""
    rank, _, variables = _launcher()
    words = [os.environ.get(name, "") for name in variables]
    if rank == "PMI_RANK" and "MPI_LOCALRANKID" in os.environ:
        words = [_hydra_port()]
    if not any(word not in ("", "none") for word in words):  # "none" is torchrun's default
        return None
    return f"{zlib.crc32(os.fsencode(' '.join(words))):08x}"


def _launcher() -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    # torchrun starts the program itself, whatever started torchrun.
    first = [_TORCHRUN] * ("TORCHELASTIC_RUN_ID" in os.environ)
    for launcher in (*first, *_LAUNCHERS):
        if _number(launcher[0]) is not None and (launcher[0] != "SLURM_PROCID" or _is_task()):
            return launcher
    return "", (), ()


def _is_task() -> bool:
    """Slurm calls a batch script task 0 too, though no other task runs beside it."""
    step = _number("SLURM_STEP_ID")
    return "SLURM_JOB_ID" not in os.environ or (step is not None and step < _FIRST_SPECIAL_STEP)


def _hydra_port() -> str:
    """MPICH names its job in no variable, but the proxy above each rank has mpiexec's address."""
    pid = os.getppid()
    with contextlib.suppress(OSError, ValueError, IndexError):
        while pid > 1:
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                words = file.read().split(b"\0")
            if b"hydra" in words[0] and b"--control-port" in words:
                return os.fsdecode(words[words.index(b"--control-port") + 1])
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
    return ""


def host_name() -> str:
    return os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")


def file_prefix(folder: str) -> str:
    return os.path.join(folder, re.sub(r"[^\w.-]|^\.", "_", host_name(), flags=re.ASCII) or "host")


def clock_domain() -> str:
    """Return a name that processes share only if their monotonic clocks have one origin."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        boot = file.read().decode().strip()
        with contextlib.suppress(OSError):
            return f"{boot} {os.readlink('/proc/self/ns/time')}"
        return boot
    return ""


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None
