"""A program that checks that tools can be loaded, before the launcher starts the real program.

Its arguments are a JSON list of the tools, and the folder to work in. It prints the JSON line
`["trying", name]` before it loads each, and finally `["done", message]`, where the message is an
error or "". The tools' own output goes to standard error, which the launcher discards. It ends with
`os._exit`, so that no tool is finalized and no exit handler runs.
"""

import contextlib
import glob
import json
import os
import re
import sys

from kprof.listeners.plugins.find import Tool, ToolError
from kprof.listeners.plugins.load import build_listener, import_tool


def is_named_after(path: str, pid: int) -> bool:
    """Whether a file has this pid in its name, as the output files of most Kokkos tools do."""
    return str(pid) in re.findall(r"\d+", os.path.basename(path))


def _remove_empty_outputs() -> None:
    """Remove the empty files, in any folder, that tools have opened for this process's output."""
    for descriptor in glob.glob("/proc/self/fd/*"):
        with contextlib.suppress(OSError):
            path = os.readlink(descriptor)
            is_empty_file = os.path.isfile(path) and not os.path.getsize(path)
            if is_empty_file and is_named_after(path, os.getpid()):
                os.remove(path)


def main() -> None:
    os.chdir(sys.argv[2])
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    listeners = []  # kept alive, since freeing a listener would run its `__del__`
    message = ""
    try:
        for fields in json.loads(sys.argv[1]):
            tool = Tool(*fields)
            print(json.dumps(["trying", tool.name]), file=replies)
            listeners.append(build_listener(tool, import_tool(tool, None), None))
    except ToolError as error:
        message = str(error)
    _remove_empty_outputs()
    print(json.dumps(["done", message]), file=replies)
    os._exit(0)


if __name__ == "__main__":
    main()
