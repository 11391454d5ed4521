"""`kprof run`: the program behaves as it would alone, and its trace goes to the right place.

Tests that use `run_main` run the launcher in the test's process, and only the program in a new one.
They must not use a program that dies by a signal, because the launcher would then kill itself.
"""

import os
import sys
import venv
from pathlib import Path

import pytest

from kprof.analysis.summary.headers_only import summary_from_headers
from kprof.tracefile.read.run import open_run
from support.helpers import Result, assert_one_line_error

ONE_KERNEL = "import kprof\nwith kprof.kernel('k'): print('ran')\n"


@pytest.mark.parametrize("program", [["app/main.py"], ["-m", "app.main"]])
def test_the_program_behaves_as_under_plain_python(program, script, python, cli):
    script("VALUE = 'sibling'", "sibling.py")
    script("VALUE = 'sibling'", "app/sibling.py")
    script(
        """
        import pickle, sys, sibling
        class Mine: pass
        print(sys.argv, __name__, __file__, sys.path, sys.stdin.read(), sibling.VALUE)
        print(pickle.loads(pickle.dumps(Mine())).__class__, sys._getframe().f_back is None)
        print("numba" in sys.modules, "numpy" in sys.modules)
        sys.exit(3)
        """,
        "app/main.py",
    )
    args = [*program, "-o", "x", "--", "--force", "-m", "a b", "", "-h"]
    plain, profiled = python(*args, input="piped"), cli("run", *args, input="piped")
    assert (plain.returncode, plain.stderr) == (3, "")
    assert (profiled.returncode, profiled.stdout) == (3, plain.stdout)


def test_a_traceback_is_the_same_as_under_plain_python(script, python, run_main):
    name = script("def f(): raise KeyError(1)\nf()")
    plain, profiled = python(name), run_main("run", name)
    assert profiled.returncode == plain.returncode == 1
    assert profiled.stderr.startswith(plain.stderr)


def test_a_module_beside_the_script_shadows_one_that_kprof_imports(script, run_main):
    script("MINE = True", "app/json.py")
    done = run_main("run", script("import json; print(json.MINE)", "app/main.py"))
    assert done.stdout == "True\n"


def test_any_command_can_be_run(script, run_main):
    command = f"{sys.executable} {script(ONE_KERNEL)}; {sys.executable} script.py; exit 4"
    done = run_main("run", "-o", "t", "--", "sh", "-c", command)
    result = Result("t")
    assert (done.returncode, result.calls, result["complete"]) == (4, {"k": 2}, True)
    assert (result["meta"]["command"], result["meta"]["exit_status"]) == (["sh", "-c", command], 4)


def test_inherited_descriptors_reach_the_program(script, cli):
    read_end, write_end = os.pipe()
    cli("run", script(f"import os; os.write({write_end}, b'hello')"), pass_fds=[write_end])
    os.close(write_end)
    with open(read_end, "rb") as pipe:
        assert pipe.read() == b"hello"


def test_the_users_sitecustomize_still_runs(script, cli, tmp_path):
    script("print('customized', flush=True); MINE = 1", "site/sitecustomize.py")
    name = script(ONE_KERNEL + "import sitecustomize; print(sitecustomize.MINE)")
    done = cli("run", "-o", "t", name, env={"PYTHONPATH": str(tmp_path / "site")})
    # It runs once in the launcher's process, and once in the program's.
    assert done.stdout.split() == ["customized", "customized", "ran", "1"]
    assert Result("t").calls == {"k": 1}


def test_an_interpreter_without_kprof_prints_nothing_extra(script, run_main):
    venv.create("bare", symlinks=True)
    name = script("""
        import subprocess
        other = subprocess.run(["bare/bin/python", "-c", "print(1)"], capture_output=True)
        print(other.returncode, other.stdout, other.stderr)
    """)
    assert run_main("run", name).stdout == "0 b'1\\n' b''\n"
    done = run_main("run", "--", "bare/bin/python", "-c", "1")
    assert "No Python process with kprof" in done.stderr


def test_a_program_without_events_gets_advice_and_leaves_no_folder(script, run_main):
    done = run_main("run", script("pass"))
    assert "@kprof.kernel" in done.stderr
    assert "calls" not in done.stderr
    assert (done.returncode, os.listdir()) == (0, ["script.py"])


def test_with_no_output_path_each_run_gets_a_new_folder(script, run_main):
    name = script(ONE_KERNEL, "solver.py")
    runs = [run_main("run", name) for _ in range(2)]
    assert "kprof report solver.2.kprof" in runs[1].stderr
    assert Result("solver.kprof").calls == Result("solver.2.kprof").calls == {"k": 1}


def test_start_paused_records_only_what_follows_resume(script, run_main):
    name = script(ONE_KERNEL + "kprof.resume()\nkprof.fence('after')")
    run_main("run", "-o", "t", "--start-paused", name)
    assert Result("t").calls == {"after": 1}
    assert "kprof.resume()" in run_main("run", "--start-paused", script(ONE_KERNEL)).stderr


