"""kprof as a user installs it: into a new environment, away from the checkout."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from support.helpers import REPOSITORY

pytestmark = pytest.mark.slow

QUANTECON_RELEASE = "quantecon==0.11.4"  # the tests name its functions, and quote one of its lines
QUANTECON = """
import numpy as np
import quantecon as qe

chain = qe.tauchen(25, 0.9, 0.1)
path = chain.simulate(ts_length=200_000, random_state=1234)
print(chain.P[12].round(6), path.mean().round(10))
for size in (1000, 2000, 4000):
    print(round(qe.gini_coefficient(np.exp(path[:size])), 10))
"""
FIT = "model = RandomForestClassifier(10, random_state=0).fit(features, bought)"
# On any machine, the line FIT gets at least five times the CPU time of all the lines before it,
# other than the imports.
SCIKIT_LEARN = f"""
import time
import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import StandardScaler

start = time.process_time()
rng = np.random.default_rng(0)
table = pd.DataFrame(rng.normal(size=(20_000, 10))).add_prefix("x")
table["shop"] = rng.integers(50, size=len(table))
table["usual"] = table.groupby("shop")["x0"].transform("mean")
bought = table.apply(lambda row: row["x0"] + row["x1"] > row["usual"], axis=1)
features = StandardScaler().fit_transform(table)
now = time.process_time()
while time.process_time() < now + max(1, 5 * (now - start)):
    {FIT}
"""
ELIMINATION = "tableau[i, j] -= pivot_row_buf[j] * multiplier"
# `lcp_lemke` and all that it calls have cache=True. Each pivot runs ELIMINATION for every element
# of the tableau, and its other lines only for a row or a column. A solution takes hundreds of
# pivots, so setting up the tableau counts for little too.
LEMKE = """
import time
import numpy as np
from quantecon.optimize import lcp_lemke

rng = np.random.default_rng(0)
A = rng.normal(size=(600, 600))
M, q = A + 60 * np.eye(600), rng.normal(size=600)
result = lcp_lemke(M, q)
assert result.success and result.num_iter > 200
end = time.process_time() + 1
while time.process_time() < end:
    lcp_lemke(M, q)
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
    inherited["PIP_COMPILE"] = "0"  # most installed modules are never imported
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
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    return Path("source").resolve()


def install(*arguments, env=None):
    run(sys.executable, "-m", "pip", "--python", "env", "install", *arguments, env=env)


def install_without_dependencies(requirement, env=None):
    """Install kprof alone, and borrow the tests' own NumPy and so on, which saves half a minute.

    Python reads no .pth files in a borrowed folder, so this checkout's kprof stays out of sight.
    """
    install("--no-deps", requirement, env=env)
    packages = Path(sysconfig.get_path("purelib", vars={"base": "env"}))
    (packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))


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


def hottest_line(*flags, env=None):
    """Run script.py under the installed kprof. Return the first entry of its hottest lines."""
    command = ("env/bin/kprof", "run", *flags, "script.py")
    report = run(*command, env={"COLUMNS": "200"} | (env or {})).stderr
    return re.search(r"^Hottest .*?^( *(?:[\d.]+%|waiting) +\d[^\n]*)", report, re.M | re.S)[1]


def check_the_hottest_line_of_scikit_learn_and_pandas():
    Path("script.py").write_text(SCIKIT_LEARN)
    number = SCIKIT_LEARN.splitlines().index(f"    {FIT}") + 1
    assert f"script.py:{number}  {FIT}" in hottest_line()


def check_the_hottest_line_in_quantecons_compiled_code():
    Path("script.py").write_text(LEMKE)
    ordinary, profiled = ({"NUMBA_CACHE_DIR": os.path.abspath(name)} for name in ("one", "two"))
    for _ in ("compiles", "loads the cache that it wrote"):
        line = hottest_line(env=profiled)
        assert "pivoting.py:" in line and ELIMINATION in line
    # An ordinary run's cache has no line tables.
    run("env/bin/python", "script.py", env=ordinary)
    line = hottest_line(env=ordinary)
    assert "in _pivoting" in line and "--recompile" in line
    assert ELIMINATION in hottest_line("--recompile", env=ordinary)


