"""Fixtures and helpers for tests of execution spaces and views.

A test that takes the `space` fixture runs once on each space. To run such tests on numba's CUDA
simulator, e2e/numba/test_spaces_on_simulator.py starts another pytest.
"""

import gc
import os

import numba
import numpy as np
import pytest
from hypothesis import settings

import kprof
from kprof.core.backend import engine

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
HOSTS = {"serial": kprof.Serial, "threads": kprof.Threads}
# A decorator that runs a fraction of hypothesis's examples. The simulator gets the fewest, since it
# takes about 100 ms for a launch that has barriers.
fewer_examples = settings(max_examples=max(settings().max_examples // (12 if SIMULATED else 3), 1))


@pytest.fixture(
    params=["simulator"] if SIMULATED else [*HOSTS, pytest.param("gpu", marks=pytest.mark.gpu)]
)
def space(request):
    if request.param == "gpu":
        request.getfixturevalue("real_gpu")
    return HOSTS.get(request.param, kprof.Cuda)()


@pytest.fixture(autouse=True)
def results_on_one_engine(request):
    """Import this to skip a module's tests on the Python engine, unless they take `received`.

    The engine affects events, but not the results of kernels.
    """
    if engine.NAME != "c" and not SIMULATED and "received" not in request.fixturenames:
        pytest.skip("the same on both engines")


@pytest.fixture
def unoptimised(monkeypatch):
    """Turn off LLVM's optimisations, to compile faster in tests that do not depend on them."""
    monkeypatch.setattr(numba.config, "OPT", type(numba.config.OPT)(0))


@pytest.fixture
def optimised_on_one_engine(request):
    """Turn off LLVM's optimisations on the Python engine. The C engine's run still has them."""
    if engine.NAME != "c":
        request.getfixturevalue("unoptimised")


@pytest.fixture
def frozen_heap():
    """Hide all existing objects from the garbage collector until the test ends.

    Garbage from earlier tests is then not freed during this one, and `gc.collect()` is fast.
    """
    gc.freeze()
    yield
    gc.unfreeze()


def view_of(array, space, layout="C", label="x"):
    """Return a new view on `space` that holds a copy of `array`."""
    array = np.asarray(array)
    view = kprof.View(label, array.shape, array.dtype, space, layout)
    kprof.deep_copy(view, array)
    return view


def contents(view):
    """Return a copy of a view's elements as a NumPy array."""
    result = np.empty(view.shape, view.dtype)
    kprof.deep_copy(result, view)
    return result


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
