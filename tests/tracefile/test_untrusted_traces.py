"""A trace cannot make kprof run code, or read or remove files outside the trace."""

import ast
import json
import os
import sys
from pathlib import Path

import pytest

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from support import forged
from support.helpers import REPOSITORY, Result
from support.untrusted_trace import forge_untrusted_trace


def test_the_packages_that_read_traces_use_nothing_that_can_run_code():
    # These start kprof's own reader processes, and exchange results with them.
    exempt = {"parallel/local.py", "parallel/dask.py"}
    exempt.add("symbols/cpp_demangler.py")  # it runs a fixed program, which gets a symbol as data
    # These give LLVM the bitcode of the run that has just ended, and never that of a stored trace.
    exempt |= {"loops/remarks.py", "loops/optimiser.py"}
    forbidden = {"pickle", "marshal", "shelve", "runpy", "import_module", "subprocess"}
    forbidden |= {"eval", "exec", "__import__"}
    for package in ("tracefile", "analysis", "report", "live"):
        for path in (REPOSITORY / "kprof" / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            names = {getattr(node, key, None) for node in nodes for key in ("id", "module")}
            names |= {node.name for node in nodes if isinstance(node, ast.alias)}
            assert "/".join(path.parts[-2:]) in exempt or not names & forbidden, path


@pytest.mark.parametrize(
    "text", ["../mine", "/../../mine", "{cwd}/mine", "output-00000000.log/../../mine", "x" * 300]
)
def test_no_path_in_a_trace_makes_kprof_read_or_remove_a_file_outside_it(text):
    (kept,) = forged.plain("mine", processes=1)
    forge_untrusted_trace(text.format(cwd=os.getcwd()))
    os.mkdir("t/samples-")
    Path("mine.pyisession").touch()
    assert (Result("t")["processes"], LiveAnalysis("t").snapshot().output) == (1, None)
    with kprof.record("t", force=True, auto=False):
        pass
    assert kept.exists() and os.path.exists("mine.pyisession")


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: os.symlink(sys.executable, path)])
def test_the_viewer_shows_output_only_from_a_regular_file_in_the_trace(make):
    name = "output-00000000.log"
    forge_untrusted_trace(name)
    make(f"t/{name}")
    assert LiveAnalysis("t").snapshot().output is None


@pytest.mark.parametrize("parent", ["", "{cwd}/", "/\ud800/"])
def test_a_staging_note_reaches_only_regular_files_in_its_own_staging_folder(parent):
    (kept,) = forged.plain("mine", processes=1, first_pid=7)
    stage = f"kprof-local-{'0' * 16}"
    os.mkdir(stage)
    os.mkfifo(f"{stage}/pipe.kpt")
    os.symlink(kept.absolute(), f"{stage}/link.kpt")
    forged.plain("t", processes=1)
    note = {"path": parent.format(cwd=os.getcwd()) + stage}
    Path(f"t/local-{'0' * 16}.json").write_text(json.dumps(note))
    assert Result("t")["processes"] == 1
    with kprof.record("t", force=True, auto=False):
        pass
    assert kept.exists() and (os.path.exists(stage) or parent == "{cwd}/")
