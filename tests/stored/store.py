"""Stores traces by the installed release, with what it reads in them: `python store.py FOLDER`.

A stored folder is never changed again. `test_promises.py` opens each with today's code.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import kprof

# By a relative name, so that the trace holds no path.
PROGRAM = "exec(compile(open('program.py').read(), 'program.py', 'exec'))"

FLAGS = {"everything": [], "killed": [], "repeats": ["--repeat", "2"], "details": None}

for case, flags in FLAGS.items():
    trace = Path(sys.argv[1], case).resolve()
    trace.parent.mkdir(exist_ok=True)
    command = ["python", "-c", PROGRAM, case]
    if flags is None:
        command.append(os.path.relpath(trace, Path(__file__).parent))
    else:
        command = ["kprof", "run", *flags, "-o", trace, "--", *command]
    env = os.environ | {"PYTHONPATH": ".."}
    subprocess.run(command, cwd=Path(__file__).parent, env=env, check=case != "killed")
    for session in trace.glob("*.pyisession"):  # pyinstrument's, with the paths of this Python
        session.unlink()
    loaded = kprof.load(trace)
    events = [f"{e.time_ns} {e.pid} {e.track_id} {e}" for e in loaded.events()]
    read = {"summary": loaded.summary().to_dict(), "events": events}
    trace.with_suffix(".json").write_text(json.dumps(read, indent=0) + "\n")
    stored = b"".join(path.read_bytes() for path in trace.rglob("*.kpt")).replace(b"\xff", b"")
    if any(
        os.fsencode(path) in stored for path in (Path(kprof.__file__).parents[1], sys.base_prefix)
    ):
        sys.exit(f"{trace} has a path, from a sample that fell badly; remove the folder and retry")
