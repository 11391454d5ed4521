"""Recording one run of the program: its environment, its manifest and its staged files."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping

from kprof.common.files import PACKAGE_DIRECTORY
from kprof.core.backend import announce_fallback
from kprof.core.options import RecordingOptions, to_environment
from kprof.integrations import nvtx
from kprof.launcher import finalizer, kokkos, leftovers, mpi, process
from kprof.launcher.errors import LaunchError
from kprof.launcher.heartbeat import Heartbeat
from kprof.runtime.startup import LAUNCHED_VARIABLE
from kprof.tracefile.directory import host, staging
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.errors import TraceError

# Holds the `sitecustomize` module that starts recording in each Python process.
_BOOT_FOLDER = os.path.abspath(os.path.join(PACKAGE_DIRECTORY, "launcher", "boot"))


def record_run(
    command: list[str],
    claim: Claim,
    options: RecordingOptions,
    extra_variables: Mapping[str, str],
    hooks: process.ProgramHooks,
    report: Callable[[], None] | None = None,
) -> int:
    """Run a command, recording it into the claimed trace. Return its status as `process.run` does.

    `extra_variables` are added to its environment. Afterwards the staged files are gathered and
    `report` is called, both in the finalizer process, which survives if this process is killed.
    """
    try:
        claim.stage = staging.begin(claim.folder, claim.rank, options.local_dir)
    except TraceError:
        with hooks:  # so that they release what they hold
            claim.release()
            raise
    with finalizer.finalizing(claim, report), hooks:
        announce_fallback()
        environment = _program_environment(command, claim, options, extra_variables)
        return _run_and_update_manifest(command, claim, environment, hooks)


def _program_environment(
    command: list[str], claim: Claim, options: RecordingOptions, extra_variables: Mapping[str, str]
) -> dict[str, str]:
    """Return this process's environment, plus the variables that make the program record."""
    kokkos_variables = kokkos.environment_for(command) if options.auto else {}
    python_path = filter(None, [_BOOT_FOLDER, os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        **extra_variables,
        **kokkos_variables,
        **(nvtx.variables(os.environ) if options.auto else {}),
        **to_environment(options),
        "PYTHONPATH": os.pathsep.join(python_path),
        "KPROF_OUTPUT": claim.folder,
        LAUNCHED_VARIABLE: "" if claim.rank is None else str(claim.rank),
        staging.STAGING_VARIABLE: claim.stage.path if claim.stage else "",
    }


def _run_and_update_manifest(
    command: list[str], claim: Claim, environment: dict[str, str], hooks: process.ProgramHooks
) -> int:
    start_fields = {
        "command": command,
        "host": host.host_name(),
        "clock_domain": host.clock_domain(),
        "start_ns": time.monotonic_ns(),
        "start_unix_ns": time.time_ns(),
    }
    heartbeat = Heartbeat(claim)

    def on_start(pid: int) -> None:
        claim.update(pid=pid, **start_fields)
        heartbeat.start()

    try:
        status = process.run(
            mpi.export_variables(command, environment), environment, on_start, hooks
        )
    except OSError as error:
        claim.release()
        raise LaunchError(f"cannot run {command[0]}: {error.strerror}") from None
    finally:
        end_ns = time.monotonic_ns()
        heartbeat.stop()
    with contextlib.suppress(TraceError):  # the program removed its trace; the report will say so
        claim.update(end_ns=end_ns, exit_status=status, **claim.count_files())
    if pids := leftovers.still_running(environment):
        # Gathering removes the staging folder, so nothing that they record later is kept.
        claim.update(**{"cut_off" if claim.stage else "left_running": pids})
    return status
