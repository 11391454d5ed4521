"""Bodies give the same values and types on a device as on `Serial`, and as clear errors."""

import math
import os

import numba
import numpy as np
import pytest

import kprof
from kprof.spaces import CompileError
from support.spaces_helpers import view_of


def of_floats(i, x):
    v = x[i]
    return (
        *(math.floor(v), math.ceil(v), math.trunc(v), np.floor(v), np.rint(v), np.sign(v)),
        *(np.power(v, 2), np.square(v), np.conj(v), np.maximum(v, 1), np.cbrt(v), np.exp2(v)),
    )


def of_integers(i, x):
    v = x[i]
    return (
        *(math.floor(v), np.floor(v), np.ceil(v), np.sign(v), np.square(v), np.power(v % 9, 3)),
        *(np.sqrt(v), np.isnan(v), np.isfinite(v), np.abs(v), np.minimum(v, 0.5), np.divide(v, 2)),
    )


def of_complex_numbers(i, x):
    v = x[i]
    return (
        *(np.sqrt(v), np.exp(v), np.sin(v), np.log(v + 9), np.conj(v), np.abs(v)),
        *(np.square(v), np.power(v, 2), np.sign(v), np.isnan(v)),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("body", "values"),
    [
        (of_floats, np.array([-2.5, -0.5, 0.0, 1.5, 3.7], np.float32)),
        (of_integers, np.array([-7, 0, 3, 2**53 + 1])),
        (of_complex_numbers, np.array([-2.5, 0, 1 + 2j, -3 - 0.5j])),
    ],
    ids=["float32", "int64", "complex128"],
)
def test_functions_of_scalars_match_the_hosts(real_gpu, body, values):
    spaces = (kprof.Serial(), kprof.Cuda())
    for value in values:
        host, device = (kprof.parallel_reduce("f", 1, body, view_of([value], s)) for s in spaces)
        assert [each.dtype for each in device] == [each.dtype for each in host]
        for number, (actual, expected) in enumerate(zip(device, host, strict=True)):
            if expected.dtype.kind in "fc":
                tolerance = 8 * float(np.finfo(expected.dtype).eps)
                expected = pytest.approx(expected.item(), rel=tolerance, abs=tolerance, nan_ok=True)
            assert actual == expected, (value, number)


@pytest.mark.gpu
def test_a_body_can_sum_a_slice(real_gpu):
    x = view_of([1.0, 2.0, 4.0], kprof.Cuda())
    assert kprof.parallel_reduce("sums", 3, lambda i: x[i:].sum()) == 7 + 6 + 4


@pytest.mark.cuda
def test_another_ufunc_with_the_name_of_one_of_numpys_is_not_replaced(stub):
    from kprof.spaces.gpu.substitutes import substitute

    def square(value):
        return -1.0

    ufunc = numba.vectorize(["f8(f8)"])(square).ufunc
    assert (ufunc.__name__, substitute(ufunc, 1)) == ("square", ufunc)
    assert substitute(np.square, 1) is not np.square


def misspelt(i, x):
    j = math.floor(x[i])
    x[j] = x.missing


@pytest.mark.cuda
def test_an_error_names_the_faulty_line_of_a_file_in_the_working_directory(stub, monkeypatch):
    monkeypatch.chdir(os.path.dirname(__file__))
    with pytest.raises(CompileError) as caught:
        kprof.parallel_for("for", 1, misspelt, kprof.View("x", 1, space=kprof.Cuda()))
    line = misspelt.__code__.co_firstlineno + 2
    assert str(caught.value).endswith(f'"{__file__}", line {line}\n    x[j] = x.missing')
