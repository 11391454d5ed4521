"""A numba that has renamed private names costs a feature and a notice, but never the program.

numba needs its own names, so each test renames them in kprof's source instead, as it is imported.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import kprof

pytestmark = pytest.mark.slow

PROGRAM = r"""
import os, re, sys
from importlib.machinery import SourceFileLoader

def get_code(loader, module, get_code=SourceFileLoader.get_code):
    if not module.startswith("kprof.integrations.numba"):
        return get_code(loader, module)
    source = re.sub(rf"\b({sys.argv[1]})\b", r"\1_renamed", loader.get_source(module))
    return compile(source, loader.path, "exec")

SourceFileLoader.get_code = get_code

import warnings
import numba
from numba.experimental import jitclass
warnings.simplefilter("error")

@numba.njit(cache=True)
def double(x):
    return 2 * x

@jitclass([])
class Constant:
    def __init__(self):
        pass

    @property
    def value(self):
        return 7

print(double(1), double(1.5), Constant().value)
double.recompile()
print("END", file=sys.stderr)
"""


def run_with_renamed(names, *launcher):
    """Check that the program prints what it should. Return the notices printed while it ran."""
    Path("program.py").write_text(PROGRAM)
    command = [sys.executable, *launcher, "program.py", "|".join(names)]
    variables = os.environ | {"KPROF_ENGINE": "c"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "2 3.0 7\n"), done.stderr
    notices = done.stderr.partition("END\n")[0].splitlines()
    assert len(notices) == len(set(notices))
    assert all(line.startswith("kprof: ") for line in notices), done.stderr
    return notices


def record_with_renamed(*names):
    """Return the notices, and the calls of `double` that were recorded."""
    notices = run_with_renamed(names, "-m", "kprof", "run", "-o", "trace")
    rows = kprof.load("trace").summary().to_dict()["rows"]
    calls = sum(row["calls"] for row in rows if (row["name"], row["kind"]) == ("double", "for"))
    return notices, calls


@pytest.mark.parametrize("names", [["TraceRunner"], ["func_id", "find_insts", "_py_func"]])
def test_a_program_that_is_not_profiled_gets_one_notice(names):
    """numba loads kprof's extension into every program, once kprof is installed."""
    (notice,) = run_with_renamed(names)
    assert "annotations inside compiled code may not compile" in notice
    assert "does not support numba 0." in notice and "_renamed" in notice


def test_calls_are_still_recorded_without_the_names_that_only_add_detail():
    names = ("_py_func", "_index_path", "_final_module", "jit_props", "c_helpers")
    notices, calls = record_with_renamed(*names)
    assert calls == 2
    for lost in ("without its lines", "properties of jitclasses", "numba's arrays"):
        assert sum(lost in notice for notice in notices) == 1


def test_hooks_that_fail_halfway_are_all_removed():
    notices, _ = record_with_renamed("_cache_specialized_box")
    (notice,) = notices
    assert "cannot instrument numba, so it is not recorded" in notice
    assert kprof.load("trace").summary().to_dict()["rows"] == []
