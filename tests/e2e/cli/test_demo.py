"""Running `kprof demo`. Each workload has tests of its own in workloads/."""

import os

import pytest

from kprof.workloads import DEMOS
from support.helpers import Result, assert_one_line_error

#: The name of one row that each demo must produce.
EXPECTED_ROW = {"shapes": "NCHW to NC1HWC0", "is_inf": "is_inf bfloat16", "pipeline": "resample"}


@pytest.fixture
def without_extras(script):
    """Environment variables that hide the optional packages from a new process."""
    script("import sys; sys.modules.update(PIL=None, ml_dtypes=None)", "site/sitecustomize.py")
    return {"PYTHONPATH": os.path.abspath("site")}


def test_the_error_for_a_missing_gpu_names_the_alternatives(cli):
    done = cli("demo", "--space", "cuda", env={"NUMBA_DISABLE_CUDA": "1"})
    assert_one_line_error(done, "--space threads", "NUMBA_ENABLE_CUDASIM=1")


@pytest.mark.slow
def test_the_default_demo_needs_no_extra_and_ignores_modules_in_the_current_folder(
    cli, script, without_extras
):
    script("raise SystemExit('not this one')", "numba.py")
    done = cli("demo", env=without_extras)
    assert done.returncode == 0, done.stderr
    assert "matches NumPy's" in done.stdout and "Where the time went" in done.stderr
    assert "GB/s" in cli("report", "shapes.kprof", "--full").stdout
    assert Result("shapes.kprof").row(EXPECTED_ROW["shapes"])["space"] == "Threads"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "space"),
    [("is_inf", "Serial"), ("pipeline", "Threads"), *((demo, "Cuda") for demo in DEMOS)],
)
def test_a_demo_is_recorded_on_the_space_asked_for(name, space, cli):
    done = cli("demo", name, "--space", space, "-o", "t", env={"NUMBA_ENABLE_CUDASIM": "1"})
    assert done.returncode == 0, done.stderr
    result = Result("t")
    row = result.row(EXPECTED_ROW[name])
    assert row["space"] == space and row["bytes"] > 0
    assert result["complete"] and "unbalanced" not in result.codes


@pytest.mark.slow
def test_a_demo_runs_with_the_live_viewer(cli):
    done = cli("demo", "--live", "--space", "cuda", env={"NUMBA_ENABLE_CUDASIM": "1"})
    assert done.returncode == 0, done.stderr
    assert "Where the time went" in done.stderr and "running" in done.stderr
