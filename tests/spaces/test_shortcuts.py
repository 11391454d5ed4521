"""The fast path of a repeated launch. It must never mistake one argument type for another."""

import inspect
import itertools

import numba
import numpy as np

import kprof
from kprof.core.backend import engine
from kprof.spaces.shortcuts import _forms


def test_a_value_matches_a_form_only_if_numba_gives_it_the_same_type():
    square, frozen = np.zeros((3, 3)), np.zeros(3)
    frozen.flags.writeable = False
    arrays = [np.zeros(3), np.zeros(3, "f4"), np.zeros(3, "i8"), frozen, square, square.T]
    values = [*arrays, square[:, 0], square[0], 1, 1.0, True, 1j, np.float32(1), np.int8(1)]
    for model, value in itertools.product(values, repeat=2):
        if engine.have_forms(_forms((model,)), value):
            assert numba.typeof(value) == numba.typeof(model)
        else:
            assert value is not model
    assert engine.have_forms(_forms((np.ones(5), 2.0)), np.zeros(9), 3.0)
    assert not engine.have_forms(_forms((np.timedelta64(1, "s"),)), np.timedelta64(1, "ms"))


def test_the_wrapped_patterns_keep_their_signatures_and_docstrings():
    for pattern in (kprof.parallel_for, kprof.parallel_reduce):
        assert list(inspect.signature(pattern).parameters)[:3] == ["name", "extent", "body"]
        assert "body(i, *args)" in pattern.__doc__
