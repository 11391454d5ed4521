"""The `kprof demo` command. Each workload has tests of its own."""

import os

import pytest

from kprof.workloads import DEMOS
from support.helpers import Result, assert_one_line_error

SHOWN = {"shapes": "NCHW to NC1HWC0", "is_inf": "is_inf bfloat16", "pipeline": "resample"}


@pytest.fixture
def without_extras(script):
    script("import sys; sys.modules.update(PIL=None, ml_dtypes=None)", "site/sitecustomize.py")
    return {"PYTHONPATH": os.path.abspath("site")}


def test_the_help_lists_every_demo(cli):
    lines = cli("demo", "--help").stdout.partition("demos:\n")[2].splitlines()
    assert [line.split()[0] for line in lines] == list(DEMOS) == list(SHOWN)


def test_an_unknown_demo_gets_the_names_of_the_others(cli):
    assert_one_line_error(cli("demo", "heat"), "heat", *DEMOS)


@pytest.mark.parametrize(("name", "package"), [("pipeline", "pillow"), ("is_inf", "ml_dtypes")])
def test_a_missing_package_is_named_before_anything_runs(name, package, cli, without_extras):
    assert_one_line_error(cli("demo", name, env=without_extras), f"pip install {package}")
    assert not os.path.exists(f"{name}.kprof")


def test_a_missing_gpu_is_named_with_the_ways_round_it(cli):
    done = cli("demo", "--space", "cuda", env={"NUMBA_DISABLE_CUDA": "1"})
    assert_one_line_error(done, "--space threads", "NUMBA_ENABLE_CUDASIM=1")


@pytest.mark.slow
def test_the_default_demo_needs_no_extra_and_ignores_the_folders_modules(
    cli, script, without_extras
):
    script("raise SystemExit('not this one')", "numba.py")
    done = cli("demo", env=without_extras)
    assert done.returncode == 0, done.stderr
    assert "matches NumPy's" in done.stdout and "GB/s" in done.stderr
    assert Result("shapes.kprof").row(SHOWN["shapes"])["space"] == "Threads"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "space"),
    [("is_inf", "Serial"), ("pipeline", "Threads"), *((d, "Cuda") for d in DEMOS)],
)
def test_a_demo_is_recorded_on_the_space_asked_for(name, space, cli):
    done = cli("demo", name, "--space", space, "-o", "t", env={"NUMBA_ENABLE_CUDASIM": "1"})
    assert done.returncode == 0, done.stderr
    result = Result("t")
    assert result.row(SHOWN[name])["space"] == space and result.row(SHOWN[name])["bytes"] > 0
    assert result["complete"] and "unbalanced" not in result.codes


@pytest.mark.slow
def test_a_demo_can_be_watched(cli):
    done = cli("demo", "--live", "--space", "cuda", env={"NUMBA_ENABLE_CUDASIM": "1"})
    assert done.returncode == 0, done.stderr
    assert "Where the time went" in done.stderr and "running" in done.stderr
