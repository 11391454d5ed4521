"""Getting kprof's variables to other hosts. Slurm and MPICH pass on all; Open MPI, those named.

One report for a job whose ranks each run under a `kprof run` of their own.
"""

import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable, Mapping

from kprof.cli.usage import complain
from kprof.tracefile.directory import ranks
from kprof.tracefile.directory.claim import Claim

_OPEN_MPI = ("orterun", "prterun")
_OWN_LIST = "mca_base_env_list"  # Open MPI refuses to have both this and -x


def passing_on(command: list[str], environment: dict[str, str]) -> list[str]:
    """Return the command to run. A list that the user has in `environment` is added to."""
    if not _is_open_mpi(command[0]):
        return command
    names = _changed(environment)
    if listed := environment.get(f"OMPI_MCA_{_OWN_LIST}"):
        separator = environment.get(f"OMPI_MCA_{_OWN_LIST}_delimiter", ";")
        environment[f"OMPI_MCA_{_OWN_LIST}"] = separator.join([listed, *names])
        return command
    if _OWN_LIST in command[:-1]:
        place = command.index(_OWN_LIST) + 1
        return [*command[:place], ";".join([command[place], *names]), *command[place + 1 :]]
    flags = [word for name in names for word in ("-x", name)]
    words = [command[0], *flags]
    for word in command[1:]:
        words += [word, *flags] if word == ":" else [word]  # each program has its own list
    return words


def _is_open_mpi(program: str) -> bool:
    real = os.path.realpath(shutil.which(program) or program)
    if os.path.basename(real) in _OPEN_MPI:
        return True
    # From version 5 on, mpirun is a program of its own, which starts prterun.
    beside = os.path.join(os.path.dirname(real), "ompi_info")
    return os.path.basename(real) == "mpirun" and os.path.exists(beside)


def _changed(environment: Mapping[str, str]) -> list[str]:
    return [
        name
        for name, value in environment.items()
        if name.startswith(("KPROF_", "_KPROF_")) or value != os.environ.get(name)
    ]


_LINGER_SECONDS = 2.0


def report_if_last(claim: Claim, path: str, force: bool, report: Callable[[], None]) -> None:
    """Call it once the rank's end is in its manifest."""
    standing, status = ranks.standing(claim), claim.manifest.get("exit_status")
    again = f"`kprof report {shlex.quote(path)}`"
    if standing.is_over and ranks.take_report(claim, standing, force):
        try:
            report()
            sys.stderr.flush()
        finally:
            ranks.is_first(claim, "printed")
        return
    if status and not standing.is_over and ranks.is_first(claim, "failure"):
        how = f"exit status {status}" if status > 0 else f"signal {-status}"
        complain(f"rank {claim.rank} ended with {how}; if no report follows, use {again}")
    elif standing.is_early and ranks.is_first(claim, "early"):
        complain(
            f"{standing.absent:,} of the {claim.size:,} ranks have not started, and the last to "
            f"end will report; if they do not run kprof, use {again}"
        )
    # Open MPI leaves a second between SIGTERM and SIGKILL, but cuts it short when a rank exits.
    deadline = time.monotonic() + _LINGER_SECONDS * (status == -signal.SIGTERM)
    while time.monotonic() < deadline and not ranks.has_happened(claim, "printed"):
        time.sleep(0.02)
