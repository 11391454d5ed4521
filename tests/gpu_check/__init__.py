"""`make test-gpu`: checks kprof on a GPU, in the Python that is there, and writes one file.

`runner` starts each step in a process of its own, and collects what the step sends with `send`.
The steps are in `steps`, which needs only kprof's own dependencies, and in the `gpu` tests.
"""

import json
import os

MESSAGES_VARIABLE = "GPU_CHECK_MESSAGES"
NOT_RUN, RUNNING, PASSED, FAILED = "not run", "running", "passed", "failed"


def send(kind, **fields):
    """Send the runner a `check`, a `figure`, or a part of the `machine`."""
    with open(os.environ[MESSAGES_VARIABLE], "a", encoding="utf-8") as file:
        file.write(json.dumps([kind, fields]) + "\n")
