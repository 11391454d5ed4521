"""A program that fails because it is not run in the active environment gets one line of advice."""

import sys
import venv
from pathlib import Path

import pytest

from kprof.launcher.environments import explain_failure
from kprof.launcher.options import Program


@pytest.fixture(autouse=True)
def project(monkeypatch):
    """An environment that has the module `only_there`, and lacks kprof. It is not yet active."""
    venv.create("project", symlinks=True)
    (site_packages,) = Path("project").glob("lib/*/site-packages")
    (site_packages / "only_there.py").touch()
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    return site_packages


@pytest.fixture
def advice(capfd, monkeypatch):
    """A function that returns what is printed after `python ARGS` has failed."""
    monkeypatch.setenv("VIRTUAL_ENV", "project")

    def advice(*args):
        explain_failure(Program([sys.executable, *args], args[-1]))
        return capfd.readouterr().err

    return advice


@pytest.mark.parametrize(
    ("command", "variable"), [("run", "VIRTUAL_ENV"), ("scale", "CONDA_PREFIX")]
)
def test_the_last_line_names_the_cause_and_the_fix(command, variable, script, run_main):
    done = run_main(command, "--no-auto", script("import only_there"), env={variable: "project"})
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == (
        f"kprof: the program ran in kprof's own environment, {sys.prefix}, which lacks only_there, "
        "and not in the active one, project. Install kprof in the active environment, and use "
        "`project/bin/python -m kprof`"
    )


def test_a_program_that_works_keeps_its_python_and_gets_no_advice(script, run_main):
    name = script("""
        import contextlib, sys
        with contextlib.suppress(ImportError):
            import only_there
        print(sys.prefix)
    """)
    done = run_main("run", "--no-auto", name, env={"VIRTUAL_ENV": "project"})
    assert done.stdout == f"{sys.prefix}\n" and "environment" not in done.stderr


def test_imports_are_followed_through_the_programs_own_files(script, advice):
    script("from only_there.inner import name", "app/helper.py")
    script("", "app/__init__.py")
    script("from . import helper", "app/__main__.py")
    assert "lacks only_there," in advice(script("import helper", "app/main.py"))
    assert "lacks only_there," in advice("-m", "app")
    assert "lacks only_there," in advice("-m", "only_there")


@pytest.mark.parametrize("source", ["import numpy, nowhere_at_all", "a syntax error"])
def test_another_failure_gets_no_advice(source, script, advice):
    assert advice(script(source)) == ""


def test_kprofs_own_environment_or_a_chosen_python_gets_no_advice(script, advice, monkeypatch):
    name = script("import only_there")
    explain_failure(Program([sys.executable, name], sys.executable))  # as after `--`
    monkeypatch.setattr(sys, "prefix", str(Path("project").absolute()))
    assert advice(name) == ""


@pytest.mark.parametrize(
    ("file", "tool"), [("pipx_metadata.json", "pipx"), ("uv-receipt.toml", "uv")]
)
def test_kprof_as_a_tool_always_gives_advice(file, tool, project, script, advice, monkeypatch):
    script("", f"tool/{file}")
    monkeypatch.setattr(sys, "prefix", "tool")
    (project / "kprof.py").touch()
    line = advice(script("import numpy; numpy.removed_in_this_version"))
    assert f"made by {tool}" in line and line.endswith(". Use `project/bin/python -m kprof`\n")
