"""Names from numba's symbols, and damaged compiled objects."""

import platform
import random

import pytest
from numba.core import itanium_mangler, types

from kprof.analysis.symbols.compiled import NUMBA, RUNTIME, USER, CompiledObject
from kprof.analysis.symbols.line_tables import SourceFrame
from kprof.analysis.symbols.math_calls import corrected_frames
from kprof.common.numba_names import describe_symbol
from support.compiled_objects import installed
from support.line_kernels import KERNELS


def mangled(name):
    return itanium_mangler.mangle(name, [types.float64[::1]], abi_tags=["c8tJ"], uid=12)


@pytest.mark.parametrize(
    ("symbol", "function", "role"),
    [
        (mangled("__main__.step"), "step", USER),
        (mangled("model.grids.Grid.step"), "Grid.step", USER),
        (mangled("model.make.<locals>.step_3d"), "make.<locals>.step_3d", USER),
        (mangled("model.gr\xf6\xdfe"), "gr\xf6\xdfe", USER),
        (mangled("kprof.workloads.heat.step"), "step", USER),
        ("__ufunc__." + mangled("model.wave"), "wave", USER),
        (mangled("<dynamic>.__numba_parfor_gufunc_0x7f"), "<parallel loop>", USER),
        (mangled("cpython.model.step"), "step", NUMBA),
        ("cfunc." + mangled("model.step"), "step", NUMBA),
        (mangled("numba.np.arraymath.dot"), "dot", NUMBA),
        ("NRT_decref", "NRT_decref", RUNTIME),
        ("_ZN", "_ZN", NUMBA),
    ],
)
def test_symbols_give_python_names(symbol, function, role):
    assert describe_symbol(symbol)[:2] == (function, role)


@pytest.mark.parametrize(
    ("line", "nearby", "expected"), [(5, [7], 5), (0, [0, 7, 5], 7), (3, [3, 5], 5), (3, [3, 9], 0)]
)
def test_a_math_call_on_one_of_two_lines_goes_to_the_nearest_or_to_none(line, nearby, expected):
    listed = '{"exp":[[["f","kprof.user.","a.py",1,5]],[["f","kprof.user.","a.py",1,7]]]}'
    frame = SourceFrame("f", f"kprof.user.1 {listed}", "a.py", 1, line)
    assert [each.line for each in corrected_frames([frame], "exp", nearby)] == [expected]
    assert corrected_frames([frame], "log", nearby) == [frame]


@pytest.mark.parametrize("data", [b"", b"\x7fELF", b"\x7fELF\x02\x01\x01" + b"\xff" * 200])
def test_bytes_that_are_no_object_give_nothing(data):
    compiled = CompiledObject(data)
    assert (compiled.has_lines, compiled.frames_at(0), compiled.callee_at(9)) == (False, [], None)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the sampler needs x86-64")
@pytest.mark.parametrize("count", [60, pytest.param(4000, marks=pytest.mark.slow)])
def test_damaged_objects_give_well_formed_frames_or_none(count):
    with installed() as engine:
        KERNELS["calls"]()
    data, _, size, _ = engine.objects[-1]
    intact = CompiledObject(data)
    assert intact.frames_at(-1) == intact.frames_at(size) == []
    offsets = [at for at in range(size) if intact.callee_at(at) in ("sin", "exp")] + [0, size - 2]
    outcomes = set()
    for seed in range(count):
        generator = random.Random(seed)
        damaged = bytearray(data)
        for _ in range(generator.choice([1, 5, 50])):
            start, width = generator.randrange(len(data)), generator.choice([1, 4, 8])
            fill = generator.choice([bytes(width), b"\xff" * width, generator.randbytes(width)])
            damaged[start : start + width] = fill
        compiled = CompiledObject(bytes(damaged if seed % 20 else damaged[:start]))
        for offset in offsets:
            frames = compiled.frames_at(offset)
            outcomes.add(frames == intact.frames_at(offset))
            assert isinstance(compiled.callee_at(offset), str | None)
            for frame in frames:
                assert tuple(map(type, frame)) == (str, str, int, int, str)
                assert 0 <= frame.line < 2**31
                assert frame.role in (USER, NUMBA, RUNTIME)
    assert outcomes == {True, False}
