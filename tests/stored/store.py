"""Stores traces by the installed release, with what it reads in them: `python store.py FOLDER`.

A stored folder is never changed again. `test_promises.py` opens each with today's code.
"""

import json
import subprocess
import sys
from pathlib import Path

import kprof

# By a relative name, so that the trace holds no path.
PROGRAM = "exec(compile(open('program.py').read(), 'program.py', 'exec'))"

for case in ("everything", "killed"):
    trace = Path(sys.argv[1], case).resolve()
    trace.parent.mkdir(exist_ok=True)
    command = ["kprof", "run", "-o", trace, "--", "python", "-c", PROGRAM, case]
    subprocess.run(command, cwd=Path(__file__).parent, check=case != "killed")
    loaded = kprof.load(trace)
    events = [f"{e.time_ns} {e.pid} {e.track_id} {e}" for e in loaded.events()]
    read = {"summary": loaded.summary().to_dict(), "events": events}
    trace.with_suffix(".json").write_text(json.dumps(read, indent=0) + "\n")
