"""`kprof demo`: its help and its errors. e2e/cli/test_demo.py runs the demos."""

import os
import sys

import pytest

from kprof.workloads import DEMOS
from support.helpers import assert_one_line_error


def test_the_help_lists_every_demo(run_main):
    lines = run_main("demo", "--help").stdout.partition("demos:\n")[2].splitlines()
    assert [line.split()[0] for line in lines] == list(DEMOS) == ["shapes", "is_inf", "pipeline"]


def test_an_unknown_demo_gets_the_names_of_the_others(run_main):
    assert_one_line_error(run_main("demo", "heat"), "heat", *DEMOS)


@pytest.mark.parametrize(("name", "package"), [("pipeline", "pillow"), ("is_inf", "ml_dtypes")])
def test_a_missing_package_is_named_before_anything_runs(name, package, run_main, monkeypatch):
    for module in ("PIL", "ml_dtypes"):
        monkeypatch.setitem(sys.modules, module, None)
    assert_one_line_error(run_main("demo", name), f"pip install {package}")
    assert not os.path.exists(f"{name}.kprof")
