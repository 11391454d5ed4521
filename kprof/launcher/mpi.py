"""Profiling an MPI job, with kprof either outside or inside the MPI launcher.

- `kprof run -- mpirun ...`: kprof's environment variables must reach the ranks on other hosts.
  Slurm and MPICH export every variable, but Open MPI exports only those that it is told to.
- `mpirun kprof run ...`: each rank has its own launcher, and only the last to end prints a report.
"""

import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable, Mapping

from kprof.common.console import print_notice
from kprof.tracefile.directory import ranks
from kprof.tracefile.directory.claim import Claim

_OPEN_MPI_PROGRAMS = ("orterun", "prterun")
# Open MPI's parameter that lists the variables to export. It cannot be combined with -x.
_EXPORT_PARAMETER = "mca_base_env_list"
_EXPORT_VARIABLE = f"OMPI_MCA_{_EXPORT_PARAMETER}"

_REPORT_WAIT_SECONDS = 2.0
_POLL_SECONDS = 0.02


def export_variables(command: list[str], environment: dict[str, str]) -> list[str]:
    """Return `command`, changed so that Open MPI exports kprof's variables to every rank.

    Any other command is returned as it is. If the user lists the variables to export in
    `environment`, kprof's are added to that list in place.
    """
    if not _is_open_mpi(command[0]):
        return command
    names = _names_to_export(environment)
    if user_list := environment.get(_EXPORT_VARIABLE):
        separator = environment.get(f"{_EXPORT_VARIABLE}_delimiter", ";")
        environment[_EXPORT_VARIABLE] = separator.join([user_list, *names])
        return command
    if _EXPORT_PARAMETER in command[:-1]:
        index = command.index(_EXPORT_PARAMETER) + 1
        return [*command[:index], ";".join([command[index], *names]), *command[index + 1 :]]
    flags = [word for name in names for word in ("-x", name)]
    words = [command[0], *flags]
    for word in command[1:]:
        words.append(word)
        if word == ":":  # another program follows, and -x applies to one program only
            words += flags
    return words


def _is_open_mpi(program: str) -> bool:
    folder, name = os.path.split(os.path.realpath(shutil.which(program) or program))
    if name in _OPEN_MPI_PROGRAMS:
        return True
    # From version 5 on, mpirun is not a link to one of those, but a program that starts prterun.
    return name == "mpirun" and os.path.exists(os.path.join(folder, "ompi_info"))


def _names_to_export(environment: Mapping[str, str]) -> list[str]:
    """Return the names of kprof's variables, and of any others that the launcher has changed."""
    return [
        name
        for name, value in environment.items()
        if name.startswith(("KPROF_", "_KPROF_")) or value != os.environ.get(name)
    ]


def report_if_last(claim: Claim, path: str, force: bool, report: Callable[[], None]) -> None:
    """Call `report` if this rank is the last of its job to end.

    Otherwise, if the report may never come, one rank says how to get it. The rank's end must
    already be in its manifest. `path` is the trace as the user named it. With `force`, the files
    of an earlier job that no rank has replaced are removed before the report.
    """
    job = ranks.job_state(claim)
    if job.is_over and ranks.claim_report(claim, job, force):
        try:
            report()
            sys.stderr.flush()
        finally:
            ranks.create_marker(claim, "printed")  # other ranks wait for this, below
        return

    status = claim.manifest.get("exit_status")
    report_command = f"`kprof report {shlex.quote(path)}`"
    if status and not job.is_over and ranks.create_marker(claim, "failure"):
        cause = f"exit status {status}" if status > 0 else f"signal {-status}"
        print_notice(
            f"rank {claim.rank} ended with {cause}; if no report follows, use {report_command}"
        )
    elif job.is_waiting_for_absent and ranks.create_marker(claim, "early"):
        print_notice(
            f"{job.absent:,} of the {claim.size:,} ranks have not started, and the last to "
            f"end will report; if they do not run kprof, use {report_command}"
        )
    if status == -signal.SIGTERM:
        # Open MPI waits a second between SIGTERM and SIGKILL, but stops waiting when any rank
        # exits. Staying alive gives the last rank that second in which to print the report.
        deadline = time.monotonic() + _REPORT_WAIT_SECONDS
        while time.monotonic() < deadline and not ranks.has_marker(claim, "printed"):
            time.sleep(_POLL_SECONDS)
