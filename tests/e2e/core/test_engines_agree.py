"""The C engine and the Python engine record the same events for random programs."""

import json
import os
import subprocess
import sys

from hypothesis import given

from support import programs
from support.helpers import c_engine_only


@c_engine_only
def test_both_engines_files_hold_the_same_events():
    with subprocess.Popen(
        [sys.executable, programs.__file__],
        env=os.environ | {"KPROF_ENGINE": "python"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as python_engine:
        assert python_engine.stdout.readline() == "python\n"

        @given(programs.programs)
        def compare(program):
            print(json.dumps(program), file=python_engine.stdin, flush=True)
            recording, _ = programs.play(program)
            c_events = programs.portable(recording.trace().events())
            assert json.loads(python_engine.stdout.readline()) == c_events

        compare()
