"""What `import kprof` starts: tools, a parent's recordings, KPROF_OUTPUT."""

import os
import sys

from kprof.core import sinks
from kprof.core.notices import notify
from kprof.core.options import DEFAULT_MAX_SIZE, parse_size
from kprof.core.sinks import RecordingOptions
from kprof.integrations.imports import when_imported
from kprof.runtime import lifecycle
from kprof.tracefile.directory import folder, staging
from kprof.tracefile.directory import host as origin
from kprof.tracefile.errors import TraceError

LAUNCHED = "_KPROF_LAUNCHED"  # set by `kprof run` to the rank of its claim, or to ""
TOOLS = "_KPROF_TOOLS"  # set by `kprof run --tool`


def start_from_environment() -> None:
    """Join the recordings of this process's parent, and start the one that KPROF_OUTPUT names."""
    if _is_kprofs_own_command():
        return
    try:
        if tools := os.environ.get(TOOLS):  # first, so that the recording leaves out their loading
            _start_tools(tools)
        if description := os.environ.get(sinks.INHERITED):
            lifecycle.join(description, sinks.is_new_rank(description))
        if path := os.environ.get("KPROF_OUTPUT"):
            _start_output(os.path.abspath(path))
    except (TraceError, ValueError, TypeError, KeyError, OSError) as error:
        notify(f"not recording: {error}")


def _start_tools(description: str) -> None:
    from kprof.listeners.plugins import host

    host.start(description, worker=sinks.INHERITED in os.environ)
    when_imported("multiprocessing.pool", host.let_idle_workers_finish)


def _is_kprofs_own_command() -> bool:
    arguments = getattr(sys, "argv", None) or [""]
    if arguments[0] == "-m":  # Python has not yet found the module
        module = sys.orig_argv[-len(arguments)].removeprefix("-m").split(".")
        return module[0] == "kprof" and module[1:2] != ["workloads"]
    return os.path.basename(arguments[0]) in ("kprof", "kprof.exe")


def _start_output(path: str) -> None:
    if any(target.folder == path for target in sinks.targets()):
        return
    os.environ["KPROF_OUTPUT"] = path  # workers may start in another directory
    max_size = parse_size(os.environ.get("KPROF_MAX_SIZE") or DEFAULT_MAX_SIZE)
    if (launched := os.environ.get(LAUNCHED)) is not None and os.path.isdir(path):
        claim = int(launched) if launched else None
    else:
        claim = origin.rank_and_size()[0]
        if folder.prepare(path).files and claim is None:
            notify(f"{path} holds an earlier run, and this one is added to it")
    memory, sample = (os.environ.get(name) == "1" for name in ("KPROF_MEMORY", "KPROF_SAMPLE"))
    stage = os.environ.get(staging.STAGE, "") if launched is not None else ""
    # On another host than its launcher's, or with none, a process must gather for itself.
    if not staging.is_own(stage) and (own := staging.begin(path, claim, None)):
        stage = own.path
        lifecycle.gather_at_exit(own)
    auto = os.environ.get("KPROF_AUTO") != "0"
    target = RecordingOptions(
        path, auto, max_size, claim, lifecycle.new_token(), memory, sample, stage
    )
    sinks.calibrate(target.place, memory)
    if os.environ.get("KPROF_START_PAUSED") == "1":
        sinks.pause()
    lifecycle.start(target, worker=False)
