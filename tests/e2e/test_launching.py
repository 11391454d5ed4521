import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

from kprof.analysis.summary.headers_only import if_uneventful
from kprof.tracefile.read.run import open_run
from support.helpers import Result, assert_one_line_error

ONE_KERNEL = "import kprof\nwith kprof.kernel('k'): print('ran')\n"


def start(*args, **options):
    """Start `kprof run` as a shell would, and wait for the program's first line."""
    process = subprocess.Popen(
        [sys.executable, "-m", "kprof", "run", "-o", "t", *args],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )
    assert process.stdout.readline() == "ready\n"
    return process


@pytest.mark.parametrize("form", [["app/main.py"], ["-m", "app.main"]])
def test_the_program_behaves_as_under_plain_python(form, script, python, cli):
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
    args = [*form, "-o", "x", "--", "--force", "-m", "a b", "", "-h"]
    plain, profiled = python(*args, input="piped"), cli("run", *args, input="piped")
    assert (plain.returncode, plain.stderr) == (3, "")
    assert (profiled.returncode, profiled.stdout) == (3, plain.stdout)


def test_a_traceback_is_the_programs_own(script, python, cli):
    name = script("def f(): raise KeyError(1)\nf()")
    plain, profiled = python(name), cli("run", name)
    assert profiled.returncode == plain.returncode == 1
    assert profiled.stderr.startswith(plain.stderr)


def test_a_sibling_named_like_a_module_that_kprof_loads_still_wins(script, cli):
    script("MINE = True", "app/json.py")
    done = cli("run", script("import json; print(json.MINE)", "app/main.py"))
    assert done.stdout == "True\n"


def test_any_command_can_be_run(script, cli):
    command = f"{sys.executable} {script(ONE_KERNEL)}; {sys.executable} script.py; exit 4"
    done = cli("run", "-o", "t", "--", "sh", "-c", command)
    result = Result("t")
    assert (done.returncode, result.calls, result["complete"]) == (4, {"k": 2}, True)
    assert (result["meta"]["command"], result["meta"]["exit_status"]) == (["sh", "-c", command], 4)


def test_inherited_descriptors_reach_the_program(script, cli):
    reading, writing = os.pipe()
    cli("run", script(f"import os; os.write({writing}, b'hello')"), pass_fds=[writing])
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert pipe.read() == b"hello"


def test_the_users_sitecustomize_still_runs(script, cli, tmp_path):
    script("print('customized', flush=True); MINE = 1", "site/sitecustomize.py")
    name = script(ONE_KERNEL + "import sitecustomize; print(sitecustomize.MINE)")
    done = cli("run", "-o", "t", name, env={"PYTHONPATH": str(tmp_path / "site")})
    assert done.stdout.split() == [
        "customized",
        "customized",
        "ran",
        "1",
    ]  # the first is the launcher's
    assert Result("t").calls == {"k": 1}


def test_an_interpreter_without_kprof_prints_nothing_extra(script, cli):
    venv.create("bare")
    name = script("""
        import subprocess
        other = subprocess.run(["bare/bin/python", "-c", "print(1)"], capture_output=True)
        print(other.returncode, other.stdout, other.stderr)
    """)
    assert cli("run", name).stdout == "0 b'1\\n' b''\n"
    assert "No Python process with kprof" in cli("run", "--", "bare/bin/python", "-c", "1").stderr


