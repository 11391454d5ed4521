"""kprof as a user installs it: into a new environment, away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from support.helpers import REPOSITORY

pytestmark = pytest.mark.slow

QUANTECON = """
import numpy as np
import quantecon as qe

chain = qe.tauchen(25, 0.9, 0.1)
path = chain.simulate(ts_length=200_000, random_state=1234)
print(chain.P[12].round(6), path.mean().round(10))
for size in (1000, 2000, 4000):
    print(round(qe.gini_coefficient(np.exp(path[:size])), 10))
"""
NUMBA = "import numba\n@numba.njit\ndef f(x): return x + 1\nprint(f(1), f(2))"
# Generated files that a developer's checkout holds, and that a distribution must leave out.
GENERATED_FILES = (
    "kprof/_native/libkprof.so",
    "tests/__pycache__/helpers.pyc",
    "examples/tutorial/__pycache__/fast.diffuse-9.py311.nbi",
    "examples/heat.kprof/run.json",
    "examples/tutorial/slow.kprof/run.json",
    "examples/kprof-slowest/build/lib/kprof_slowest.py",
    "examples/kprof-slowest/kprof_slowest.egg-info/PKG-INFO",
)


def run(*command, env=None):
    """Run a command that must succeed, without the variables that would select this checkout."""
    removed = ("KPROF_ENGINE", "PYTHONPATH")
    inherited = {name: value for name, value in os.environ.items() if name not in removed}
    done = subprocess.run(command, env=inherited | (env or {}), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def source():
    """A git repository with an unbuilt copy of the working tree. Also creates the venv "env"."""
    listing = run("git", "-C", REPOSITORY, "ls-files", "-zco", "--exclude-standard").stdout
    for name in listing.split("\0"):
        if (REPOSITORY / name).is_file():
            Path("source", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, Path("source", name))
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *step)
    run(sys.executable, "-m", "venv", "env")
    return Path("source").resolve()


def tracked(source):
    return set(run("git", "-C", source, "ls-files").stdout.splitlines())


def profile(text):
    """Run a script under the installed kprof. Return the finished process and the summary."""
    Path("script.py").write_text(text)
    done = run("env/bin/kprof", "run", "-o", "t", "script.py")
    assert done.stdout == run("env/bin/python", "script.py").stdout != ""
    return done, json.loads(run("env/bin/kprof", "report", "t", "--format", "json").stdout)


def calls(summary, kind):
    return {row["name"]: row["calls"] for row in summary["rows"] if row["kind"] == kind}


def test_a_wheel_built_from_the_sdist_profiles_quantecon_on_the_c_engine(source):
    run("env/bin/pip", "install", "build", "quantecon")
    run("env/bin/python", "-m", "build", "--outdir", "dist", source)
    (wheel,) = Path("dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        contents = {name for name in archive.namelist() if ".dist-info/" not in name}
    built = {name for name in contents if name.endswith(".so")}
    wanted = {name for name in tracked(source) if re.match(r"_?kprof(?!.*\.[ch]$)", name)}
    assert (contents - built, len(built)) == (wanted, 3)
    run("env/bin/pip", "install", wheel)
    shutil.rmtree(source)

    done, summary = profile(QUANTECON)
    assert (summary["complete"], summary["meta"]["processes"][0]["engine"]) == (True, "c")
    page = "import kprof\nwith kprof.record() as r: pass\nr.trace().write_html('page.html')"
    run("env/bin/python", "-c", page)
    assert "class Timeline" in Path("page.html").read_text()
    kernels = {row["name"].split(".")[-1]: row for row in summary["rows"] if row["kind"] == "for"}
    for name, count in {
        "_fill_tauchen": 1,
        "_generate_sample_paths": 1,
        "gini_coefficient": 3,
    }.items():
        row = kernels[name]
        assert (row["calls"], calls(summary, "compile")[row["name"]]) == (count, 1)
        assert row["compile_ns"] > 0
        definition = Path(row["file"]).read_text().splitlines()[row["line"] - 1 :][:2]
        assert f"def {name}(" in definition[1]
        assert name[-14:] in done.stderr


def test_the_sdist_has_the_whole_tree_and_no_generated_files_and_installs_the_c_engine(source):
    wanted = {name for name in tracked(source) if not name.startswith(".")}
    for name in GENERATED_FILES:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).touch()
    run("env/bin/pip", "install", "build")
    run("env/bin/python", "-m", "build", "--sdist", "--outdir", "dist", source)
    shutil.rmtree(source)
    (sdist,) = Path("dist").iterdir()
    with tarfile.open(sdist) as archive:
        contents = {member.name.partition("/")[2] for member in archive if member.isfile()}
    metadata = {"PKG-INFO", "setup.cfg", *(n for n in contents if n.startswith("kprof.egg-info/"))}
    assert contents - metadata == wanted

    run("env/bin/pip", "install", sdist)
    _, summary = profile(NUMBA)
    assert (calls(summary, "for"), summary["meta"]["processes"][0]["engine"]) == ({"f": 2}, "c")


def test_a_git_url_installs_the_c_engine(source):
    run("env/bin/pip", "install", f"git+{source.as_uri()}")
    shutil.rmtree(source)
    done, summary = profile(NUMBA)
    assert (calls(summary, "for"), summary["meta"]["processes"][0]["engine"]) == ({"f": 2}, "c")
    assert "slower" not in done.stderr


def test_without_a_compiler_it_installs_and_says_so_once(source):
    run("env/bin/pip", "install", source, env={"CC": "/no/such/compiler"})
    done, summary = profile(NUMBA)
    assert calls(summary, "for") == {"f": 2}
    assert done.stderr.count("slower Python engine, as the C engine was not built") == 1
    assert "install a C compiler" in run("env/bin/kprof", "doctor").stdout


def test_make_demo_sets_up_a_fresh_clone(source):
    done = run("make", "-C", source, "demo", env={"MAKEFLAGS": ""})
    assert "apply_operator" in done.stderr
    assert "slower" not in done.stderr
