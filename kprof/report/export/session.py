"""Saving a process's Python stacks as a pyinstrument session, which `pyinstrument --load` opens.

The file is the JSON of pyinstrument's `Session`. That class is not used here, since importing
pyinstrument turns the GIL on in free-threaded Python.
"""

import contextlib
import json
import os
import shlex
import sys

from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.analysis.aggregate.wall_stacks import CallStacks, FunctionStack
from kprof.common.files import open_private
from kprof.common.text import visible
from kprof.tracefile.directory.staging import DRAFT_PREFIX
from kprof.tracefile.header import get_typed
from kprof.tracefile.layout import FUNCTION_IMPORTS, FUNCTION_OWN

_NS_PER_SECOND = 1e9


def save_session(path: str, stacks: CallStacks, result: ProcessResult) -> None:
    """Write a session to `path`, privately and atomically. Raises OSError if that fails.

    `stacks` and `result` are what the pass over one process's file found.
    """
    header = result.process.header
    command = get_typed(header.meta, "command", list) or []
    records = sorted(
        (_identifiers(is_main_thread, functions), wall_ns / _NS_PER_SECOND)
        for (is_main_thread, functions), wall_ns in stacks.wall_ns.items()
    )
    mean_interval = sum(seconds for _, seconds in records) / stacks.sample_count
    own_folders = {
        os.path.dirname(function.file)
        for _, functions in stacks.wall_ns
        for function in functions
        if function.flags & FUNCTION_OWN
    }
    session = {
        "frame_records": records,
        "start_time": header.start_unix_ns / _NS_PER_SECOND,
        "duration": (result.end_ns - result.process.start_ns) / _NS_PER_SECOND,
        "min_interval": mean_interval,
        "max_interval": mean_interval,
        "sample_count": stacks.sample_count,
        "start_call_stack": [""],  # matches no frame; pyinstrument 5.0 fails on an empty list
        "target_description": f"Program: {visible(shlex.join(command))}",
        "cpu_time": stacks.cpu_ns / _NS_PER_SECOND,
        # pyinstrument shortens paths that start with these, and folds the frames of libraries.
        "sys_path": [*sorted(map(visible, filter(None, own_folders))), *map(str, sys.path)],
        "sys_prefixes": [sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix],
    }
    draft = os.path.join(os.path.dirname(path), DRAFT_PREFIX + os.urandom(8).hex())
    try:
        with open(draft, "x", opener=open_private) as file:
            json.dump(session, file)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _identifiers(is_main_thread: bool, functions: FunctionStack) -> list[str]:
    """Return a stack in pyinstrument's format, which starts with a frame for the thread.

    A frame is a function's name, file and first line, separated by null characters.
    """
    thread = "MainThread" if is_main_thread else "other threads"
    frames = [(thread, "<thread>", int(is_main_thread))]
    frames += [(visible(each.name), visible(each.file), each.line) for each in functions]
    # A sample keeps no frames from inside an import, and pyinstrument hides the one that starts it.
    if functions[-1].flags & FUNCTION_IMPORTS:
        frames[-1] = ("(imports)", "<built-in>", 0)
    return [f"{name}\0{file}\0{line}" for name, file, line in frames]