def test_ctrl_c_interrupts_once_and_the_report_follows_the_clean_up(script):
    process = start(
        script("""
            import sys, time, kprof
            try:
                with kprof.region("waiting"):
                    print("ready", flush=True)
                    time.sleep(200)
            finally:
                print("cleaning", flush=True)
                sys.stdin.readline()
                print("cleaned", file=sys.stderr)
        """),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.killpg(process.pid, signal.SIGINT)
    assert process.stdout.readline() == "cleaning\n"
    _, errors = process.communicate("\n")
    assert errors.count("KeyboardInterrupt") == 1
    assert errors.index("cleaned") < errors.index("Where the time went")
    assert process.returncode == -signal.SIGINT
    assert (Result("t").calls, Result("t")["complete"]) == ({"waiting": 1}, True)


def test_sigterm_is_forwarded(script):
    process = start(
        script("""
            import signal, sys, time
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
            print("ready", flush=True)
            time.sleep(200)
        """)
    )
    process.terminate()
    _, errors = process.communicate()
    assert process.returncode == 42
    assert "exit status 42" in errors


def test_an_ignored_signal_stays_ignored(script, cli):
    name = script("import signal; print(signal.getsignal(signal.SIGHUP).name)")
    done = cli("run", name, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    assert done.stdout == "SIG_IGN\n"


def test_a_program_that_emits_nothing_gets_advice_and_leaves_no_folder(script, cli):
    done = cli("run", script("pass"))
    assert "@kprof.kernel" in done.stderr
    assert "calls" not in done.stderr
    assert (done.returncode, os.listdir()) == (0, ["script.py"])


def test_with_no_output_path_each_run_gets_a_new_folder(script, cli):
    name = script(ONE_KERNEL, "solver.py")
    runs = [cli("run", name) for _ in range(2)]
    assert "kprof report solver.2.kprof" in runs[1].stderr
    assert Result("solver.kprof").calls == Result("solver.2.kprof").calls == {"k": 1}


def test_start_paused(script, cli):
    name = script(ONE_KERNEL + "kprof.resume()\nkprof.fence('after')")
    cli("run", "-o", "t", "--start-paused", name)
    assert Result("t").calls == {"after": 1}
    assert "kprof.resume()" in cli("run", "--start-paused", script(ONE_KERNEL)).stderr


def test_a_trace_is_replaced_only_with_force_and_other_files_in_it_stay(script, cli):
    name = script(ONE_KERNEL)
    cli("run", "-o", "t", name)
    Path("t/notes.txt").write_text("mine")
    refused = cli("run", "-o", "t", name)
    assert_one_line_error(refused, "already holds a trace", "--force")
    assert refused.stdout == ""
    assert_one_line_error(cli("run", "-o", "t", "--force", "typo.py"), "typo.py does not exist")
    assert Result("t").calls == {"k": 1}
    assert cli("run", "-o", "t", "--force", name).returncode == 0
    assert (Result("t").calls, Path("t/notes.txt").read_text()) == ({"k": 1}, "mine")


@pytest.mark.parametrize("name", ["script.py", "data/run.json", "data/x.kpt", "data/.hidden"])
def test_what_is_not_a_trace_is_never_replaced(name, script, cli):
    script(ONE_KERNEL)
    script(ONE_KERNEL, name)
    assert_one_line_error(
        cli("run", "-o", name.split("/")[0], "--force", "script.py"), "not a trace"
    )
    assert Path(name).read_text() == ONE_KERNEL


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "give a command"),
        (["rnu"], "invalid choice"),
        (["script.py"], "`kprof run script.py`"),
        (["run", "--memroy", "script.py"], "(did you mean --memory?); see `kprof run --help`"),
        (["run", "cells.ipynb"], "%%kprof"),
        (["report", "t", "-o", "t.pftrace"], "`kprof export`"),
        (["export", "t", "-o", "t.html"], "`kprof report`"),
        (["run"], "give a script"),
        (["run", "--"], "give a script"),
        (["run", "-m"], "needs a module"),
        (["run", "--memroy", "script.py"], "--memroy"),
        (["run", "--max-size", "lots", "script.py"], "like 500M"),
        (["run", "--max-size", "12", "script.py"], "16K or more"),
        (["run", "--", "./missing"], "not a program"),
        (["run", "sh", "-c", "true"], "kprof run -- sh"),
        (["run", "-o", "script.py/t", "script.py"], "cannot create"),
        (["run", "new\nline.py"], r"new\nline.py"),
        (["run", "--max-size", "", "script.py"], "not a size"),
        (["events", "t", "--type", ""], "no event type"),
        (["report", "t", "-o", "report.pdf"], "no format goes with .pdf"),
        (["report", "t", "--top", "0"], "above 0"),
    ],
)
def test_a_usage_error_is_one_line(args, cause, script, cli):
    script(ONE_KERNEL)
    assert_one_line_error(cli(*args), cause)
    assert os.listdir() == ["script.py"]