def test_a_trace_is_replaced_only_with_force_and_other_files_in_it_stay(script, run_main):
    name = script(ONE_KERNEL)
    run_main("run", "-o", "t", name)
    Path("t/notes.txt").write_text("mine")
    refused = run_main("run", "-o", "t", name)
    assert_one_line_error(refused, "already holds a trace", "--force")
    assert refused.stdout == ""
    mistyped = run_main("run", "-o", "t", "--force", "typo.py")
    assert_one_line_error(mistyped, "typo.py does not exist")
    assert Result("t").calls == {"k": 1}
    assert run_main("run", "-o", "t", "--force", name).returncode == 0
    assert (Result("t").calls, Path("t/notes.txt").read_text()) == ({"k": 1}, "mine")


@pytest.mark.parametrize("name", ["script.py", "data/run.json", "data/x.kpt", "data/.hidden"])
def test_what_is_not_a_trace_is_never_replaced(name, script, run_main):
    script(ONE_KERNEL)
    script(ONE_KERNEL, name)
    done = run_main("run", "-o", name.split("/")[0], "--force", "script.py")
    assert_one_line_error(done, "not a trace")
    assert Path(name).read_text() == ONE_KERNEL


def test_record_inside_kprof_run_leaves_the_outer_trace_whole(script, run_main):
    name = script("""
        import kprof
        with kprof.region("outer"):
            kprof.fence("before")
            with kprof.record("inner"):
                kprof.fence("during")
            kprof.fence("after")
    """)
    run_main("run", "-o", "t", name)
    assert Result("t").shape == {"outer": {"before": {}, "during": {}, "after": {}}}
    assert (Result("inner").shape, Result("inner").codes) == ({"during": {}}, [])


def test_a_program_that_deletes_its_trace_keeps_its_status(script, run_main):
    name = script("import shutil; shutil.rmtree('t'); raise SystemExit(7)")
    done = run_main("run", "-o", "t", name)
    assert done.returncode == 7
    assert "no report" in done.stderr


def test_the_slower_engine_is_announced_once_and_only_if_it_was_not_asked_for(script, cli):
    script("import sys; sys.modules['kprof._native._engine'] = None", "site/sitecustomize.py")
    name = script(ONE_KERNEL + "with kprof.record(), kprof.register(id): pass")
    env = {"PYTHONPATH": os.path.abspath("site")}
    fallback = cli("run", "-o", "t", name, env=env | {"KPROF_ENGINE": ""})
    assert fallback.stderr.count("slower Python engine") == 1
    assert Result("t")["meta"]["processes"][0]["engine"] == "python"
    assert "slower" not in cli("run", name, env=env | {"KPROF_ENGINE": "python"}).stderr


def test_writes_to_a_closed_stdout_do_not_reach_the_trace_file(script, cli):
    name = script("""
        import contextlib, os, kprof
        kprof.fence("f")
        with contextlib.suppress(OSError):
            os.write(1, b"x" * 100)
    """)
    cli("run", "-o", "t", name, preexec_fn=lambda: os.close(1))
    assert Result("t").calls == {"f": 1}


def test_a_program_that_fails_at_once_is_not_told_to_annotate(script, run_main):
    done = run_main("run", script("syntax error"))
    assert "before the program failed" in done.stderr
    assert "@kprof" not in done.stderr


def test_kprofs_own_commands_ignore_kprof_output(script, python, cli):
    env = {"KPROF_OUTPUT": "t"}
    python(script(ONE_KERNEL), env=env)
    assert cli("report", "t", env=env).stderr == ""
    python(Path(sys.executable).with_name("kprof"), "--version", env=env)
    assert Result("t")["processes"] == 1


@pytest.mark.parametrize(
    ("source", "flags", "skips"),
    [
        ("", [], True),
        ("", ["--start-paused"], False),
        ("raise SystemExit(3)", [], False),
        ("import os; os._exit(0)", [], False),
        ("import kprof; kprof.mark('x')", [], False),
    ],
)
def test_only_a_clean_run_without_events_skips_the_analysis(source, flags, skips, script, run_main):
    run_main("run", "-o", "t", *flags, script(source))
    assert summary_from_headers(open_run("t")) == (Result("t").data if skips else None)


def test_a_small_run_is_reported_without_the_libraries_that_are_slow_to_import(script, python):
    """Each would add a tenth or more to a run's fixed cost."""
    script("import kprof\nwith kprof.region('step'):\n    pass", "region.py")
    launcher = script("""
        import sys, kprof.cli
        kprof.cli.main(["run", "--no-lines", "region.py"])
        slow = {"attrs", "capstone", "elftools", "numba", "rich.console", "textual"}
        print(sorted(slow & set(sys.modules)), "numpy" in sys.modules)
    """)
    done = python(launcher)
    assert done.stdout == "[] True\n" and "step" in done.stderr
