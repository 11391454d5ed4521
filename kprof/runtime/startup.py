"""What `import kprof` starts, as the environment directs: tools, and recordings.

The rest of kprof/runtime is imported only if there is something to record.
"""

import os
import sys

from kprof.common.console import notify
from kprof.core import sinks
from kprof.core.backend import IN_SUBINTERPRETER
from kprof.core.options import RecordingOptions, from_environment
from kprof.tracefile.directory import folder, host, staging
from kprof.tracefile.errors import TraceError

#: Set by `kprof run`: the rank for which it claimed the trace, or "" if it is not a rank.
LAUNCHED_VARIABLE = "_KPROF_LAUNCHED"
#: Set by `kprof run --tool`: a description of the tools to load.
TOOLS_VARIABLE = "_KPROF_TOOLS"


def start_from_environment() -> None:
    """Load the tools, join the parent's recordings, and start the one that KPROF_OUTPUT names.

    A bad setting causes a notice, and the program then runs unrecorded.
    """
    if _is_kprof_command():
        return
    if IN_SUBINTERPRETER and sinks.INHERITED in os.environ:
        return  # the main interpreter has done all this for the process
    try:
        # Tools come first, so that the recording leaves out the time that they take to load.
        if tools := os.environ.get(TOOLS_VARIABLE):
            _start_tools(tools)
        if description := os.environ.get(sinks.INHERITED):
            _join_parent(description)
        if path := os.environ.get("KPROF_OUTPUT"):
            _start_recording(os.path.abspath(path))
        if sinks.open_recordings():
            _start_nvtx(is_worker=bool(description))
    except (TraceError, ValueError, TypeError, KeyError, OSError) as error:
        notify(f"not recording: {error}")


def _is_kprof_command() -> bool:
    """Return whether this process is the `kprof` command, which must not record itself."""
    arguments = getattr(sys, "argv", None) or [""]
    if arguments[0] == "-m":  # Python is still looking for the module, and has not set its path
        module = sys.orig_argv[-len(arguments)].removeprefix("-m").split(".")
        return module[0] == "kprof" and module[1:2] != ["workloads"]
    return os.path.basename(arguments[0]) in ("kprof", "kprof.exe")


def _start_tools(description: str) -> None:
    from kprof.integrations.imports import when_imported
    from kprof.listeners.plugins import host as tool_host

    inherited = os.environ.get(sinks.INHERITED)
    is_worker = inherited is not None and not sinks.tokens_from_before_exec(inherited or "{}")
    tool_host.start(description, worker=is_worker)
    when_imported("multiprocessing.pool", tool_host.patch_pool_termination)


def _start_nvtx(is_worker: bool) -> None:
    from kprof.integrations import nvtx

    is_automatic = any(options.auto for options in sinks.open_recordings())
    nvtx.start(is_expected=is_automatic and LAUNCHED_VARIABLE in os.environ and not is_worker)


def _join_parent(description: str) -> None:
    from kprof.runtime import lifecycle

    lifecycle.join(description, as_rank=sinks.is_new_rank(description))
    for options in sinks.open_recordings():
        if options.token in sinks.tokens_from_before_exec(description):
            _restore_exit_tasks(options)


def _restore_exit_tasks(options: RecordingOptions) -> None:
    """After an exec: gather and finish the trace at exit, unless the launcher will."""
    from kprof.runtime import lifecycle

    is_launched = LAUNCHED_VARIABLE in os.environ and options.folder == os.getenv("KPROF_OUTPUT")
    if options.stage and not (is_launched and options.stage == os.getenv(staging.STAGING_VARIABLE)):
        for stage in folder.scan(options.folder).stages:
            if stage.path == options.stage:
                lifecycle.gather_at_exit(stage)
    if not is_launched:
        lifecycle.finish_at_exit(options)


def _start_recording(path: str) -> None:
    """Record to the trace at `path` as a main process, unless already a worker of that trace."""
    from kprof.runtime import lifecycle

    if any(options.folder == path for options in sinks.open_recordings()):
        return
    os.environ["KPROF_OUTPUT"] = path  # absolute, since workers may start in another directory
    options = from_environment(os.environ)
    rank = _claiming_rank(path)
    stage_path = ""
    if LAUNCHED_VARIABLE in os.environ:
        stage_path = os.environ.get(staging.STAGING_VARIABLE, "")
    if not staging.is_trusted(stage_path):
        # With no launcher on this host, the process makes and gathers a staging folder itself.
        stage = staging.begin(path, rank, options.local_dir)
        if stage:
            stage_path = stage.path
            lifecycle.gather_at_exit(stage)
    options = options._replace(
        folder=path, claim=rank, token=lifecycle.new_token(), stage=stage_path
    )
    sinks.calibrate(options.write_folder, options.memory)
    if options.start_paused:
        sinks.pause()
    lifecycle.start(options, worker=False)
    if LAUNCHED_VARIABLE not in os.environ:  # `kprof run` finishes the trace itself
        lifecycle.finish_at_exit(options)


def _claiming_rank(path: str) -> int | None:
    """Return the rank that claims the trace at `path`. Create its folder if no launcher has."""
    launcher_rank = os.environ.get(LAUNCHED_VARIABLE)
    if launcher_rank is not None and os.path.isdir(path):
        return int(launcher_rank) if launcher_rank else None
    rank, _ = host.rank_and_size()
    if folder.prepare(path).files and rank is None:
        notify(f"{path} holds an earlier run, and this one is added to it")
    return rank
