"""Tests that take `space` run on each one. test_spaces.py starts the simulator's process."""

import os

import numba
import numpy as np
import pytest
from hypothesis import settings

import kprof
from kprof.core.backend import engine

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
HOSTS = {"serial": kprof.Serial, "threads": kprof.Threads}
# The simulator takes about 100 ms for a launch that has barriers.
some = settings(max_examples=max(settings().max_examples // (12 if SIMULATED else 3), 1))


@pytest.fixture(
    params=["simulator"] if SIMULATED else [*HOSTS, pytest.param("gpu", marks=pytest.mark.gpu)]
)
def space(request):
    if request.param == "gpu":
        request.getfixturevalue("real_gpu")
    return HOSTS.get(request.param, kprof.Cuda)()


@pytest.fixture(autouse=True)
def results_on_one_engine(request):
    """Import this to run only the tests that hear events on both: the engine changes no result."""
    if engine.NAME != "c" and not SIMULATED and "heard" not in request.fixturenames:
        pytest.skip("the same on both engines")


@pytest.fixture
def unoptimised(monkeypatch):
    """Compile quickly, where what is tested is over before LLVM starts."""
    monkeypatch.setattr(numba.config, "OPT", type(numba.config.OPT)(0))


def view_of(array, space, layout="C", label="x"):
    array = np.asarray(array)
    view = kprof.View(label, array.shape, array.dtype, space, layout)
    kprof.deep_copy(view, array)
    return view


def contents(view):
    result = np.empty(view.shape, view.dtype)
    kprof.deep_copy(result, view)
    return result


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
