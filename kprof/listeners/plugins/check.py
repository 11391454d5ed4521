"""Tries tools in a process that is thrown away, so that nothing of theirs prints or finalizes.

It answers with a line for each tool that it starts on, then one with an error or "".
"""

import json
import os
import sys

from kprof.listeners.plugins.find import Tool, ToolError
from kprof.listeners.plugins.load import build, fetch


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    kept = []  # freeing a listener would run its __del__
    problem = ""
    try:
        for tool in (Tool(*fields) for fields in json.loads(sys.argv[1])):
            print(json.dumps(["trying", tool.name]), file=answers)
            kept.append(build(tool, fetch(tool, None), None))
    except ToolError as error:
        problem = str(error)
    print(json.dumps(["done", problem]), file=answers)
    os._exit(0)


if __name__ == "__main__":
    main()