def make_wheel(source):
    """Check that the sdist and the wheel have the right files and no others. Return the wheel."""
    for name in GENERATED_FILES:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).touch()
    run("make", "-C", source, "wheel", f"PYTHON={sys.executable}", env={"MAKEFLAGS": ""})
    shutil.move(source / "dist", "dist")

    (sdist,) = Path("dist").glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        contents = {member.name.partition("/")[2] for member in archive if member.isfile()}
    metadata = {"PKG-INFO", "setup.cfg", *(n for n in contents if n.startswith("kprof.egg-info/"))}
    assert contents - metadata == {name for name in tracked(source) if not name.startswith(".")}

    (wheel,) = Path("dist").glob(f"*manylinux_2_17_{platform.machine()}*.whl")
    with zipfile.ZipFile(wheel) as archive:
        contents = {name for name in archive.namelist() if not re.search(r"-info/|/$", name)}
    built = {name for name in contents if name.endswith(".so")}
    wanted = {name for name in tracked(source) if re.match(r"_?kprof(?!.*\.[ch]$)", name)}
    assert (contents - built, len(built)) == (wanted, 3)
    return wheel


def check_that_libkprof_keeps_its_name_and_place():
    """Kokkos, NVTX and the engine find it by name, and auditwheel renames what it bundles."""
    library = Path(run("env/bin/kprof", "doctor", "--kokkos-library").stdout.strip())
    assert library.is_relative_to(Path("env").resolve())
    assert library.match("kprof/_native/libkprof.so")
    with library.open("rb") as file:
        tags = ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_SONAME")
        assert [tag.soname for tag in tags] == ["libkprof.so"]


def test_the_manylinux_wheel_profiles_unmodified_programs_without_a_compiler(source, monkeypatch):
    """This is one test, since building its environment takes most of the time."""
    wheel = make_wheel(source)
    shutil.rmtree(source)
    monkeypatch.setenv("PATH", os.path.abspath("env/bin"))
    install("--only-binary=:all:", wheel, QUANTECON_RELEASE, "scikit-learn", "pandas")
    check_that_libkprof_keeps_its_name_and_place()

    _, summary = profile(QUANTECON)
    assert (summary["complete"], summary["meta"]["processes"][0]["engine"]) == (True, "c")
    run("env/bin/kprof", "report", "t", "-o", "page.html")
    assert "class Timeline" in Path("page.html").read_text()
    kernels = {row["name"].split(".")[-1]: row for row in summary["rows"] if row["kind"] == "for"}
    full_report = run("env/bin/kprof", "report", "t", "--full").stdout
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
        assert name[-14:] in full_report

    check_the_hottest_line_of_scikit_learn_and_pandas()
    check_the_hottest_line_in_quantecons_compiled_code()


def test_a_git_url_installs_the_c_engine(source):
    install_without_dependencies(f"git+{source.as_uri()}")
    shutil.rmtree(source)
    done, summary = profile(NUMBA)
    assert (calls(summary, "for"), summary["meta"]["processes"][0]["engine"]) == ({"f": 2}, "c")
    assert "slower" not in done.stderr


def test_without_a_compiler_it_installs_and_says_so_once(source):
    install_without_dependencies(source, env={"CC": "/no/such/compiler"})
    done, summary = profile(NUMBA)
    assert calls(summary, "for") == {"f": 2}
    assert done.stderr.count("slower Python engine, as the C engine was not built") == 1
    assert "install a C compiler" in run("env/bin/kprof", "doctor").stdout


def test_a_release_build_fails_if_the_c_engine_does_not_compile(tmp_path):
    build = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path]
    variables = os.environ | {"CC": "/no/such/compiler", "KPROF_REQUIRE_C_ENGINE": "1"}
    done = subprocess.run(build, cwd=REPOSITORY, env=variables, capture_output=True, text=True)
    assert done.returncode != 0 and "/no/such/compiler" in done.stderr


def test_make_demo_sets_up_a_fresh_clone(source):
    done = run("make", "-C", source, "demo", env={"MAKEFLAGS": ""})
    assert "time steps" in done.stderr
    assert "slower" not in done.stderr