def test_record_inside_kprof_run_leaves_the_outer_trace_whole(script, cli):
    name = script("""
        import kprof
        with kprof.region("outer"):
            kprof.fence("before")
            with kprof.record("inner"):
                kprof.fence("during")
            kprof.fence("after")
    """)
    cli("run", "-o", "t", name)
    assert Result("t").shape == {"outer": {"before": {}, "during": {}, "after": {}}}
    assert (Result("inner").shape, Result("inner").codes) == ({"during": {}}, [])


def test_a_program_that_deletes_its_trace_keeps_its_status(script, cli):
    done = cli("run", "-o", "t", script("import shutil; shutil.rmtree('t'); raise SystemExit(7)"))
    assert done.returncode == 7
    assert "no report" in done.stderr


def test_the_slower_engine_is_announced_once_and_only_if_it_was_not_asked_for(script, cli):
    script("import sys; sys.modules['kprof._native._engine'] = None", "site/sitecustomize.py")
    name = script(ONE_KERNEL + "with kprof.record(), kprof.register(id): pass")
    env = {"PYTHONPATH": os.path.abspath("site")}
    fallen = cli("run", "-o", "t", name, env=env | {"KPROF_ENGINE": ""})
    assert fallen.stderr.count("slower Python engine") == 1
    assert Result("t")["meta"]["processes"][0]["engine"] == "python"
    assert "slower" not in cli("run", name, env=env | {"KPROF_ENGINE": "python"}).stderr


def test_a_signal_to_the_whole_group_arrives_once(script):
    process = start(
        script("""
            import signal, sys
            wanted = {signal.SIGTERM, signal.SIGUSR1}
            signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
            print("ready", flush=True)
            while True:
                name = signal.sigwait(wanted).name
                print(name, flush=True)
                if name == "SIGUSR1":
                    sys.exit(len(signal.sigpending()))
        """)
    )
    process.send_signal(signal.SIGSTOP)  # so that a second copy could not merge with the first
    os.killpg(process.pid, signal.SIGTERM)
    assert process.stdout.readline() == "SIGTERM\n"
    process.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    process.send_signal(signal.SIGUSR1)
    assert (process.communicate()[0], process.returncode) == ("SIGUSR1\n", 0)


def test_a_closed_stdout_does_not_become_the_trace(script, cli):
    name = script("""
        import contextlib, os, kprof
        kprof.fence("f")
        with contextlib.suppress(OSError):
            os.write(1, b"x" * 100)
    """)
    cli("run", "-o", "t", name, preexec_fn=lambda: os.close(1))
    assert Result("t").calls == {"f": 1}


def test_a_program_that_fails_at_once_is_not_told_to_annotate(script, cli):
    done = cli("run", script("syntax error"))
    assert "before the program failed" in done.stderr
    assert "@kprof" not in done.stderr


def test_kprofs_own_commands_ignore_kprof_output(script, python, cli):
    env = {"KPROF_OUTPUT": "t"}
    python(script(ONE_KERNEL), env=env)
    assert cli("report", "t", env=env).stderr == ""
    python(Path(sys.executable).with_name("kprof"), "--version", env=env)
    assert Result("t")["processes"] == 1


@pytest.mark.parametrize(
    ("source", "flags", "quick"),
    [
        ("", [], True),
        ("", ["--start-paused"], False),
        ("raise SystemExit(3)", [], False),
        ("import os; os._exit(0)", [], False),
        ("import kprof; kprof.mark('x')", [], False),
    ],
)
def test_only_a_run_with_nothing_to_tell_skips_the_analysis(source, flags, quick, script, cli):
    cli("run", "-o", "t", *flags, script(source))
    assert if_uneventful(open_run("t")) == (Result("t").data if quick else None)
