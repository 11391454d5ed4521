"""Each kind of numba code resolves to its function and line, at addresses found by its calls."""

import platform

import pytest

from kprof.analysis.symbols.compiled import NUMBA, RUNTIME, USER
from support import line_kernels
from support.compiled_objects import installed
from support.line_kernels import KERNELS, line_of

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the sampler needs x86-64")

# For each kernel and library function, the frames at each call: a function, and its line's mark.
CALLS = {
    "calls": {
        "sin": [
            [("inlined_by_llvm", "llvm callee")],
            [("inlined_by_llvm", "llvm callee"), ("caller", "llvm call")],
        ],
        "exp": [
            [("innermost", "innermost"), ("inlined_by_numba", "numba callee"), ("caller", call)]
            for call in ("first numba call", "second numba call")
        ],
        "pow": [[("caller", "power")]],
    },
    "scalar_ufuncs": {
        "sin": [[("mix", "scalar sin")]],
        "exp": [[("mix", "first scalar exp")], [("mix", "second scalar exp")]],
        "sinh": [[("mix", "scalar sinh")]],
        "log": [[("damped", "scalar callee"), ("mix", "scalar call")]],
    },
    "ufunc": {"cos": [[("wave", "ufunc")]]},
    "parallel_loop": {
        "tan": [[("total", "parallel body")]],
        "tanh": [[("term", "parallel callee"), ("total", "parallel call")]],
    },
    "array_expression": {"sinh": [[("combine", "array expression")]]},
    "parallel_array_expression": {"cosh": [[("combine", "parallel array expression")]]},
    "generalized_ufunc": {"atan": [[("rows", "gufunc")]]},
    "stencil": {
        "log1p": [[("smooth", "stencil")], [("smooth", "stencil"), ("apply", "stencil call")]]
    },
    "parallel_stencil": {
        "expm1": [[("smooth", "parallel stencil"), ("apply", "parallel stencil call")]]
    },
    "generator": {"log": [[("logarithms", "generator")]]},
    "compiled_class": {"asin": [[("Grid.step", "method")]]},
    "c_callback": {"acos": [[("callback", "cfunc")]]},
    "inner_function": {
        "log10": [[("outer.<locals>.inner", "inner function"), ("outer", "inner call")]]
    },
    "pattern": {"erf": [[("body", "pattern body")]]},
    "debug": {"log2": [[("checked", "debug")]]},
}
BY_DEFAULT = ("calls", "scalar_ufuncs", "ufunc", "parallel_loop", "generator")


@pytest.mark.parametrize(
    "kernel",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in BY_DEFAULT)) for name in CALLS],
)
def test_calls_resolve_to_their_lines(kernel, capfd):
    with installed() as engine:
        KERNELS[kernel]()
    for callee, expected in CALLS[kernel].items():
        found = {
            tuple(
                (frame.function.removeprefix(f"{kernel}.<locals>."), frame.file, frame.line)
                for frame in frames
                if frame.role == USER
            )
            for frames in engine.frames_calling(callee)
        }
        assert found == {
            tuple((name, line_kernels.__file__, line_of(mark)) for name, mark in frames)
            for frames in expected
        }
    assert capfd.readouterr().err == ""


def test_frames_have_first_lines_and_roles():
    with installed() as engine:
        KERNELS["array_expression"]()
    frames = {frame for stack in engine.frames() for frame in stack}
    users = {frame[:3] for frame in frames if frame.role == USER}
    name = "array_expression.<locals>.combine"
    assert users == {(name, line_kernels.__file__, line_of("array expression") - 3)}
    assert not any(frame.line == 1 for frame in frames if frame.role == USER)
    assert (name, "", 0, 0, NUMBA) in frames  # the wrapper that Python calls
    assert ("NRT_decref", "", 0, 0, RUNTIME) in frames
