"""Identifying this process for headers and manifests: its host, rank, job and clock."""

import contextlib
import os
import re
import zlib
from typing import NamedTuple


class _Variables(NamedTuple):
    """The names of the environment variables that an MPI launcher sets for each rank."""

    rank: str
    size: tuple[str, ...]  # the first that is set holds the number of ranks
    job: tuple[str, ...]  # together, these tell one job from the next


_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_OPEN_MPI = _Variables("OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",), ("PMIX_NAMESPACE",))
_MPICH = _Variables("PMI_RANK", ("PMI_SIZE",), _SLURM_STEP)
_PMIX = _Variables("PMIX_RANK", ("SLURM_STEP_NUM_TASKS",), ("PMIX_NAMESPACE",))
_TORCHRUN = _Variables("RANK", ("WORLD_SIZE",), ("TORCHELASTIC_RUN_ID",))
_SLURM = _Variables("SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), _SLURM_STEP)
# Slurm comes last, because the others can run inside one of its tasks.
_MPI_LAUNCHERS = (_OPEN_MPI, _MPICH, _PMIX, _TORCHRUN, _SLURM)
_MAX_DIGITS = 18  # so that a number fits an int64
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's numbers for a batch script or an interactive shell


def rank_and_size() -> tuple[int | None, int | None]:
    """Return this process's rank and the number of ranks. Each is None if it is unknown."""
    variables = _launcher_variables()
    if variables is None:
        return None, None
    sizes = map(_int_from_environment, variables.size)
    return _int_from_environment(variables.rank), next(filter(None, sizes), None)


def job_id() -> str | None:
    """Return an id that all ranks of this job share, or None if the MPI launcher provides none."""
    variables = _launcher_variables()
    if variables is None:
        return None
    values = [os.environ.get(name, "") for name in variables.job]
    if variables is _MPICH and "MPI_LOCALRANKID" in os.environ:
        values = [_hydra_port()]
    if all(value in ("", "none") for value in values):  # "none" is torchrun's default
        return None
    return f"{zlib.crc32(os.fsencode(' '.join(values))):08x}"


def _launcher_variables() -> _Variables | None:
    """Return the variables of the MPI launcher that started this process, if one did."""
    candidates = list(_MPI_LAUNCHERS)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        candidates.insert(0, _TORCHRUN)  # it started the program, whatever started torchrun
    for variables in candidates:
        has_rank = _int_from_environment(variables.rank) is not None
        if has_rank and (variables is not _SLURM or _is_slurm_task()):
            return variables
    return None


def _is_slurm_task() -> bool:
    """Whether this is a task of a Slurm job step. A batch script is not, though it is "task 0"."""
    step = _int_from_environment("SLURM_STEP_ID")
    return "SLURM_JOB_ID" not in os.environ or (step is not None and step < _FIRST_SPECIAL_STEP)


def _hydra_port() -> str:
    """Return the address of MPICH's mpiexec, which identifies the job, or "" if it is not found.

    MPICH puts no job id in the environment. But each rank descends from a Hydra proxy process,
    whose command line has this address.
    """
    pid = os.getppid()
    with contextlib.suppress(OSError, ValueError, IndexError):
        while pid > 1:
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                arguments = file.read().split(b"\0")
            if b"hydra" in arguments[0] and b"--control-port" in arguments:
                return os.fsdecode(arguments[arguments.index(b"--control-port") + 1])
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
    return ""


def host_name() -> str:
    return os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")


def file_prefix(folder: str) -> str:
    """Return the start of the path of every trace file that this host writes in `folder`."""
    return os.path.join(folder, re.sub(r"[^\w.-]|^\.", "_", host_name(), flags=re.ASCII) or "host")


def clock_domain() -> str:
    """Return a name that processes share only if their monotonic clocks have one origin."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        boot = file.read().decode().strip()
        with contextlib.suppress(OSError):
            return f"{boot} {os.readlink('/proc/self/ns/time')}"
        return boot
    return ""


def _int_from_environment(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS else None
