"""What a header says of its process: host, rank and clock."""

import contextlib
import os
import re

# (rank, number of ranks), for Open MPI, MPICH, PMIx, torchrun and Slurm. Slurm is last, as the
# others can run inside one of its tasks.
_RANK_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", ""),
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def rank_and_size() -> tuple[int | None, int | None]:
    """Return this process's rank and the number of ranks, as far as its launcher says."""
    for rank, size in _RANK_VARIABLES:
        if _number(rank) is not None:
            return _number(rank), _number(size)
    return None, None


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
    return int(text) if text.isascii() and text.isdigit() else None
