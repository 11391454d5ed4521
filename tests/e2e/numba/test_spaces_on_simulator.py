"""Runs the tests that take the `space` fixture again, on numba's CUDA simulator.

The simulator must be chosen before numba is imported, so this starts another pytest. It is slow, so
by default each engine runs one selection of those tests. `make test-cuda` runs them all.
"""

import re

import pytest

from kprof.core.backend import engine
from support.helpers import TESTS, c_engine_only
from support.numba_helpers import SIMULATOR

PATTERNS = ["spaces/test_patterns.py", "spaces/test_views.py"]
SOME_PATTERNS = "triad or (cumsum and False) or (value and int8) or map or reach or alive"
OPERATORS = [
    "spaces/test_declared_work.py",
    "spaces/test_reinterpret.py",
    "workloads/test_is_inf.py",
    "workloads/test_shapes.py",
    "workloads/test_shapes_context.py",
]
SOME_OPERATORS = "context or tiling or 65536"
python_engine_only = pytest.mark.skipif(
    engine.NAME == "c", reason="the C engine runs the other selection"
)


@pytest.mark.parametrize(
    ("files", "selection", "min_passed"),
    [
        pytest.param(PATTERNS, SOME_PATTERNS, 8, marks=c_engine_only, id="some patterns"),
        pytest.param(OPERATORS, SOME_OPERATORS, 12, marks=python_engine_only, id="some operators"),
        pytest.param(PATTERNS, None, 40, marks=pytest.mark.cuda, id="all patterns"),
        pytest.param(OPERATORS, None, 60, marks=pytest.mark.cuda, id="all operators"),
        pytest.param(
            ["spaces/test_pattern_options.py"],
            "histogram or an_array or maxloc",
            3,
            marks=[pytest.mark.cuda, c_engine_only],
            id="options",
        ),
    ],
)
def test_the_tests_of_spaces_pass_on_the_simulator(python, files, selection, min_passed):
    keywords = f"simulator and ({selection})" if selection else "simulator"
    options = ["-q", "-k", keywords, "-p", "no:cacheprovider"]
    env = SIMULATOR | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = python("-m", "pytest", *options, *(TESTS / file for file in files), env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= min_passed
