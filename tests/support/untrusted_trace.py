"""A trace such as a stranger might send."""

import json
from pathlib import Path

from support import forged


def forge_untrusted_trace(text):
    """Write the trace "t", with `text` in every field that holds a string."""
    keys = ("host", "token", "engine", "clock", "clock_domain", "output", "job")
    metadata = dict.fromkeys(keys, text) | {"command": [text], "versions": {text: text}}
    file = forged.File("t", 100, **metadata)
    file.writer.write_meta(text, text)
    file.span(forged.label(text, file=text), 10)
    file.end()
    manifest = {"kprof_format": 1, "pid": 100, "start_ns": 0, "start_unix_ns": 0, "end_ns": 10}
    Path("t/run.json").write_text(json.dumps(metadata | manifest))
    Path(f"t/local-{'0' * 16}.json").write_text(json.dumps({"path": text}))
