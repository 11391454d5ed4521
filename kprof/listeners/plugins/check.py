"""A program that checks that tools can be loaded, before the launcher starts the real program.

Its argument is a JSON list of the tools. It prints the JSON line `["trying", name]` before it loads
each, and finally `["done", message]`, where the message is an error or "". The tools' own output
goes to standard error, which the launcher discards. It ends with `os._exit`, so that no tool is
finalized and no exit handler runs.
"""

import json
import os
import sys

from kprof.listeners.plugins.find import Tool, ToolError
from kprof.listeners.plugins.load import build_listener, import_tool


def main() -> None:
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
    print(json.dumps(["done", message]), file=replies)
    os._exit(0)


if __name__ == "__main__":
    main()
