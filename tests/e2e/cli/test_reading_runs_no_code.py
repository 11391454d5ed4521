"""No way of reading a trace imports, opens or runs anything that the trace names."""

import os
from pathlib import Path

import pytest

from support.helpers import REPOSITORY
from support.untrusted_trace import forge_untrusted_trace

# Reads the trace in every way, and prints each audit event that could load or run code.
AUDITED_READER = """
    import pathlib, sys
    from fuzz import routes

    def audit(event, args):
        if event in ("pickle.find_class", "subprocess.Popen", "os.system", "os.exec"):
            print(event, args, file=sys.__stdout__)
        elif event in ("import", "open", "compile", "ctypes.dlopen") and "bait" in str(args[0]):
            print(event, args, file=sys.__stdout__)

    sys.addaudithook(audit)
    for route in set(routes.ROUTES):
        route(pathlib.Path("t"))
"""


@pytest.mark.slow
def test_reading_neither_loads_nor_opens_what_a_trace_names(script, python):
    script("open('ran', 'w')", "bait.py")
    forge_untrusted_trace("bait")
    Path("t/bait.py").write_text("open('ran', 'w')")
    Path("t/samples-bait.pyisession").write_bytes(b"cbait\nx\n.")  # a pickle
    done = python(script(AUDITED_READER), env={"PYTHONPATH": str(REPOSITORY / "tests")})
    assert (done.returncode, done.stdout, os.path.exists("ran")) == (0, "", False), done.stderr
