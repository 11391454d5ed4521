"""A trace is its owner's alone, holds no environment, and cannot steer whoever opens it."""

import ast
import json
import os
import stat
import sys
from pathlib import Path

import pytest
from test_kokkos_programs import native
from test_terminal import terminal  # noqa: F401

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from kprof.core import kokkos
from support import forged
from support.helpers import REPOSITORY, Result, c_engine_only

VARIABLE, VALUE = "MY_PASSWORD", "correct-horse-battery"
PROGRAM = """
    import os, time, kprof
    kprof.fence("f")
    if not os.fork():
        kprof.fence("f")
        os._exit(0)
    os.wait()
    time.sleep(0.02)
    print("done")
"""


@pytest.fixture(autouse=True)
def careless_user(monkeypatch):
    for name in (VARIABLE, f"KPROF_{VARIABLE}", f"SLURM_{VARIABLE}"):
        monkeypatch.setenv(name, VALUE)
    before = os.umask(0)
    yield
    os.umask(before)


def assert_private(folder, *expected):
    for pattern in ("*.kpt", *expected):
        assert list(Path(folder).rglob(pattern)), pattern
    for path in [Path(folder), *Path(folder).rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
        content = b"" if path.is_dir() else path.read_bytes()
        assert VALUE.encode() not in content and VARIABLE.encode() not in content, path


@pytest.mark.slow
def test_repeats_workers_samples_and_gathered_files_are_private(script, cli):
    done = cli("run", "-o", "t", "--repeat", 2, "--sample", "--local-dir", "disk", script(PROGRAM))
    assert done.returncode == 0, done.stderr
    assert_private("t", "repeat-2/run.json", "*.pyisession")


def test_a_ranks_folder_of_the_default_name_is_private(script, cli):
    assert cli("run", script(PROGRAM), env={"PMI_RANK": "0", "PMI_SIZE": "1"}).returncode == 0
    assert_private("script.kprof", "run-0.json")


def test_temporary_and_local_folders_are_private_while_they_are_written():
    with kprof.record(auto=False) as temporary, kprof.record("t", auto=False, local_dir="disk"):
        kprof.fence("f")
        assert_private(next(Path("disk").iterdir()))
        assert stat.S_IMODE(next(Path("t").glob("local-*.json")).stat().st_mode) == 0o600
    assert_private("t")
    assert_private(temporary.trace().path)


def test_a_trace_asked_for_by_a_variable_is_private(script, python):
    assert python(script(PROGRAM), env={"KPROF_OUTPUT": "new/t"}).returncode == 0
    assert_private("new/t")


@c_engine_only
def test_the_trace_of_a_program_with_no_python_is_private(python):
    variables = {kokkos.TOOLS: kokkos.library(), "KPROF_OUTPUT": "t"}
    assert python(*native("k.kernel('a')")[1:], env=variables).returncode == 0
    assert_private("t")


@pytest.mark.slow
def test_the_copy_of_a_programs_output_is_private(script, terminal):  # noqa: F811
    shown = terminal("run", "--live", "-o", "t", script(PROGRAM))
    shown.see("finished")
    shown.type("q")
    assert shown.end()[0] == 0
    assert_private("t", "output-*.log")


@pytest.mark.slow
def test_the_files_of_dask_workers_are_private_at_both_ends(tmp_path):
    from distributed import Client, LocalCluster

    from support.dask_helpers import LOCAL

    options = LOCAL | {"dashboard_address": None, "local_directory": str(tmp_path / "worker")}
    with (
        LocalCluster(n_workers=1, **options) as cluster,
        Client(cluster) as client,
        kprof.record("t", client=client, auto=False),
    ):
        client.submit(kprof.fence, "f").result()
        assert_private(next(Path("worker").rglob("*.kpt")).parent)
    assert len(list(Path("t").glob("*.kpt"))) == 2
    assert_private("t")


def hostile(text):
    """Make a trace with this in every place that holds text."""
    keys = ("host", "token", "engine", "clock", "clock_domain", "output", "job")
    facts = dict.fromkeys(keys, text) | {"command": [text], "versions": {text: text}}
    file = forged.File("t", 100, **facts)
    file.writer.write_meta(text, text)
    file.span(forged.label(text, file=text), 10)
    file.end()
    launch = {"kprof_format": 1, "pid": 100, "start_ns": 0, "start_unix_ns": 0, "end_ns": 10}
    Path("t/run.json").write_text(json.dumps(facts | launch))
    Path(f"t/local-{'0' * 16}.json").write_text(json.dumps({"path": text}))


WATCHED = """
    import pathlib, sys
    from fuzz import routes

    def watch(event, args):
        if event in ("pickle.find_class", "subprocess.Popen", "os.system", "os.exec"):
            print(event, args, file=sys.__stdout__)
        elif event in ("import", "open", "compile", "ctypes.dlopen") and "bait" in str(args[0]):
            print(event, args, file=sys.__stdout__)

    sys.addaudithook(watch)
    for route in set(routes.ROUTES):
        route(pathlib.Path("t"))
"""


@pytest.mark.slow
def test_reading_neither_loads_nor_opens_what_a_trace_names(script, python):
    script("open('ran', 'w')", "bait.py")
    hostile("bait")
    Path("t/bait.py").write_text("open('ran', 'w')")
    Path("t/samples-bait.pyisession").write_bytes(b"cbait\nx\n.")  # a pickle
    done = python(script(WATCHED), env={"PYTHONPATH": str(REPOSITORY / "tests")})
    assert (done.returncode, done.stdout, os.path.exists("ran")) == (0, "", False), done.stderr


def test_the_code_that_reads_files_has_no_means_to_run_them():
    own_helpers = {"parallel/local.py", "parallel/dask.py"}  # they exchange results with processes
    runners = {"pickle", "marshal", "shelve", "runpy", "import_module", "subprocess"}
    runners |= {"eval", "exec", "__import__"}
    for package in ("tracefile", "analysis", "report", "live"):
        for path in (REPOSITORY / "kprof" / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            names = {getattr(node, key, None) for node in nodes for key in ("id", "module")}
            names |= {node.name for node in nodes if isinstance(node, ast.alias)}
            assert "/".join(path.parts[-2:]) in own_helpers or not names & runners, path


@pytest.mark.parametrize(
    "text", ["../mine", "/../../mine", "{cwd}/mine", "output-00000000.log/../../mine", "x" * 300]
)
def test_no_path_in_a_trace_leads_a_reader_or_a_remover_out_of_it(text):
    (kept,) = forged.plain("mine", processes=1)
    hostile(text.format(cwd=os.getcwd()))
    os.mkdir("t/samples-")
    Path("mine.pyisession").touch()
    assert (Result("t")["processes"], LiveAnalysis("t").picture().output) == (1, None)
    with kprof.record("t", force=True, auto=False):
        pass
    assert kept.exists() and os.path.exists("mine.pyisession")


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: os.symlink(sys.executable, path)])
def test_the_viewer_shows_no_output_but_a_file_in_the_trace(make):
    hostile(name := "output-00000000.log")
    make(f"t/{name}")
    assert LiveAnalysis("t").picture().output is None


@pytest.mark.parametrize("place", ["", "{cwd}/", "/\ud800/"])
def test_a_note_leads_only_to_plain_files_in_a_folder_that_was_made_for_it(place):
    (kept,) = forged.plain("mine", processes=1, first_pid=7)
    os.mkdir(stage := f"kprof-local-{'0' * 16}")
    os.mkfifo(f"{stage}/pipe.kpt")
    os.symlink(kept.absolute(), f"{stage}/link.kpt")
    forged.plain("t", processes=1)
    note = {"path": place.format(cwd=os.getcwd()) + stage}
    Path(f"t/local-{'0' * 16}.json").write_text(json.dumps(note))
    assert Result("t")["processes"] == 1
    with kprof.record("t", force=True, auto=False):
        pass
    assert kept.exists() and (os.path.exists(stage) or place == "{cwd}/")
